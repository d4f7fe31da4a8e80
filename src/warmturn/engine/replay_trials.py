"""Decides whether `--use-replayssm` pays, by timing steps of decoding with it and without it.

It saves writing the recurrent state back, and costs arithmetic. Which matters more depends on the
machine, the model and the batch. The output is the same either way, so a server can try both.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

TRIALS = 8  # This many of the latest results are kept. ReplaySSM needs TRIALS - 1 wins among them.
# Trials run back to back until there are that many results, or this many have been tried. One that
# is interrupted has no result.
MOST_QUICK_TRIALS = 64
STEPS_BETWEEN_TRIALS = 500
_CYCLES_EACH_WAY = 2


@dataclass
class _History:
    """The trials at one size of batch."""

    step: int = 0  # Counts from the start of the latest trial.
    trials: int = 0
    wins: deque[bool] = field(default_factory=lambda: deque(maxlen=TRIALS))


class ReplayTrials:
    """Says for each step whether to use ReplaySSM, which the code calls being lazy. Batch sizes are
    grouped by powers of two, and each group has trials of its own.

    A cycle is the steps from one write of the state to the next. A trial is two cycles with
    ReplaySSM and two without. Only the second of each is timed, so that it has nothing of the other
    way in it, even on a device that runs behind the engine.
    """

    def __init__(self, cycle_steps: int):
        self._cycle_steps = cycle_steps
        self._histories: defaultdict[int, _History] = defaultdict(_History)
        self._sequences = 0
        self._times_s: list[float] = []  # When each cycle of the present trial began.

    def is_lazy(self, sequences: int, now_s: float) -> bool:
        """Whether a step uses ReplaySSM. Call it as each step that only decodes begins.

        A change in the number of sequences interrupts the present trial.
        """
        history = self._histories[sequences.bit_length()]
        if sequences != self._sequences:
            self.interrupt()
        self._sequences = sequences
        cycle, offset = divmod(history.step, self._cycle_steps)
        if not offset and cycle == len(self._times_s):
            self._times_s.append(now_s)
        history.step += 1
        if cycle < 2 * _CYCLES_EACH_WAY:
            return cycle < _CYCLES_EACH_WAY
        if cycle == 2 * _CYCLES_EACH_WAY and not offset:
            self._end_trial(history)
        is_quick = len(history.wins) < TRIALS and history.trials < MOST_QUICK_TRIALS
        if is_quick or history.step > STEPS_BETWEEN_TRIALS:
            history.step = 0
        return sum(history.wins) >= TRIALS - 1

    def interrupt(self) -> None:
        """Call for any other step. The present trial then has no result."""
        self._times_s = []

    def _end_trial(self, history: _History) -> None:
        history.trials += 1
        if self._times_s:
            _, lazy_start_s, lazy_end_s, plain_start_s, plain_end_s = self._times_s
            history.wins.append(lazy_end_s - lazy_start_s <= plain_end_s - plain_start_s)
        self._times_s = []
