"""The engine: each step schedules a batch, runs it, and hands out what it produced.

It is not thread-safe; `loop.py` runs it on a thread of its own.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmturn.cache.layout import StateClass
from warmturn.engine.choice import Accepted, Choice
from warmturn.engine.loading import Loaded
from warmturn.engine.options import Options
from warmturn.engine.scheduler import Batch, Scheduler
from warmturn.engine.sequence import Sequence
from warmturn.errors import RequestError
from warmturn.kernels.step import Floats
from warmturn.request import Output

log = logging.getLogger(__name__)

PROGRESS_INTERVAL_S = 5.0

Listener = Callable[[Output | RequestError], None]


@dataclass(eq=False)
class Job:
    """A request in flight. Its listener hears each output, or else one error that ends it."""

    accepted: Accepted
    listener: Listener
    sequences: list[Sequence] = field(default_factory=list)


class Engine:
    def __init__(
        self, loaded: Loaded, options: Options, clock: Callable[[], float] = time.monotonic
    ):
        self.loaded, self._options, self._clock = loaded, options, clock
        self.scheduler = Scheduler(loaded.residency, options)
        self._live: dict[Sequence, tuple[Job, Choice]] = {}
        self._progress: dict[Sequence, tuple[float, int]] = {}  # when and where it was last logged

    @property
    def jobs(self) -> set[Job]:
        return {job for job, _ in self._live.values()}

    @property
    def is_idle(self) -> bool:
        return not self._live

    def add(self, job: Job) -> None:
        for index in range(job.accepted.request.sampling.n):
            choice = Choice(job.accepted, index, self.loaded.tokenizer)
            job.sequences.append(choice.sequence)
            self._live[choice.sequence] = job, choice
            self.scheduler.add(choice.sequence, self._clock())

    def cancel(self, job: Job, error: RequestError | None = None) -> None:
        live = [sequence for sequence in job.sequences if sequence in self._live]
        for sequence in live:
            self._remove(sequence)
        if live and error:
            job.listener(error)

    def step(self) -> None:
        started_s = self._clock()
        for job in {self._live[sequence][0] for sequence in self.scheduler.overdue(started_s)}:
            if not any(sequence.furthest for sequence in job.sequences):
                limit = f"--queue-timeout, {self._options.queue_timeout} s"
                self.cancel(
                    job, RequestError(f"the request waited more than {limit}", code="queue_timeout")
                )
        batch = self.scheduler.schedule()
        if not batch:
            return
        logits, log_totals = self.loaded.runner.run([chunk for _, chunk in batch])
        self.scheduler.advance(batch)
        self._log_progress(batch, started_s)
        end = 0
        for sequence, chunk in batch:
            start, end = end, end + chunk.outputs
            if chunk.outputs and sequence in self._live:
                self._deliver(sequence, logits[start:end], log_totals[start:end])

    def reset_cache(self) -> bool:
        """Does nothing while requests are running, whose state would come straight back."""
        if self.scheduler.running:
            return False
        self.loaded.residency.cache.clear()
        return True

    def status(self) -> dict[str, Any]:
        pool = self.loaded.residency.pool
        device = {
            "capacity_bytes": pool.capacity_bytes,
            "used_bytes": pool.capacity_bytes - pool.free_bytes,
            "pinned_bytes": pool.pinned_bytes,
            "used_bytes_by_class": {each.value: pool.used_bytes(each) for each in StateClass},
        }
        return {
            "tiers": {"device": device},
            "pending_stores": 0,  # the device tier shares a request's pages, and copies nothing
            "running": len(self.scheduler.running),
            "waiting": len(self.scheduler.waiting),
            "counters": dict(self.scheduler.counters),
            "numerics_id": self.loaded.numerics_id,
        }

    def _deliver(self, sequence: Sequence, logits: Floats, log_totals: Floats) -> None:
        job, choice = self._live[sequence]
        try:
            output = choice.accept(logits, log_totals)
        except Exception as error:  # a choice touches no shared state, so the others can go on
            log.exception("A request has failed")
            self.cancel(job, RequestError(f"the request failed: {error}", code="internal_error"))
            return
        if output:
            if output.finish_reason:  # first, so that the next turn finds its history
                self._remove(sequence)
            job.listener(output)

    def _remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._progress.pop(sequence, None)
        del self._live[sequence]

    def _log_progress(self, batch: Batch, started_s: float) -> None:
        for sequence, chunk in batch:
            if sequence.remaining:
                since_s, since = self._progress.setdefault(sequence, (started_s, chunk.position))
                now_s, done = self._clock(), sequence.computed
                if now_s - since_s >= PROGRESS_INTERVAL_S:
                    speed = (done - since) / (now_s - since_s)
                    log.info(
                        f"Prefill: {done:,} of {sequence.length:,} tokens, {speed:,.0f} tokens/s"
                    )
                    self._progress[sequence] = now_s, done
