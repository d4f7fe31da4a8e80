"""Reads a request's headers and body, within their limits."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.server import thread_pools
from warmturn.server.errors import error_response

T = TypeVar("T")

_SMALL_BYTES = 16 << 10  # parsing these takes less than handing them to a thread


async def parse_in_pool(
    parse: Callable[[bytes], T], data: bytes, small_bytes: int = _SMALL_BYTES
) -> T:
    """Parses a body in the thread pool for its size, or on the event loop if it is small."""
    if len(data) <= small_bytes:
        return parse(data)
    return await thread_pools.for_body(len(data), partial(parse, data))


async def run_in_pool(request: Request, work: Callable[[], T]) -> T:
    """Runs `work` in the thread pool for the size of the body, which `read_body` has read."""
    return await thread_pools.for_body(request.state.body_bytes, work)


async def read_body(request: Request) -> bytes:
    data = bytearray()
    declared = int(request.headers.get("content-length", 0))
    if declared <= limits.BODY_BYTES:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limits.BODY_BYTES:
                break
        else:
            request.state.body_bytes = len(data)
            return bytes(data)
    message = f"the body is too large; the limit is {limits.BODY_BYTES:,} bytes"
    raise RequestError(message, code="request_too_large")


async def wait_for_disconnect(receive: Receive) -> Message:
    """Returns once the client has hung up, or the response has ended."""
    while (message := await receive())["type"] != "http.disconnect":
        pass
    return message


def limit_headers(app: FastAPI) -> None:
    """Adds a limit on the size of headers. Call it last, so that it acts first.

    With httptools, uvicorn has no limit of its own, and urllib keeps the URLs that it has parsed,
    with their `Host`.
    """
    app.add_middleware(_LimitHeaders)


class _LimitHeaders:
    """Middleware that answers 413 if the headers are too large."""

    def __init__(self, app: ASGIApp):
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size_bytes = sum(len(name) + len(value) for name, value in scope.get("headers", ()))
        if scope["type"] != "http" or size_bytes <= limits.HEADER_BYTES:
            await self._app(scope, receive, send)
            return
        message = f"the headers are too large; the limit is {limits.HEADER_BYTES:,} bytes"
        refusal = RequestError(message, code="request_too_large")
        await error_response(Request(scope), refusal)(scope, receive, send)
