"""Ends the requests that are still running when `--shutdown-timeout` has passed.

`listener.py` handles the signal, waits for running requests, and then calls `Shutdown.time_out`. A
request whose response has not begun gets a 503. A stream that has begun ends with an error event.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmturn.errors import RequestError
from warmturn.server.errors import error_response


class Shutdown:
    """How far an app's shutdown has got, and the callbacks that end its running requests.

    It is not thread-safe, so use it only on the event loop.
    """

    def __init__(self) -> None:
        self.has_begun = False  # the server has been told to stop
        self.has_timed_out = False
        self.is_forced = False  # a second Ctrl-C has come, so nothing more is waited for
        self._callbacks: set[Callable[[], None]] = set()

    @staticmethod
    def of(app: FastAPI) -> "Shutdown":
        """The instance that `handle_shutdown` gave this app."""
        shutdown: Shutdown = app.state.shutdown
        return shutdown

    @staticmethod
    def error() -> RequestError:
        """The 503 error for a request that the shutdown cuts short."""
        return RequestError("the server is shutting down", code="unavailable")

    def time_out(self) -> None:
        """Ends the grace period, and runs each `on_timeout` callback once."""
        self.has_timed_out = True
        while self._callbacks:
            self._callbacks.pop()()

    @contextmanager
    def on_timeout(self, callback: Callable[[], None]) -> Iterator[None]:
        """Calls `callback` if the grace period ends during the block, or at once if it has ended.

        A stream uses this to send `error()` as its last event, in the format of its API.
        """
        self._callbacks.add(callback)
        try:
            if self.has_timed_out:
                self.time_out()
            yield
        finally:
            self._callbacks.discard(callback)


def handle_shutdown(app: FastAPI) -> None:
    """Gives the app its `Shutdown`, and the middleware that ends unanswered requests."""
    app.state.shutdown = Shutdown()
    app.add_middleware(_EndUnanswered, shutdown=app.state.shutdown)


class _EndUnanswered:
    """Answers 503 to each request whose response has not begun when the grace period ends."""

    def __init__(self, app: ASGIApp, shutdown: Shutdown):
        self._app = app
        self._shutdown = shutdown

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        has_begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        def end() -> None:
            if not has_begun:
                deadline.reschedule(0)  # a time in the past, which cancels the handler

        try:
            async with asyncio.timeout(None) as deadline:
                with self._shutdown.on_timeout(end):
                    await self._app(scope, receive, send_and_note)
        except TimeoutError:
            if not deadline.expired():
                raise
            if not has_begun:
                await error_response(Request(scope), Shutdown.error())(scope, receive, send)
