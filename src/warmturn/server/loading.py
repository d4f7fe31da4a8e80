"""Answers 503 while the model loads, so that a probe can tell a slow start from a dead process."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn
from fastapi import Request
from starlette.types import Receive, Scope, Send

from warmturn.errors import RequestError
from warmturn.server.errors import error_response

_LAST_REQUESTS_S = 2  # The connections that were accepted last get this long to begin a request.
_POLL_S = 0.05


@contextmanager
def answering_503(listener: socket.socket) -> Iterator[Callable[[], None]]:
    """Serves the socket from another thread, and yields a function that makes it stop accepting.
    The socket stays open, so new connections then wait in its backlog for the real server.

    The thread still answers the connections that it has, but it is joined when the block ends.
    A thread that wakes in uvloop while Python exits crashes the process.
    """
    server = _LoadingServer()
    arguments = ([listener.dup()],)
    thread = threading.Thread(target=server.run, args=arguments, name="loading", daemon=True)
    thread.start()
    try:
        yield server.stop_accepting
    finally:
        server.must_end = True
        server.stop_accepting()
        thread.join()


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    # A client that is still sending would see its connection reset, and not the response.
    while (await receive()).get("more_body"):
        pass
    error = RequestError("the model is still loading", code="unavailable")
    response = error_response(Request(scope), error)
    response.headers.update({"retry-after": "5", "connection": "close"})
    await response(scope, receive, send)


class _LoadingServer(uvicorn.Server):
    def __init__(self) -> None:
        options = {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        super().__init__(uvicorn.Config(_refuse, **options))  # type: ignore[arg-type]
        self.must_end = False
        self._stop_requested = Future[None]()
        self._has_stopped_accepting = threading.Event()

    def stop_accepting(self) -> None:
        if not self._stop_requested.done():
            self._stop_requested.set_result(None)
        self._has_stopped_accepting.wait()

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self._has_stopped_accepting.set()

    async def main_loop(self) -> None:
        await asyncio.wrap_future(self._stop_requested)
        for each in self.servers:
            each.close()
        self._has_stopped_accepting.set()
        until_s = time.monotonic() + _LAST_REQUESTS_S
        while not self.must_end and (time.monotonic() < until_s or self.server_state.tasks):
            await asyncio.sleep(_POLL_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
