"""Finds the fewest replicas that meet a target for the time to first token."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from warmturn.plan.setup import Case
from warmturn.plan.totals import RunTotals

PERCENTILE = 95


@dataclass(frozen=True)
class ReplicaSearch:
    """Doubles the replicas until the p95 time to first token meets the target, and then bisects.

    It keeps no state: each step follows from the runs so far, of which it needs at least one.
    """

    case: Case  # the policy, and the sizes of each replica's tiers
    ttft_s: float
    most_replicas: int

    def is_met(self, run: RunTotals) -> bool:
        return run.first_token_percentile_s(PERCENTILE) <= self.ttft_s

    def next_case(self, runs: Iterable[RunTotals]) -> Case | None:
        """Returns what to replay next, or None if the search is over."""
        own = self._own(runs)
        enough = min((count for count, run in own.items() if self.is_met(run)), default=None)
        if enough is None:
            count = min(2 * max(own), self.most_replicas)
        else:
            count = (max((count for count in own if count < enough), default=0) + enough + 1) // 2
        return None if count in own else replace(self.case, replicas=count)

    def answer(self, runs: Iterable[RunTotals]) -> RunTotals:
        """Returns the run with the fewest replicas that meets the target, or else with the most."""
        own = self._own(runs)
        return own[min((count for count, run in own.items() if self.is_met(run)), default=max(own))]

    def _own(self, runs: Iterable[RunTotals]) -> dict[int, RunTotals]:
        return {run.replicas: run for run in runs if replace(run.case, replicas=None) == self.case}
