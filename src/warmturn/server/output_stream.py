"""Carries one HTTP request's prompts to the engine's thread, and its outputs to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

from starlette.types import Receive

from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.job import Job
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.request import Output

TICK_S = 4.0  # a stream is silent for at most two

_PREFILL_TOKENS = 4096  # of one body's prompts in the engine's queue, which is served in order
_OUTPUT_BYTES, _LOGPROB_BYTES = 600, 130  # of memory

Preparation = Callable[[AcceptedRequest], AbstractAsyncContextManager[AcceptedRequest]]
"""Is entered before a request reaches the engine, and left at its first output."""


class OutputStream:
    """Its jobs are cancelled when the connection's response ends, whoever ends it."""

    def __init__(
        self,
        engine: EngineLoop,
        accepted: list[AcceptedRequest],
        receive: Receive,
        stream: bool,
        preparation: Preparation | None = None,
    ):
        self._engine = engine
        self._preparation = preparation or nullcontext
        self._loop = asyncio.get_running_loop()
        self._arrived_s = time.monotonic()
        self._events: asyncio.Queue[Output | RequestError | None] = asyncio.Queue()
        n = accepted[0].request.sampling.n
        self.sequences = self._unfinished = n * len(accepted)
        self.unread_bytes = 0  # of outputs that a stream's client has yet to take
        self._has_failed = False
        # Without a stream, the event loop need not wake for each token.
        self._wholes = None if stream else [Output(index) for index in range(self._unfinished)]
        self._logprobs = 0  # in those
        self._unsent = deque((n * index, each) for index, each in enumerate(accepted))
        self._prefill_tokens = 0  # of the prompts that have been sent, and have no output yet
        self._jobs: list[Job] = []
        self._starting: list[asyncio.Task[None]] = []
        self._send_prompts()
        self._timer = self._loop.call_later(TICK_S, self._tick)
        self.ended = asyncio.create_task(self._watch(receive))

    async def outputs(self) -> AsyncIterator[Output | None]:
        """None is a tick of the clock."""
        while self._unfinished:
            if not self._events.empty():
                await asyncio.sleep(0)  # so that catching up holds up no other stream
            event = await self._events.get()
            if isinstance(event, RequestError):
                raise event
            if event:
                self._unfinished -= bool(event.finish_reason)
                self.unread_bytes -= self._size_bytes(event)
            yield event

    def fail(self, error: RequestError) -> None:
        """Cancels what is left. The error comes after the outputs that there are."""
        self._has_failed, self.sequences = True, 0
        self._unsent.clear()
        for job in self._jobs:
            self._engine.cancel(job)
        for task in self._starting:
            task.cancel()
        self._jobs.clear()
        self._events.put_nowait(error)

    def give_up_on_reader(self) -> None:
        while not self._events.empty():
            self._events.get_nowait()
        self.unread_bytes = 0
        message = "the stream was ended because its client had fallen too far behind in reading it"
        self.fail(RequestError(message, code="limit_exceeded"))

    def _send_prompts(self) -> None:
        """A few at a time, so that others' requests need not wait behind all of them."""
        while self._unsent and self._prefill_tokens < _PREFILL_TOKENS:
            first_index, accepted = self._unsent.popleft()
            self._prefill_tokens += len(accepted.prompt)
            self._starting.append(asyncio.create_task(self._start(first_index, accepted)))

    async def _start(self, first_index: int, accepted: AcceptedRequest) -> None:
        begun, is_first = asyncio.Event(), True

        def hear(event: Output | RequestError) -> None:
            nonlocal is_first
            self._hear(first_index, event)
            if is_first:
                is_first = False
                self._post(begun.set)

        try:
            async with self._preparation(accepted) as prepared:
                self._jobs.append(self._engine.submit(prepared, hear, self._arrived_s))
                await begun.wait()
        except RequestError as error:
            self.fail(error)
        self._prefill_tokens -= len(accepted.prompt)
        self._send_prompts()

    def _tick(self) -> None:
        if self._events.empty():
            self._events.put_nowait(None)
        self._timer = self._loop.call_later(TICK_S, self._tick)

    def _hear(self, first_index: int, event: Output | RequestError) -> None:
        """On the engine's thread."""
        if isinstance(event, RequestError):
            self._post(self.fail, event)
            return
        event.index += first_index
        if not self._wholes:
            self._post(self._take, event)
            return
        self._wholes[event.index].extend(event)
        self._logprobs += sum(1 + len(each.top) for each in (*event.scores, *event.prompt_scores))
        if self._logprobs > limits.LOGPROBS:
            message = f"the response has over {limits.LOGPROBS:,} log-probabilities; stream it"
            self._post(self.fail, RequestError(message, code="limit_exceeded", param="logprobs"))
        elif event.finish_reason:
            self._post(self._take, self._wholes[event.index])

    def _post(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the event loop has closed, and nobody is listening
            self._loop.call_soon_threadsafe(function, *arguments)

    def _take(self, output: Output) -> None:
        if self._has_failed:
            return
        self._events.put_nowait(output)
        self.unread_bytes += self._size_bytes(output)
        if self.unread_bytes > limits.UNREAD_BYTES:
            self.give_up_on_reader()

    def _size_bytes(self, output: Output) -> int:
        """A prompt's own scores come all at once, however fast the reader is."""
        if self._wholes:
            return 0
        return _OUTPUT_BYTES + _LOGPROB_BYTES * sum(1 + len(each.top) for each in output.scores)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._timer.cancel()
        if self._unfinished:
            self.fail(RequestError("the client hung up", code="cancelled"))
