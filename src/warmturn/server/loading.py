"""Answers 503 while the model loads, so that a probe can tell a slow start from a dead process."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn
from fastapi import Request
from starlette.types import Receive, Scope, Send

from warmturn.errors import RequestError
from warmturn.server.errors import error_response

_LAST_REQUESTS_S = 2  # for the connections that were accepted just before the model had loaded


@contextmanager
def answering_503(listener: socket.socket) -> Iterator[None]:
    """Serves the socket from another thread during the block. The socket stays open afterwards, so
    new connections wait in its backlog for the real server."""
    server = _LoadingServer()
    arguments = ([listener.dup()],)
    threading.Thread(target=server.run, args=arguments, name="loading", daemon=True).start()
    try:
        yield
    finally:
        server.loaded.set_result(None)
    # An exception skips this wait on purpose. A Ctrl-C during an import can leave the import lock
    # held, and then the thread never gets past its own imports.
    server.has_stopped_accepting.wait()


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
        # uvloop would crash the process if this thread woke while Python exits.
        config = uvicorn.Config(_refuse, loop="asyncio", **options)  # type: ignore[arg-type]
        super().__init__(config)
        self.loaded = Future[None]()
        self.has_stopped_accepting = threading.Event()

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self.has_stopped_accepting.set()

    async def main_loop(self) -> None:
        await asyncio.wrap_future(self.loaded)
        (server,) = self.servers
        # asyncio sets a connection up one iteration after accepting it, and drops it if the server
        # has closed in between. So the accepting stops an iteration before the server closes.
        asyncio.get_running_loop().remove_reader(server.sockets[0].fileno())
        await asyncio.sleep(0)
        server.close()
        self.has_stopped_accepting.set()
        await asyncio.sleep(_LAST_REQUESTS_S)
