"""Learns, from the past alone, how soon what has been idle for so long will be wanted again.

Idle time is cut into geometric bins, and the hazard of a bin is the share of the waits that came
to it which ended there. A wait that is still open counts in the bins that it has passed. Each of a
wait's traits in turn multiplies the hazard by the returns seen with that trait, over those that the
traits before it would explain. So a rare trait changes little.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Traits = tuple[Hashable, ...]

_EDGES_S = [0.0, *(2 ** (step / 4) for step in range(-24, 72))]  # from 16 ms to over two days
_BINS = len(_EDGES_S)
_ENDS_S = [*_EDGES_S[1:], 2 * _EDGES_S[-1]]
_WIDTHS_S = np.subtract(_ENDS_S, _EDGES_S)
_NEARNESS = np.exp(-0.5 * (np.subtract.outer(range(_BINS), range(_BINS)) / 2) ** 2)

_PRIOR_HAZARD = 0.05  # the same in every bin, which orders by least recent use
_PRIOR_RETURNS = 4.0  # what a trait must be seen to do before it is half believed
_FIRST_RETURNS = 0.5  # the same for the first, which has only the prior hazard to go by
_MOST_OPEN = 1 << 14
_MOST_ROWS = 8000
_GENERAL_TRAITS = 2  # Past `_MOST_ROWS` kinds of wait, a new kind keeps only this many traits.
_HALF_LIFE = 1 << 15  # in waits


@dataclass(eq=False, slots=True)
class Absence:
    """One wait for a conversation or a fork to be asked for again."""

    since_s: float
    traits: Traits


class ReturnModel:
    """A survival model of absences, which is fitted again as more are seen."""

    def __init__(self) -> None:
        self._open: dict[Absence, int] = {}  # oldest first, with their rows
        self._rows: dict[Traits, int] = {}
        self._closed = np.zeros((2, 16, _BINS))  # by row and last bin: given up, and returned
        self._factors: list[dict[Hashable, Floats]] = []  # for each trait, by its value
        self._rates: dict[Traits, list[float]] = {}
        self._waits = 0
        self._fitted_waits = 0

    def open(self, traits: Traits, now_s: float) -> Absence:
        """Begins a wait. Every wait has the same number of traits, the most general first."""
        if len(self._rows) >= _MOST_ROWS and traits not in self._rows:
            traits = traits[:_GENERAL_TRAITS] + (None,) * len(traits[_GENERAL_TRAITS:])
        row = self._rows.setdefault(traits, len(self._rows))
        if row == self._closed.shape[1]:
            self._closed = np.concatenate([self._closed, np.zeros_like(self._closed)], axis=1)
        wait = Absence(now_s, traits)
        self._open[wait] = row
        if len(self._open) > _MOST_OPEN:
            self.close(next(iter(self._open)), now_s, has_returned=False)
        self._waits += 1
        if self._waits - self._fitted_waits >= min(2048, max(8, self._waits // 8)):
            self._fit(now_s)
        return wait

    def backdate(self, wait: Absence, age_s: float) -> None:
        """Makes a new wait that old. It does not count in the bins that it has already passed,
        since it would not be here if it had ended in one of them."""
        wait.since_s -= age_s
        self._closed[0, self._open[wait], _bin(age_s)] -= 1

    def close(self, wait: Absence, now_s: float, has_returned: bool) -> None:
        if (row := self._open.pop(wait, None)) is not None:
            self._closed[int(has_returned), row, _bin(now_s - wait.since_s)] += 1

    def rate(self, wait: Absence, now_s: float) -> tuple[float, float]:
        """The best ratio, over all horizons, of the chance of a return to the seconds waited for
        it; and the time until which that holds."""
        if (rates := self._rates.get(wait.traits)) is None:
            rates = self._rates[wait.traits] = _best_rates(self._hazards(wait.traits))
        index = _bin(now_s - wait.since_s)
        rate = rates[index]
        # Bins can pass so fast that little could change in one, and the last has no end.
        age_s = max(0.0, now_s - wait.since_s)
        soon_s = min(0.1 / rate if rate else math.inf, age_s + 1)
        return rate, wait.since_s + max(_ENDS_S[index], age_s + soon_s)

    def due_s(self, wait: Absence, chance: float) -> float | None:
        """When it will have returned with that chance, if it ever will."""
        gone = 1 - np.cumprod(1 - self._hazards(wait.traits))
        index = int(np.searchsorted(gone, chance))
        return wait.since_s + _EDGES_S[index] if index < _BINS else None

    def _hazards(self, traits: Traits) -> Floats:
        hazards: Floats = np.full(_BINS, _PRIOR_HAZARD)
        for factors, value in zip(self._factors, traits, strict=False):
            hazards *= factors.get(value, 1.0)
        return hazards.clip(max=0.95)

    def _fit(self, now_s: float) -> None:
        self._closed *= 0.5 ** ((self._waits - self._fitted_waits) / _HALF_LIFE)
        self._fitted_waits = self._waits
        self._factors = []
        self._rates = {}
        given_up, returned = self._closed[:, : len(self._rows)].copy()
        ages_s = now_s - np.array([wait.since_s for wait in self._open])
        bins = np.maximum(0, np.searchsorted(_EDGES_S, ages_s, "right") - 1)
        np.add.at(given_up, (list(self._open.values()), bins), 1)
        came = np.cumsum((given_up + returned)[:, ::-1], axis=1)[:, ::-1] - given_up
        expected = came * _PRIOR_HAZARD
        for level, values in enumerate(zip(*self._rows, strict=True)):
            groups: dict[Hashable, int] = {}
            of_row = np.array([groups.setdefault(value, len(groups)) for value in values])
            seen = _sums(of_row, returned)
            due = _sums(of_row, expected)
            # Not a matrix product, which would wake the BLAS threads beside the kernels'.
            near_seen, near_due = np.einsum("sgb,bc->sgc", [seen, due], _NEARNESS)
            if level:
                factors = (near_seen + _PRIOR_RETURNS) / (near_due + _PRIOR_RETURNS)
            else:  # the most general trait has the returns to tell one bin from the next
                factors = _carried(near_seen, near_due)
                factors *= (seen + _PRIOR_RETURNS) / (due * factors + _PRIOR_RETURNS)
            expected *= factors[of_row]
            self._factors.append(dict(zip(groups, factors, strict=True)))


def _bin(age_s: float) -> int:
    return bisect_right(_EDGES_S, age_s, 1) - 1


def _sums(of_row: NDArray[np.int_], rows: Floats) -> Floats:
    cells = (of_row[:, None] * _BINS + np.arange(_BINS)).ravel()
    return np.bincount(cells, rows.ravel()).reshape(-1, _BINS).astype(np.float64)


def _carried(seen: Floats, due: Floats) -> Floats:
    """A bin that few waits have come to is taken to be like the one before it."""
    factors = np.empty_like(seen)
    before = np.ones(len(seen))
    for index, (returns, expected) in enumerate(zip(seen.T, due.T, strict=True)):
        # The first rises fast when returns begin, and the second falls slowly when they end.
        factors[:, index] = before = np.maximum(
            (returns + _FIRST_RETURNS * before) / (expected + _FIRST_RETURNS),
            (returns + _FIRST_RETURNS) / (expected + _FIRST_RETURNS / before),
        )
    return factors


def _best_rates(hazards: Floats) -> list[float]:
    """`ReturnModel.rate` for each bin. Later bins are worth waiting for if they raise the ratio."""
    left = (1 - hazards).cumprod()
    gains = left / (1 - hazards) * hazards
    runs: list[tuple[float, float]] = []  # the nearest last
    rates = []
    for gain, held_s in zip(
        gains[::-1].tolist(), ((left + gains / 2) * _WIDTHS_S)[::-1].tolist(), strict=True
    ):
        while runs and runs[-1][0] * held_s > gain * runs[-1][1]:
            later_gain, later_s = runs.pop()
            gain += later_gain
            held_s += later_s
        runs.append((gain, held_s))
        rates.append(gain / held_s)
    return rates[::-1]
