"""Lays out curves of recomputed tokens against one tier's size. Places are in percent of a plot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from warmturn.plan.setup import TIERS
from warmturn.plan.summary import PlanSummary, RunSummary
from warmturn.plan.tables import sizes_text, tier_size_text
from warmturn.plan.units import count_text

_MOST_STEPS = 5  # of the vertical axis
_LABEL_WIDTH = 21  # that a size takes on a phone


@dataclass(frozen=True)
class Point:
    """One run's place on a chart."""

    x: float
    y: float  # from the top
    run: RunSummary


@dataclass(frozen=True)
class Chart:
    """A curve for each policy, at one choice of the other tiers' sizes."""

    tier: str
    beside: str  # the other tiers
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    curves: dict[str, list[Point]]  # by policy
    target_y: float | None


def charts(summary: PlanSummary) -> Iterator[Chart]:
    """Yields a chart for each choice of the other tiers, all on the same scales."""
    runs = [run for run in summary.runs if run.replicas == summary.settings.replicas]
    sizes = {tier: sorted({run.sizes[tier] for run in runs}) for tier in TIERS}
    tier = summary.targets[0].tier if summary.targets else max(TIERS, key=lambda t: len(sizes[t]))
    if len(sizes[tier]) == 1:
        return
    xs = _places(sizes[tier])
    step = _step(most := max(1, *(run.prefill_tokens for run in runs)))
    top = math.ceil(most / step) * step

    def y(tokens: float) -> float:
        return round(100 - 100 * tokens / top, 2)

    panels: dict[str, dict[str, list[Point]]] = {}
    for run in runs:
        curves = panels.setdefault(sizes_text(run.sizes | {tier: 0}), {})
        point = Point(xs[run.sizes[tier]], y(run.prefill_tokens), run)
        curves.setdefault(run.policy, []).append(point)
    y_ticks = {y(tokens): count_text(tokens) for tokens in range(0, top + 1, step)}
    misses = [(1 - each.target_hit_rate) * runs[0].prompt_tokens for each in summary.targets]
    target_y = y(misses[0]) if misses and misses[0] <= top else None
    for beside, curves in panels.items():
        yield Chart(tier, beside, _x_ticks(curves, tier), y_ticks, curves, target_y)


def _places(sizes: list[int]) -> dict[int, float]:
    """Places sizes on a log scale, with a size of 0 a step to the left of the rest."""
    logs = {size: math.log(size) for size in sizes if size}
    low = min(logs.values())
    high = max(logs.values())
    if 0 in sizes:
        low -= (high - low) / 3 or 1
        logs[0] = low
    return {size: round(100 * (log - low) / (high - low or 1), 2) for size, log in logs.items()}


def _step(most: int) -> int:
    steps = (int(f"{digit}{'0' * zeros}") for zeros in range(20) for digit in "125")
    return next(step for step in steps if step * _MOST_STEPS >= most)


def _x_ticks(curves: dict[str, list[Point]], tier: str) -> dict[float, str]:
    """Labels as many sizes as fit. The shortest curve goes first, as it has no searched sizes."""
    ticks: dict[float, str] = {}
    for point in chain(*sorted(curves.values(), key=len)):
        if all(abs(point.x - x) >= _LABEL_WIDTH for x in ticks):
            ticks[point.x] = tier_size_text(point.run.sizes[tier])
    return ticks
