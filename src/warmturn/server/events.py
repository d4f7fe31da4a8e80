"""`GET /cache/events`, which is polled."""

import asyncio
import time

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from warmturn.errors import RequestError
from warmturn.observe.feed import Feed

MOST_EVENTS, LONGEST_WAIT_S = 1000, 4  # which is less than a server that stops gives its requests
_POLL_S = 0.02


def routes(feed: Feed) -> APIRouter:
    router = APIRouter()

    @router.get("/cache/events")
    async def events(request: Request) -> Response:
        start, wait_s = (_number(request, name) for name in ("start", "wait_s"))
        until_s = time.monotonic() + min(wait_s, LONGEST_WAIT_S)
        while True:
            first, found = feed.read(start, MOST_EVENTS)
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
