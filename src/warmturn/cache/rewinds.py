"""Learns where, in the turn before it, a prompt departs."""

import math
from itertools import accumulate

from warmturn.cache.turn import Turn

# A depth of 0 is the turn's end, 1 its prompt's end, 2 one id before that, and 3 its start. Beyond
# those it is the log of what is dropped over what is kept, which resolves both ends of a history.
_OWN = 4
_OCTAVES = 10
_DEPTHS = _OWN + 2 * _OCTAVES
_PRIOR = [1.0, 0.03, 0.03, 0.03] + [0.02 / (_DEPTHS - _OWN)] * (_DEPTHS - _OWN)
_HALF_LIFE = 4096  # in returns


def depth(turn: Turn, position: int) -> float:
    """How far back into a turn a position lies, on the scale described above."""
    if position >= turn.end:
        return 0
    if position >= turn.prompt:
        return (turn.end - position) / (turn.end - turn.prompt)
    if position >= turn.start:
        return 2 + (turn.prompt - 1 - position) / max(1, turn.prompt - 1 - turn.start)
    octaves = math.log2((turn.start - position) / position) + _OCTAVES
    return _OWN - 1 + (0.01 if octaves < 0.01 else min(octaves, 2 * _OCTAVES))


def chance_kept(turn: Turn, position: int) -> float:
    """The chance that a prompt which follows the turn has all up to the position."""
    at = depth(turn, position)
    index = int(at)
    low = turn.rewinds[index]
    return low + (at - index) * (turn.rewinds[index + 1] - low)


class RewindModel:
    """A histogram of how far back into the last turn the next prompt departs."""

    def __init__(self) -> None:
        self._counts = _PRIOR.copy()

    def note(self, turn: Turn, position: int) -> None:
        self._counts[math.ceil(depth(turn, position))] += 1
        if sum(self._counts) > 2 * _HALF_LIFE:
            self._counts = [(a + b) / 2 for a, b in zip(self._counts, _PRIOR, strict=True)]

    def shares(self) -> list[float]:
        """For each depth, the share of prompts that went back no further."""
        total = sum(self._counts)
        return [count / total for count in accumulate([*self._counts, 0])]
