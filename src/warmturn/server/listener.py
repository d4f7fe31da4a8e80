"""Binds the socket, runs uvicorn on it, and handles the signals that stop it."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib.metadata import version
from types import FrameType

import uvicorn
from fastapi import FastAPI

from warmturn.errors import SetupError
from warmturn.server.shutdown import Shutdown

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 300  # longer than clients keep theirs, so that they are the ones to close
_LAST_WORDS_S = 2  # for clients to read the errors that end their replies
_POLL_S = 0.05


def bind(host: str, port: int) -> socket.socket:
    """Listens on a socket. Call it before the model loads, so a port in use is refused at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error}") from error
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def announce(listener: socket.socket) -> None:
    """Logs the version and the dashboard's address."""
    url = _url(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    log.info("warmturn %s; the dashboard is at %s/dashboard", version("warmturn"), url)


def exit_on_sigterm() -> None:
    """A container's first process would ignore the signal without a handler. uvicorn has its own
    while it runs, and then raises the signal again, which must leave time to flush stores."""
    signal.signal(signal.SIGTERM, _exit_unless_importing)


def run(
    app: FastAPI,
    listener: socket.socket,
    shutdown_timeout_s: float,
    has_failed: Callable[[], bool] = lambda: False,
) -> None:
    """Serves the app until a signal stops it, or it `has_failed`."""
    exit_on_sigterm()
    gc.freeze()  # a full collection would stall a step to walk all of torch's objects
    _UvicornServer(app, _url(listener), shutdown_timeout_s, has_failed).run([listener])


def _exit_unless_importing(number: int, frame: FrameType | None) -> None:
    """Exits, or has the signal come again shortly if a module is being imported. Some extension
    modules, numpy's among them, swallow an exception that is raised while they load."""

    def signal_again(*_: object) -> None:
        # `serve` ends a hung exit with an alarm, which kills only under the default handler.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.raise_signal(number)

    modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    if "importlib._bootstrap" not in modules:
        sys.exit(0)
    signal.signal(signal.SIGALRM, signal_again)
    signal.setitimer(signal.ITIMER_REAL, _POLL_S)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _UvicornServer(uvicorn.Server):
    """A uvicorn server with a deadline for its shutdown. It runs the app's lifespan itself, so that
    a `SetupError` there reaches the command."""

    def __init__(
        self, app: FastAPI, url: str, shutdown_timeout_s: float, has_failed: Callable[[], bool]
    ):
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
                lifespan="off",
            )
        )
        self._app = app
        self._url = url
        self._timeout_s = shutdown_timeout_s
        self._has_failed = has_failed
        self._lifespan = AsyncExitStack()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._lifespan.enter_async_context(self._app.router.lifespan_context(self._app))
        await super().startup(sockets)
        log.info("Ready on %s", self._url)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._has_failed()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the wait for requests, and the hand-on of histories."""
        if self.should_exit and sig == signal.SIGINT:
            self._timeout_s = 0
            Shutdown.of(self._app).is_forced = True
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn stops listening, and waits for every connection to close."""
        shutdown = Shutdown.of(self._app)
        began_s = time.monotonic()
        shutdown.has_begun = True
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=min(self._timeout_s, 4 * _POLL_S))
        if self._timeout_s and self.server_state.tasks:
            log.info("Stopping: running requests have %g s to finish", self._timeout_s)
        while not closing.done() and time.monotonic() < began_s + self._timeout_s:
            await asyncio.wait([closing], timeout=_POLL_S)
        shutdown.time_out()
        await asyncio.wait([closing], timeout=_LAST_WORDS_S)
        for connection in list(self.server_state.connections):  # whose clients are not reading
            connection.transport.abort()
        await closing
        await self._lifespan.aclose()
