"""Carries one HTTP request's outputs from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

from starlette.types import Receive

from warmturn.engine.choice import Accepted
from warmturn.engine.job import Job, Listener
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.request import Output

TICK_S = 4.0  # a stream is silent for at most two

Preparation = Callable[[Accepted], AbstractAsyncContextManager[Accepted]]
"""Is entered before a request reaches the engine, and left at its first output."""


class Exchange:
    """Its jobs are cancelled when the connection's response ends, whoever ends it."""

    def __init__(
        self,
        engine: EngineLoop,
        accepted: list[Accepted],
        receive: Receive,
        stream: bool,
        preparation: Preparation | None = None,
    ):
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Output | RequestError | None] = asyncio.Queue()
        n = accepted[0].request.sampling.n
        self.sequences = self._unfinished = n * len(accepted)
        # Without a stream, the event loop need not wake for each token.
        self._wholes = None if stream else [Output(index) for index in range(self._unfinished)]
        self._jobs: list[Job] = []
        self._preparing: list[asyncio.Task[None]] = []
        for index, each in enumerate(accepted):
            listener = partial(self._hear, n * index)
            if preparation:
                task = self._submit_prepared(engine, preparation(each), listener)
                self._preparing.append(asyncio.create_task(task))
            else:
                self._jobs.append(engine.submit(each, listener))
        self._timer = self._loop.call_later(TICK_S, self._tick)
        self.ended = asyncio.create_task(self._watch(engine, receive))

    async def outputs(self) -> AsyncIterator[Output | None]:
        """None is a tick of the clock."""
        while self._unfinished:
            event = await self._events.get()
            if isinstance(event, RequestError):
                raise event
            self._unfinished -= bool(event and event.finish_reason)
            yield event

    async def _submit_prepared(
        self,
        engine: EngineLoop,
        prepared: AbstractAsyncContextManager[Accepted],
        listener: Listener,
    ) -> None:
        arrived_s, begun = time.monotonic(), Future[None]()

        def hear(event: Output | RequestError) -> None:
            with suppress(InvalidStateError):
                begun.set_result(None)
            listener(event)

        try:
            async with prepared as accepted:
                self._jobs.append(engine.submit(accepted, hear, arrived_s))
                await asyncio.wrap_future(begun)
        except RequestError as error:
            listener(error)

    def _tick(self) -> None:
        self._events.put_nowait(None)
        self._timer = self._loop.call_later(TICK_S, self._tick)

    def _hear(self, first_index: int, event: Output | RequestError) -> None:
        if isinstance(event, Output):
            event.index += first_index
            if self._wholes:
                self._wholes[event.index].extend(event)
                if not event.finish_reason:
                    return
                event = self._wholes[event.index]
        with suppress(RuntimeError):  # the event loop has closed, and nobody is listening
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch(self, engine: EngineLoop, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._timer.cancel()
        if self._unfinished:
            for job in self._jobs:
                engine.cancel(job)
            for task in self._preparing:
                task.cancel()
            self._events.put_nowait(RequestError("the client hung up", code="cancelled"))
