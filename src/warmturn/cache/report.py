"""Where a prompt's tokens came from, and why the rest were computed."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Divergence:
    token: int
    message: int | None  # None for a prompt without messages


@dataclass(frozen=True)
class Report:
    reused: dict[str, int]  # tokens by tier
    computed: dict[str, int]  # tokens by cause
    exact: bool = True
    diverged_at: Divergence | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(self.reused.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "reused": {tier: tokens for tier, tokens in self.reused.items() if tokens},
            "computed": {cause: tokens for cause, tokens in self.computed.items() if tokens},
            "diverged_at": self.diverged_at and asdict(self.diverged_at),
            "exact": self.exact,
        }


def total(reports: list[Report]) -> Report:
    reused = sum((Counter(report.reused) for report in reports), Counter[str]())
    computed = sum((Counter(report.computed) for report in reports), Counter[str]())
    diverged_at = next((report.diverged_at for report in reports if report.diverged_at), None)
    return Report(reused, computed, all(report.exact for report in reports), diverged_at)
