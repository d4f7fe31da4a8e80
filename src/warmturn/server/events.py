"""What a router follows: a snapshot of the cache, the events since, and the tokenizer."""

import asyncio
import time
from dataclasses import asdict

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.observe.feed import PAGE_EVENTS

LONGEST_WAIT_S = 4  # which is less than a server that stops gives its requests
_POLL_S = 0.02


def routes(engine: EngineLoop, tenant_header: str | None) -> APIRouter:
    router, loaded, feed = APIRouter(), engine.loaded, engine.loaded.feed

    @router.get("/cache/snapshot")
    async def snapshot(request: Request) -> Response:
        most = _number(request, "most") or None
        held = await engine.ask(lambda engine: {"tiers": engine.holdings(most), "next": feed.next})
        body = {
            "epoch": feed.epoch,
            "role": engine.options.role,
            "tenant_header": tenant_header,
            "layout": asdict(loaded.limits.geometry.layout),
            "replay_tokens": loaded.residency.lower.planner.replay_tokens,
        }
        return await asyncio.to_thread(JSONResponse, body | held)

    @router.get("/tokenizer")
    async def tokenizer() -> Response:
        files = await asyncio.to_thread(loaded.tokenizer.files)
        body = {"files": files, "chat_template": loaded.template.override}
        return await asyncio.to_thread(JSONResponse, body)

    @router.get("/cache/events")
    async def events(request: Request) -> Response:
        start, wait_s = (_number(request, name) for name in ("start", "wait_s"))
        until_s = time.monotonic() + min(wait_s, LONGEST_WAIT_S)
        while True:
            first, found = feed.read(start, PAGE_EVENTS)
            if found or first != start or time.monotonic() >= until_s:
                break
            await asyncio.sleep(_POLL_S)
        numbered = [{"seq": first + i} | event.to_json() for i, event in enumerate(found)]
        head = {"epoch": feed.epoch, "next": first + len(found), "missed": first != start}
        return JSONResponse(head | {"events": numbered})

    return router


def _number(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise RequestError(f"{name} must be a whole number", param=name)
    return int(text)
