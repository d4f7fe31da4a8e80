"""The routes that show how the cache has served: explanations and the dashboard."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from warmturn.errors import RequestError
from warmturn.observe import dashboard, views
from warmturn.observe.journal import KEPT_TURNS, Journal, Viewer
from warmturn.observe.turn import TurnRecord
from warmturn.server.access import Access, header

# What is shown depends on who asks, so no proxy may keep it.
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_PAGE_HEADERS = _HEADERS | {"content-security-policy": dashboard.POLICY}
_LISTED_TURNS = 20


def routes(
    journal: Journal,
    model_names: Callable[[], list[str]],
    status: Callable[[], Awaitable[dict[str, Any]]],
    access: Access,
) -> APIRouter:
    """The routes that a server and a router share. `status` gives the body of `/cache`."""
    router = APIRouter(dependencies=[Depends(access.check_explainer)])
    totals = [Depends(access.check_operator)]

    async def show(request: Request, view: Callable[[list[TurnRecord]], views.Json]) -> Response:
        model = request.query_params.get("model")

        def encode(who: Viewer) -> str:
            turns = journal.seen_by(who)
            if model:
                turns = [turn for turn in turns if (turn.model or model_names()[0]) == model]
                if not turns and model not in model_names():
                    message = f"{model!r:.200} is not among the models: {model_names()}"
                    raise RequestError(message, code="not_found")
            # ASCII only: a client's text may hold a lone surrogate, which UTF-8 cannot.
            return json.dumps(view(turns), separators=(",", ":"))

        body = await asyncio.to_thread(encode, _viewer(access, request))  # so no stream waits
        return Response(body, 200, _HEADERS, "application/json")

    @router.get("/explain")
    async def explain_recent(request: Request) -> Response:
        return await show(request, views.summary)

    @router.get("/explain/{request_id:path}")
    async def explain_one(request: Request, request_id: str) -> Response:
        return await show(request, lambda turns: views.request(turns, request_id))

    @router.get("/turns")
    async def list_turns(request: Request, search: str = "") -> Response:
        limit = _limit(request, _LISTED_TURNS)
        after = _after(request)
        return await show(request, lambda turns: views.recent(turns, limit, after, search))

    @router.get("/dashboard/data", dependencies=totals)
    async def data(request: Request, search: str = "") -> Response:
        rows = _limit(request, views.ROWS)
        head = {"model": ", ".join(model_names()), "status": await status()}
        return await show(request, lambda turns: head | views.overview(turns, rows, search))

    pages = APIRouter(dependencies=totals, route_class=_PageRoute)

    @pages.api_route("/", methods=["GET", "HEAD"])
    async def home() -> Response:
        return RedirectResponse("dashboard", headers=_HEADERS)  # A gateway's path prefix stays.

    @pages.get("/dashboard")
    async def page() -> Response:
        return Response(dashboard.PAGE, 200, _PAGE_HEADERS, "text/html")

    router.include_router(pages)
    return router


class _PageRoute(APIRoute):
    """A route that people open. It asks a browser for the key, with a page to show if they cancel.
    Other clients get the usual error."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_ask(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestError as error:
                is_browser = "text/html" in request.headers.get("accept", "")
                if not (is_browser and error.code == "invalid_api_key"):
                    raise
                ask = {"www-authenticate": 'Basic realm="warmturn", charset="UTF-8"'}
                return Response(dashboard.locked(str(error)), 401, _PAGE_HEADERS | ask, "text/html")

        return handle_or_ask


def _viewer(access: Access, request: Request) -> Viewer:
    """Also takes the salt percent-encoded, since a header cannot begin or end with a space."""
    viewer = access.viewer(request)
    encoded = header(request, "x-cache-salt-encoded")
    if not encoded or (access.tenant_header and not viewer.confined):
        return viewer
    return replace(viewer, salt=access.salt(request, unquote(encoded, errors="surrogateescape")))


def _limit(request: Request, default: int) -> int:
    with suppress(ValueError):
        if 1 <= (limit := int(request.query_params.get("limit", default))) <= KEPT_TURNS:
            return limit
    raise RequestError(f"limit must be a whole number from 1 to {KEPT_TURNS}", param="limit")


def _after(request: Request) -> float:
    with suppress(ValueError):
        if math.isfinite(after := float(request.query_params.get("after", 0))):
            return after
    raise RequestError("after must be a Unix time, such as a turn's ended_at", param="after")
