"""Finds the smallest size of one tier that reaches a hit rate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from warmturn.plan.setup import TIERS, Case
from warmturn.plan.totals import RunTotals
from warmturn.plan.units import round_size

INFINITE_BYTES = 2**60
_STRIDE = 4
_TOLERANCE = 1.02


def hit_rate(run: RunTotals) -> float:
    return run.reused.total() / max(1, run.prompt_tokens)


@dataclass(frozen=True)
class SizeSearch:
    """A bisection for the smallest size of one tier that reaches a hit rate.

    It keeps no state: each step follows from the runs so far, of which it needs at least one.
    """

    infinite: Case  # with no limit on the tier that is sized
    hit_rate: float
    least_bytes: int = 0  # of that tier, below which a server cannot run the trace

    @property
    def tier(self) -> str:
        return TIERS[self.infinite.sizes.index(INFINITE_BYTES)]

    def next_case(self, runs: Iterable[RunTotals]) -> Case | None:
        """Returns what to replay next, or None if the search is over."""
        rates = {size: hit_rate(run) for size, run in self._own(runs).items()}
        enough = min((size for size, rate in rates.items() if rate >= self.hit_rate), default=None)
        if enough is None:
            return None if INFINITE_BYTES in rates else self.infinite
        if enough == self.least_bytes:
            return None
        short = max((size for size in rates if size < enough), default=None)
        if short is None:
            return self._at(self.least_bytes)
        if enough == INFINITE_BYTES:
            size = max(short, *self._at(0).sizes) * _STRIDE
        else:
            size = math.isqrt(short * enough) if short else enough // _STRIDE
        size = round_size(size)
        return self._at(size) if short < size < enough > short * _TOLERANCE else None

    def answer(self, runs: Iterable[RunTotals]) -> RunTotals:
        """Returns the smallest run that reaches the hit rate, or else the infinite one."""
        own = self._own(runs)
        enough = (size for size, run in own.items() if hit_rate(run) >= self.hit_rate)
        return own[min(enough, default=INFINITE_BYTES)]

    def _own(self, runs: Iterable[RunTotals]) -> dict[int, RunTotals]:
        """Returns, by size, the runs of this search that a server could run."""
        sized = ((run.case.sizes[TIERS.index(self.tier)], run) for run in runs)
        return {
            size: run
            for size, run in sized
            if size >= self.least_bytes and run.case == self._at(size)
        }

    def _at(self, size_bytes: int) -> Case:
        return resized(self.infinite, self.tier, size_bytes)


def resized(case: Case, tier: str, size_bytes: int) -> Case:
    """The same case, with another size for one tier."""
    device, host, disk = (
        size_bytes if name == tier else size for name, size in zip(TIERS, case.sizes, strict=True)
    )
    return replace(case, sizes=(device, host, disk))
