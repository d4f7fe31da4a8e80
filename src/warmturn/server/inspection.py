"""The routes that show how the cache has served: metrics, explanations and the dashboard."""

import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from warmturn.errors import RequestError
from warmturn.observe import dashboard, metrics, views
from warmturn.observe.journal import KEPT_TURNS, Viewer
from warmturn.observe.monitor import Monitor
from warmturn.observe.turn import Turn

# What is shown depends on who asks, so no proxy may keep it.
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def routes(
    monitor: Monitor,
    status: Callable[[], Awaitable[dict[str, Any]]],
    viewer: Callable[[Request], Viewer],
) -> APIRouter:
    router = APIRouter()

    def visible(request: Request) -> list[Turn]:
        return monitor.journal.seen_by(viewer(request))

    @router.get("/metrics")
    async def scrape() -> Response:
        return Response(monitor.metrics.render(await status()), 200, _HEADERS, metrics.CONTENT_TYPE)

    @router.get("/explain")
    async def explain_recent(request: Request) -> Response:
        return _json(views.summary(visible(request)))

    @router.get("/explain/{request_id:path}")
    async def explain_one(request: Request, request_id: str) -> Response:
        turns = [turn for turn in visible(request) if turn.request_id == request_id]
        if not turns:
            message = f"no request {request_id!r} is among the last {KEPT_TURNS:,} that ended"
            raise RequestError(message, code="not_found")
        return _json({"turns": [views.explanation(turn) for turn in turns]})

    @router.get("/dashboard")
    async def page() -> Response:
        headers = _HEADERS | {"content-security-policy": dashboard.POLICY}
        return Response(dashboard.PAGE, 200, headers, "text/html")

    @router.get("/dashboard/data")
    async def data(request: Request) -> Response:
        head = {"model": monitor.model_name, "status": await status(), "now": time.time()}
        turns = visible(request)
        return _json(head | {"summary": views.summary(turns)} | views.conversations(turns))

    return router


def _json(body: views.Json) -> Response:
    # ASCII only: a client's text may hold a lone surrogate, which UTF-8 cannot.
    return Response(json.dumps(body, separators=(",", ":")), 200, _HEADERS, "application/json")
