"""`/metrics`, the route that Prometheus scrapes."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, Response

from warmturn.observe.metrics import CONTENT_TYPE
from warmturn.server.access import Access

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def routes(
    render: Callable[[dict[str, Any]], bytes],
    status: Callable[[], Awaitable[dict[str, Any]]],
    access: Access,
) -> APIRouter:
    """Makes the route. `status` gives the body of `/cache`, and `render` makes metrics of it."""
    router = APIRouter(dependencies=[Depends(access.check_scraper)])

    @router.get("/metrics")
    async def scrape() -> Response:
        return Response(render(await status()), 200, _HEADERS, CONTENT_TYPE)

    return router
