"""Lets running requests finish when the server is told to stop, and then ends the rest."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmturn.errors import RequestError
from warmturn.server.errors import error_response


class Shutdown:
    """The state of an app's shutdown. It belongs to the event loop."""

    def __init__(self) -> None:
        self.has_begun = False
        self.has_timed_out = False
        self._callbacks: set[Callable[[], None]] = set()

    @staticmethod
    def of(app: FastAPI) -> "Shutdown":
        shutdown: Shutdown = app.state.shutdown
        return shutdown

    @staticmethod
    def error() -> RequestError:
        return RequestError("the server is shutting down", code="unavailable")

    def time_out(self) -> None:
        self.has_timed_out = True
        while self._callbacks:
            self._callbacks.pop()()

    @contextmanager
    def on_timeout(self, callback: Callable[[], None]) -> Iterator[None]:
        """A stream that has begun uses this to end itself with `error()`, in its API's way."""
        self._callbacks.add(callback)
        try:
            if self.has_timed_out:
                self.time_out()
            yield
        finally:
            self._callbacks.discard(callback)


def handle_shutdown(app: FastAPI) -> None:
    app.state.shutdown = Shutdown()
    app.add_middleware(_EndUnanswered, shutdown=app.state.shutdown)


class _EndUnanswered:
    """Answers 503 to each request whose response has not begun when the time is up."""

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
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                with self._shutdown.on_timeout(end):
                    await self._app(scope, receive, send_and_note)
        except TimeoutError:
            if not deadline.expired():
                raise
            if not has_begun:
                await error_response(Request(scope), Shutdown.error())(scope, receive, send)
