"""Records each finished request for `/explain`, the metrics and the trace log."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Lock
from weakref import WeakKeyDictionary

from warmturn.cache.ending import Ending
from warmturn.dialogue import Call
from warmturn.errors import RequestError
from warmturn.observe.comparison import Comparison
from warmturn.observe.conversations import Conversation, Conversations
from warmturn.observe.journal import Journal
from warmturn.observe.metrics import Metrics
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
    """A relayed request whose response has ended."""

    prompt: RoutedPrompt
    reader: PromptReader  # That of its model.
    model_name: str
    replica_url: str
    request_id: str
    client_request_id: str | None
    response: ResponseParser
    other_resume: int  # As in `InFlightRequest`.
    arrived_s: float
    first_token_s: float | None
    ended_s: float

    @property
    def outcome(self) -> Outcome:
        stop = self.response.stop
        if self.response.has_failed or not stop:
            return "error" if self.response.has_failed else "abort"
        return "length" if stop == "length" else "stop"


class TurnRecorder:
    """Explains one model's finished requests on a thread of its own, so that no response waits."""

    def __init__(
        self,
        journal: Journal,
        metrics: Metrics,
        numbers: Iterator[int],
        keeps_text: bool,
        most_keys: int,
    ):
        self.tracer: Tracer | None = None
        self._journal = journal
        self._metrics = metrics
        self._next_numbers = numbers  # No two models' conversations have the same one.
        self._numbers = WeakKeyDictionary[Conversation, int]()
        self._keeps_text = keeps_text
        self._conversations = Conversations()
        self._causes = CauseTracker(most_keys)
        self._thread = ThreadPoolExecutor(1, "warmturn recorder")
        self._lock = Lock()
        self._pending = 0
        self._pending_bytes = 0
        self.skipped = 0

    def add(
        self, finished: FinishedRequest, settle: Callable[[RoutedPrompt], None]
    ) -> Future[TurnRecord | None] | None:
        """Queues a request, or skips it if too many are queued. Either way `settle` is called on
        the event loop, with the prompt as far as it will ever be rendered."""
        size_bytes = finished.prompt.size_bytes
        with self._lock:
            has_room = self._pending < _MOST_PENDING and self._pending_bytes < _PENDING_BYTES
            if has_room:
                self._pending += 1
                self._pending_bytes += size_bytes
        if not has_room:
            self.skipped += 1
            settle(finished.prompt)
            return None
        post = asyncio.get_running_loop().call_soon_threadsafe
        return self._thread.submit(self._process, finished, lambda prompt: post(settle, prompt))

    def reset(self) -> None:
        self._thread.submit(self._causes.clear)
        if self.tracer:
            self._thread.submit(self.tracer.reset, time.monotonic())

    async def catch_up(self) -> None:
        """Waits until all that has been added is recorded."""
        await asyncio.wrap_future(self._thread.submit(int))

    def close(self) -> None:
        self._thread.shutdown()
        if self.tracer:
            self.tracer.close()

    def _process(
        self, finished: FinishedRequest, settle: Callable[[RoutedPrompt], object]
    ) -> TurnRecord | None:
        prompt = finished.prompt
        try:
            try:
                prompt = finished.reader.render(prompt)
            finally:
                settle(prompt)
            if finished.response.last_object and isinstance(prompt.body, ResponsesBody):
                with suppress(RequestError, LookupError, TypeError):
                    prompt.body.remember(finished.response.last_object)
            if len(prompt.keys.ids):
                return self._record(replace(finished, prompt=prompt))
        except Exception:
            log.exception("A turn could not be explained")
        finally:
            with self._lock:
                self._pending -= 1
                self._pending_bytes -= finished.prompt.size_bytes
        return None

    def _record(self, finished: FinishedRequest) -> TurnRecord:
        prompt = finished.prompt
        response = finished.response
        keys = prompt.keys
        bounded = _with_boundaries(prompt)
        request = Request(bounded, Sampling(), keys.salt, conversation=prompt.name)
        tip, earlier, comparison = self._conversations.begin(request, keys.ids)
        self._conversations.end(
            tip, keys.ids, Output(0, calls=[Call("", "", {})] * (response.stop == "tool"))
        )
        if self._keeps_text and earlier:
            comparison = comparison.with_excerpts(
                earlier.lines[0], keys.ids, prompt.renderer.decode
            )
        length = response.prompt_tokens or len(keys.ids)
        report = None
        if response.has_output:
            report = self._causes.report(
                keys, response, finished.other_resume, finished.arrived_s, finished.ended_s
            )
            comparison = _scaled(comparison, length / len(keys.ids))
            report = comparison.attribute(report, length)
        if tip.conversation not in self._numbers:
            self._numbers[tip.conversation] = next(self._next_numbers)
        first_s = finished.first_token_s
        turn = TurnRecord(
            request_id=response.id or finished.request_id,
            client_request_id=finished.client_request_id,
            model=finished.model_name,
            replica=finished.replica_url,
            conversation=self._numbers[tip.conversation],
            name=prompt.name,
            salt=keys.salt,
            ended_at=time.time(),
            outcome=finished.outcome,
            prompt_tokens=length,
            output_tokens=response.output_tokens,
            report=report,
            change=comparison.change if report and report.diverged_at else None,
            unseen_tokens=comparison.unseen(report, length),
            first_token_s=None if first_s is None else first_s - finished.arrived_s,
            total_s=finished.ended_s - finished.arrived_s,
        )
        self._journal.add(turn)
        self._metrics.record(turn)
        if self.tracer and report:
            ending = Ending(response.stop or "abort", response.has_text, response.output_tokens)
            count = len(keys.ids)
            served = TracedRequest(
                finished.arrived_s,
                finished.ended_s,
                count,
                count,
                ending,
                turn.conversation,
                bounded.boundaries,
                False,
            )
            self.tracer.ended(keys, served)
        return turn


def _with_boundaries(prompt: RoutedPrompt) -> Prompt:
    """Renders the prompt again, this time with the positions of its messages."""
    try:
        if prompt.dialogue:
            return prompt.renderer.prompt(prompt.dialogue, prompt.keys.salt)
    except RequestError:  # Another server may serve what warmturn would refuse
        pass
    return Prompt(prompt.keys.ids.tolist())


def _scaled(comparison: Comparison, scale: float) -> Comparison:
    """Converts a comparison from the router's tokens to the replica's."""
    at = comparison.at and replace(comparison.at, token=round(comparison.at.token * scale))
    history_end = round(comparison.history_end * scale)
    unseen_end = round(comparison.unseen_end * scale)
    return replace(comparison, at=at, history_end=history_end, unseen_end=unseen_end)
