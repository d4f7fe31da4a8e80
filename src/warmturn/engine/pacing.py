"""Computes grammar masks, and keeps one request's slow grammar from stalling every other stream.

Masks are computed on the engine's thread, and an ambiguous grammar can take a tenth of a second for
each token of each choice. A sequence is not scheduled until it has its mask, so a slow one simply
misses some steps. Its output is the same.
"""

from collections.abc import Callable
from weakref import WeakSet

from warmturn.engine.choice import Choice
from warmturn.engine.job import Job

SLOW_S = 0.005  # A grammar is slow if one mask takes longer than this.
BURST_S = 0.1  # The time for slow masks between two steps. The last of them may overrun it.


class GrammarPacer:
    """Gives slow grammars half of the engine's time while anything else can run, and else all."""

    def __init__(self, clock: Callable[[], float]):
        self._clock = clock
        self._queue: dict[Choice, Job] = {}  # Those that need a mask, oldest first.
        self._slow: WeakSet[Job] = WeakSet()
        self._credit_s = BURST_S
        self._credited_until_s = clock()

    @property
    def has_work(self) -> bool:
        """Whether any admitted sequence is waiting for its mask."""
        return any(choice.sequence.allocation for choice in self._queue)

    def add(self, job: Job, choice: Choice) -> None:
        self._queue[choice] = job

    def remove(self, choice: Choice) -> None:
        self._queue.pop(choice, None)

    def compute_masks(self, was_idle: bool) -> dict[Job, Exception]:
        """Computes as many as there is time for, and returns the jobs whose grammar has failed.

        `was_idle` says that the last step had nothing to run.
        """
        failed: dict[Job, Exception] = {}
        if not self._queue:
            return failed
        earned_s = BURST_S if was_idle else self._clock() - self._credited_until_s
        self._credit_s = min(BURST_S, self._credit_s + earned_s)
        credit_before_s = self._credit_s
        admitted = [each for each in self._queue.items() if each[0].sequence.allocation]
        for choice, job in sorted(admitted, key=lambda each: each[1] in self._slow):
            if credit_before_s - self._credit_s >= BURST_S:
                break
            if job in failed or (job in self._slow and self._credit_s <= 0):
                continue
            del self._queue[choice]
            try:
                self._timed(job, choice.compute_mask)
            except Exception as error:  # A grammar touches no shared state, so the others go on.
                failed[job] = error
        self._credited_until_s = self._clock()
        return failed

    def compute_draft_masks(self, job: Job, choice: Choice, draft: list[int]) -> None:
        """A slow grammar gets none, so its draft goes unused."""
        if job not in self._slow:
            self._timed(job, lambda: choice.compute_draft_masks(draft), masks=len(draft))

    def _timed(self, job: Job, compute: Callable[[], None], masks: int = 1) -> None:
        started_s = self._clock()
        compute()
        took_s = self._clock() - started_s
        if took_s > SLOW_S * masks:
            self._slow.add(job)
            self._credit_s -= took_s
        else:
            self._slow.discard(job)
