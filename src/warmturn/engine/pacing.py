"""Keeps one request's slow grammar from stalling every other stream.

A grammar's masks are computed on the engine's thread, and an ambiguous one can take a tenth of a
second for each token of each choice. Such a choice waits with its logits until its turn, and is not
scheduled meanwhile, as it has no token left to compute. Its output is the same.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from warmturn.engine.job import Job
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import Floats

SLOW_S = 0.005  # to choose one token
BURST_S = 0.1  # the most time for grammars between two steps, but for one token's


class GrammarPacer:
    """Slow grammars get half of the engine's time while anything else can run, and else all."""

    def __init__(self, clock: Callable[[], float]):
        self._clock = clock
        self._slow: WeakSet[Job] = WeakSet()
        self._deferred: dict[Sequence, tuple[Floats, Floats]] = {}  # oldest first
        self._credit_s = BURST_S
        self._credited_until_s = clock()
        self._spent_s = 0.0  # in this step

    def defers(self, job: Job, sequence: Sequence, logits: Floats, log_totals: Floats) -> bool:
        """Keeps the logits for `due`, unless its token is to be chosen at once."""
        if not job.accepted.constraint or sequence.remaining:
            return False
        if job not in self._slow and self._spent_s < BURST_S:
            return False
        self._deferred[sequence] = logits.copy(), log_totals.copy()
        return True

    def due(self, is_alone: bool) -> Iterator[tuple[Sequence, Floats, Floats]]:
        """Call after each step. `is_alone` says that there was nothing to run in it."""
        earned_s = BURST_S if is_alone else self._clock() - self._credited_until_s
        self._credit_s = min(BURST_S, self._credit_s + earned_s)
        for sequence in list(self._deferred):
            if self._credit_s <= 0:
                break
            if sequence in self._deferred and _is_computed(sequence):
                yield sequence, *self._deferred.pop(sequence)
        self._credited_until_s, self._spent_s = self._clock(), 0.0

    @property
    def is_waiting(self) -> bool:
        """Whether a sequence waits for nothing but its turn."""
        return any(map(_is_computed, self._deferred))

    @contextmanager
    def timing(self, job: Job) -> Iterator[None]:
        """Around the choice of one token."""
        started_s = self._clock()
        yield
        spent_s = self._clock() - started_s
        if job.accepted.constraint and spent_s > SLOW_S:
            self._slow.add(job)
            self._credit_s -= spent_s
            self._credited_until_s += spent_s
            self._spent_s += spent_s
        else:
            self._slow.discard(job)

    def forget(self, sequence: Sequence) -> None:
        self._deferred.pop(sequence, None)


def _is_computed(sequence: Sequence) -> bool:
    """One that has been pre-empted must first get back to where it was."""
    return bool(sequence.running and not (sequence.running.is_waiting or sequence.remaining))
