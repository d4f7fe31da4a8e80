"""The routes that show how the cache has served: metrics, explanations and the dashboard."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from warmturn.observe import dashboard, metrics, views
from warmturn.observe.journal import Viewer
from warmturn.observe.monitor import Monitor
from warmturn.observe.turn import TurnRecord
from warmturn.server.access import Access

# What is shown depends on who asks, so no proxy may keep it.
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def routes(
    monitor: Monitor,
    status: Callable[[], Awaitable[dict[str, Any]]],
    access: Access,
) -> APIRouter:
    router = APIRouter(dependencies=[Depends(access.check_explainer)])
    totals = [Depends(access.check_operator)]

    async def show(request: Request, view: Callable[[list[TurnRecord]], views.Json]) -> Response:
        def encode(who: Viewer) -> str:
            # ASCII only: a client's text may hold a lone surrogate, which UTF-8 cannot.
            return json.dumps(view(monitor.journal.seen_by(who)), separators=(",", ":"))

        body = await asyncio.to_thread(encode, access.viewer(request))  # so no stream waits for it
        return Response(body, 200, _HEADERS, "application/json")

    @router.get("/metrics", dependencies=totals)
    async def scrape() -> Response:
        return Response(monitor.metrics.render(await status()), 200, _HEADERS, metrics.CONTENT_TYPE)

    @router.get("/explain")
    async def explain_recent(request: Request) -> Response:
        return await show(request, views.summary)

    @router.get("/explain/{request_id:path}")
    async def explain_one(request: Request, request_id: str) -> Response:
        return await show(request, lambda turns: views.request(turns, request_id))

    @router.get("/dashboard", dependencies=totals)
    async def page() -> Response:
        headers = _HEADERS | {"content-security-policy": dashboard.POLICY}
        return Response(dashboard.PAGE, 200, headers, "text/html")

    @router.get("/dashboard/data", dependencies=totals)
    async def data(request: Request) -> Response:
        head = {"model": monitor.model_name, "status": await status(), "now": time.time()}
        return await show(request, lambda turns: head | views.overview(turns))

    return router
