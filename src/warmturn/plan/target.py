"""Finds the smallest size of one tier that reaches a hit rate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from warmturn.plan.setup import TIERS, Case
from warmturn.plan.tally import Run
from warmturn.plan.units import round_size

INFINITE_BYTES = 2**60
_STRIDE = 4
_TOLERANCE = 1.02


def hit_rate(run: Run) -> float:
    return run.reused.total() / max(1, run.prompt_tokens)


@dataclass(frozen=True)
class Search:
    """It keeps no state: each step follows from the runs so far, of which it needs one."""

    infinite: Case  # with no limit on the tier that is sized
    hit_rate: float
    least_bytes: int = 0  # of that tier, below which a server cannot run the trace

    @property
    def tier(self) -> str:
        return TIERS[self.infinite.sizes.index(INFINITE_BYTES)]

    def next_case(self, runs: Iterable[Run]) -> Case | None:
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

    def answer(self, runs: Iterable[Run]) -> Run:
        """The smallest that reaches the hit rate, or else the infinite one."""
        own = self._own(runs)
        enough = (size for size, run in own.items() if hit_rate(run) >= self.hit_rate)
        return own[min(enough, default=INFINITE_BYTES)]

    def _own(self, runs: Iterable[Run]) -> dict[int, Run]:
        """By size, those of this search that a server could run."""
        sized = ((run.case.sizes[TIERS.index(self.tier)], run) for run in runs)
        return {
            size: run
            for size, run in sized
            if size >= self.least_bytes and run.case == self._at(size)
        }

    def _at(self, size_bytes: int) -> Case:
        return resized(self.infinite, self.tier, size_bytes)


def resized(case: Case, tier: str, size_bytes: int) -> Case:
    device, host, disk = (
        size_bytes if name == tier else size for name, size in zip(TIERS, case.sizes, strict=True)
    )
    return replace(case, sizes=(device, host, disk))
