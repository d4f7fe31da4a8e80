"""Reads and explains each turn once it is over, on a thread of its own, so that none waits."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Lock

from warmturn.cache.ending import Ending
from warmturn.dialogue import Call
from warmturn.errors import RequestError
from warmturn.observe.comparison import Comparison
from warmturn.observe.conversations import Conversations
from warmturn.observe.monitor import Monitor
from warmturn.observe.turn import Outcome, TurnRecord
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.request import Output, Prompt, Request, Sampling
from warmturn.router.causes import CauseTracker
from warmturn.router.prompts import PromptReader, RoutedPrompt
from warmturn.router.response_parser import ResponseParser
from warmturn.workload.tracing import TracedRequest, Tracer

log = logging.getLogger(__name__)

_MOST_PENDING = 256
_PENDING_BYTES = 256 << 20  # of their bodies


@dataclass(frozen=True)
class FinishedRequest:
    reading: RoutedPrompt
    tap: ResponseParser
    elsewhere: int  # that a replica which it was not sent to could have resumed at
    arrived_s: float
    first_token_s: float | None
    ended_s: float

    @property
    def outcome(self) -> Outcome:
        stop = self.tap.stop
        if self.tap.has_failed or not stop:
            return "error" if self.tap.has_failed else "abort"
        return "length" if stop == "length" else "stop"


class TurnRecorder:
    def __init__(
        self,
        reader: PromptReader,
        monitor: Monitor,
        tracer: Tracer | None,
        keeps_text: bool,
        most_keys: int,
    ):
        self._monitor, self._tracer, self._keeps_text = monitor, tracer, keeps_text
        self._reader = reader
        self._conversations, self._causes = Conversations(), CauseTracker(most_keys)
        self._thread = ThreadPoolExecutor(1, "warmturn recorder")
        self._lock = Lock()
        self._pending = self._pending_bytes = self.skipped = 0

    def add(self, ended: FinishedRequest, settle: Callable[[RoutedPrompt], None]) -> None:
        """`settle` hears, on the event loop, all that is going to be read of its prompt."""
        size_bytes = ended.reading.size_bytes
        with self._lock:
            has_room = self._pending < _MOST_PENDING and self._pending_bytes < _PENDING_BYTES
            if has_room:
                self._pending += 1
                self._pending_bytes += size_bytes
        if has_room:
            post = asyncio.get_running_loop().call_soon_threadsafe
            self._thread.submit(self._try, ended, lambda reading: post(settle, reading))
        else:
            self.skipped += 1
            settle(ended.reading)

    def reset(self) -> None:
        self._thread.submit(self._causes.clear)
        if self._tracer:
            self._thread.submit(self._tracer.reset, time.monotonic())

    async def catch_up(self) -> None:
        await asyncio.wrap_future(self._thread.submit(int))

    def close(self) -> None:
        self._thread.shutdown()
        if self._tracer:
            self._tracer.close()

    def _try(self, ended: FinishedRequest, settle: Callable[[RoutedPrompt], object]) -> None:
        reading = ended.reading
        try:
            try:
                reading = self._reader.read(reading)
            finally:
                settle(reading)
            if ended.tap.response and isinstance(reading.body, ResponsesBody):
                with suppress(RequestError, LookupError, TypeError):
                    reading.body.remember(ended.tap.response)
            if len(reading.line.ids):
                self._record(replace(ended, reading=reading))
        except Exception:
            log.exception("A turn could not be explained")
        finally:
            with self._lock:
                self._pending -= 1
                self._pending_bytes -= ended.reading.size_bytes

    def _record(self, ended: FinishedRequest) -> None:
        reading, tap = ended.reading, ended.tap
        line, prompt = reading.line, _prompt(reading)
        request = Request(prompt, Sampling(), line.salt, conversation=reading.name)
        tip, earlier, comparison = self._conversations.begin(request, line.ids)
        self._conversations.end(
            tip, line.ids, Output(0, calls=[Call("", "", {})] * (tap.stop == "tool"))
        )
        if self._keeps_text and earlier:
            comparison = comparison.with_excerpts(
                earlier.lines[0], line.ids, reading.renderer.decode
            )
        length, report = tap.prompt_tokens or len(line.ids), None
        if tap.has_output:
            report = self._causes.report(
                line, tap, ended.elsewhere, (ended.arrived_s, ended.ended_s)
            )
            comparison = _scaled(comparison, length / len(line.ids))
            report = comparison.attribute(report, length)
        first_s = ended.first_token_s
        turn = TurnRecord(
            request_id=tap.id or "",
            conversation=tip.conversation.number,
            name=reading.name,
            salt=line.salt,
            ended_at=time.time(),
            outcome=ended.outcome,
            prompt_tokens=length,
            output_tokens=tap.output_tokens,
            report=report,
            change=comparison.change if report and report.diverged_at else None,
            first_token_s=None if first_s is None else first_s - ended.arrived_s,
            total_s=ended.ended_s - ended.arrived_s,
        )
        self._monitor.record(turn)
        if self._tracer and report:
            ending = Ending(tap.stop or "abort", tap.has_text, tap.output_tokens)
            times_s, lengths = (ended.arrived_s, ended.ended_s), (len(line.ids), len(line.ids))
            served = TracedRequest(
                *times_s, *lengths, ending, turn.conversation, prompt.boundaries, False
            )
            self._tracer.ended(line, served)


def _prompt(reading: RoutedPrompt) -> Prompt:
    try:
        if reading.dialogue:
            return reading.renderer.prompt(reading.dialogue, reading.line.salt)
    except RequestError:  # a replica of another make may serve what warmturn would refuse
        pass
    return Prompt(reading.line.ids.tolist())


def _scaled(comparison: Comparison, scale: float) -> Comparison:
    at = comparison.at and replace(comparison.at, token=round(comparison.at.token * scale))
    return replace(comparison, at=at, history_end=round(comparison.history_end * scale))
