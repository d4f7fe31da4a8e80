"""Carries a request's prompts to the engine's thread, and its outputs back to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

from starlette.types import Receive

from warmturn.cache.report import total
from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.job import Job
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.request import Output
from warmturn.server.request_body import wait_for_disconnect
from warmturn.server.request_log import RequestStats

TICK_S = 4.0  # A stream is never silent for more than two ticks.

_PREFILL_TOKENS = 4096  # One body has about so many prompt tokens in the engine's queue at most.
_OUTPUT_BYTES = 600  # The memory that one output takes.
_LOGPROB_BYTES = 130

Preparation = Callable[[AcceptedRequest], AbstractAsyncContextManager[AcceptedRequest]]
"""A context that is entered before a request reaches the engine, and left at its first output.
A decoder uses it to have the prompt prefilled elsewhere, and a replica to borrow its history."""


class OutputStream:
    """Submits one HTTP request's prompts to the engine, and yields their outputs. Its jobs are
    cancelled when the response ends, whichever side ends it."""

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
        self.sequences = n * len(accepted)  # How many count towards the queue's limit.
        self._unfinished = self.sequences
        self.unread_bytes = 0  # The memory of the outputs that the client has yet to read.
        self._error: RequestError | None = None
        # Without a stream, the event loop need not wake for each token.
        self._accumulated = None if stream else [Output(index) for index in range(self._unfinished)]
        self._logprobs = 0  # How many those hold.
        self._unsent = deque((n * index, each) for index, each in enumerate(accepted))
        self._prompt_tokens = sum(len(each.prompt) for each in accepted)
        self._prefill_tokens = 0  # In the prompts that are submitted, and have no output yet.
        self._jobs: list[Job] = []
        self._submitting: list[asyncio.Task[None]] = []
        self._submit_prompts()
        self._timer = self._loop.call_later(TICK_S, self._tick)
        self.ended = asyncio.create_task(self._watch_disconnect(receive))

    async def outputs(self) -> AsyncIterator[Output | None]:
        """Yields outputs until every choice has finished, and None for each idle `TICK_S`."""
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
        """Cancels the jobs. `outputs` raises the error after it has yielded what has already
        come."""
        if self._error:
            self._events.put_nowait(error)
            return
        self._error = error
        self.sequences = 0
        self._unsent.clear()
        for job in self._jobs:
            self._engine.cancel(job)
        for task in self._submitting:
            task.cancel()
        self._events.put_nowait(error)

    def stats(self) -> RequestStats:
        """What the prompts have cost, for the log's line once the response has ended."""
        reports = [job.report for job in self._jobs if job.report]
        error = self._error or _hung_up()
        return RequestStats(
            prompt_tokens=self._prompt_tokens,
            output_tokens=sum(job.output_tokens for job in self._jobs),
            report=total(reports) if reports else None,
            queue_s=self._first([job.started_s for job in self._jobs]),
            first_token_s=self._first([job.first_token_s for job in self._jobs]),
            error=error if self._unfinished else None,
        )

    def give_up_on_reader(self) -> None:
        """Drops the unread outputs, and fails the request."""
        while not self._events.empty():
            self._events.get_nowait()
        self.unread_bytes = 0
        message = "the stream was ended because its client had fallen too far behind in reading it"
        self.fail(RequestError(message, code="limit_exceeded"))

    def _first(self, times_s: list[float | None]) -> float | None:
        """Seconds from the request's arrival to the first of those times, if any has come."""
        return min((each - self._arrived_s for each in times_s if each is not None), default=None)

    def _submit_prompts(self) -> None:
        """Submits a few prompts at a time, so that other requests need not wait behind all of
        them."""
        while self._unsent and self._prefill_tokens < _PREFILL_TOKENS:
            first_index, accepted = self._unsent.popleft()
            self._prefill_tokens += len(accepted.prompt)
            self._submitting.append(asyncio.create_task(self._submit(first_index, accepted)))

    async def _submit(self, first_index: int, accepted: AcceptedRequest) -> None:
        """Submits one prompt, and waits for its first output."""
        begun = asyncio.Event()
        is_first = True

        def listener(event: Output | RequestError) -> None:
            nonlocal is_first
            self._on_engine_event(first_index, event)
            if is_first:
                is_first = False
                self._post(begun.set)

        try:
            async with self._preparation(accepted) as prepared:
                self._jobs.append(self._engine.submit(prepared, listener, self._arrived_s))
                await begun.wait()
        except RequestError as error:
            self.fail(error)
        self._prefill_tokens -= len(accepted.prompt)
        self._submit_prompts()

    def _tick(self) -> None:
        if self._events.empty():
            self._events.put_nowait(None)
        self._timer = self._loop.call_later(TICK_S, self._tick)

    def _on_engine_event(self, first_index: int, event: Output | RequestError) -> None:
        """Runs on the engine's thread, and passes an output or an error to the event loop."""
        if isinstance(event, RequestError):
            self._post(self.fail, event)
            return
        event.index += first_index
        if not self._accumulated:
            self._post(self._enqueue, event)
            return
        self._accumulated[event.index].extend(event)
        self._logprobs += sum(1 + len(each.top) for each in (*event.scores, *event.prompt_scores))
        if self._logprobs > limits.LOGPROBS:
            message = f"the response has over {limits.LOGPROBS:,} log-probabilities; stream it"
            self._post(self.fail, RequestError(message, code="limit_exceeded", param="logprobs"))
        elif event.finish_reason:
            self._post(self._enqueue, self._accumulated[event.index])

    def _post(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the event loop has closed, and nobody is listening
            self._loop.call_soon_threadsafe(function, *arguments)

    def _enqueue(self, output: Output) -> None:
        if self._error:
            return
        self._events.put_nowait(output)
        self.unread_bytes += self._size_bytes(output)
        if self.unread_bytes > limits.UNREAD_BYTES:
            self.give_up_on_reader()

    def _size_bytes(self, output: Output) -> int:
        """The memory that an output counts for. A prompt's scores are left out, since they come all
        at once however fast the client reads."""
        if self._accumulated:
            return 0
        return _OUTPUT_BYTES + _LOGPROB_BYTES * sum(1 + len(each.top) for each in output.scores)

    async def _watch_disconnect(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._timer.cancel()
        if self._unfinished:
            self.fail(_hung_up())


def _hung_up() -> RequestError:
    return RequestError("the client hung up", code="cancelled")
