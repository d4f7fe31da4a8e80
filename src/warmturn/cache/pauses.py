"""Guesses the pause after a turn, by least squares on the pauses seen so far.

The guess only sorts turns into groups. How each group really returns is counted apart.
"""

import math
from operator import mul

import numpy as np

from warmturn.cache.turn import Turn, log_pause

_TERMS = 11
_RETURNS_PER_FIT = 32
_KEPT = 1 - 1 / 256  # of the past, at each fit


class PauseModel:
    """A running linear regression of the log of a turn's pause on its conversation's past."""

    def __init__(self) -> None:
        self._moments = np.zeros((_TERMS, _TERMS + 1))  # of the terms, with them and the pause
        self._weights = [0.0] * _TERMS
        self._rows: list[tuple[float, ...]] = []

    def note(self, turn: Turn, pause_s: float) -> float:
        """Returns by how much the log of the pause is above the guess."""
        self._rows.append(row := (*_terms(turn), log_pause(pause_s)))
        late = row[-1] - sum(map(mul, self._weights, row))
        if len(self._rows) == _RETURNS_PER_FIT:
            rows = np.array(self._rows)
            self._rows = []
            self._moments = _KEPT * self._moments + np.einsum("ra,rb->ab", rows[:, :-1], rows)
            squares = self._moments[:, :-1]
            products = self._moments[:, -1]
            self._weights = np.linalg.solve(squares + np.eye(_TERMS), products).tolist()
        return late

    def guess(self, turn: Turn) -> float:
        """The expected log of the pause after this turn."""
        guess: float = sum(map(mul, self._weights, _terms(turn)))
        return guess


def _terms(turn: Turn) -> tuple[float, ...]:
    habit = turn.habit
    stop, has_text, reply_tokens = turn.ending
    reply = math.log2(1 + reply_tokens)
    kinds = (not habit.returns, stop == "stop", stop == "tool", has_text)
    return (
        1,
        habit.pace,
        habit.usual_pace,
        habit.last_pace,
        habit.usual_reply,
        reply,
        reply * reply / 8,
        *kinds,
    )
