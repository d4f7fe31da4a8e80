"""Where a prompt's tokens came from, and why the rest were computed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

BLENDED = "blended"  # In `reused`: tokens whose KV CacheBlend has moved here from a cached part.
RECOMPUTED = "blend_recomputed"  # In `computed`: those of a cached part that it has recomputed.


@dataclass(frozen=True)
class Divergence:
    """The first token, and its message, at which a prompt differs from its conversation's last."""

    token: int
    message: int | None  # None for a prompt without messages


@dataclass(frozen=True)
class Report:
    """The cache report of one request."""

    reused: dict[str, int]  # tokens by tier
    computed: dict[str, int]  # tokens by cause
    exact: bool = True
    diverged_at: Divergence | None = None
    rebuilt_tokens: int = 0
    moved_bytes: Mapping[str, int] = field(default_factory=dict)  # loaded, by class
    load_ms: float = 0.0
    is_inferred: bool = False  # by a router, from how many tokens a server says were cached
    speculation: Mapping[str, int] = field(default_factory=dict)  # Counts of drafted tokens.

    @property
    def cached_tokens(self) -> int:
        return sum(self.reused.values())

    def to_json(self) -> dict[str, Any]:
        costs = {
            "rebuilt_tokens": self.rebuilt_tokens,
            "moved_bytes": dict(self.moved_bytes),
            "load_ms": round(self.load_ms, 3),
            "speculation": dict(self.speculation),
        }
        return {
            "reused": {tier: tokens for tier, tokens in self.reused.items() if tokens},
            "computed": {cause: tokens for cause, tokens in self.computed.items() if tokens},
            **{key: cost for key, cost in costs.items() if cost},
            "diverged_at": self.diverged_at and asdict(self.diverged_at),
            **({"inferred": True} if self.is_inferred else {"exact": self.exact}),
        }


def causes(
    position: int, length: int, failed: int, stored: int, held: int, known: int, inexact: int = 0
) -> dict[str, int]:
    """Each token past the resume point takes the first cause that reaches it."""
    ends = {
        "last_token": length if held == length == position + 1 else 0,
        "load_failed": failed,
        "cheaper_than_loading": stored,
        "other_numerics": inexact,
        "no_checkpoint": held,
        "evicted": known,
        "new": length,
    }
    computed = {}
    for cause, end in ends.items():
        computed[cause] = max(0, end - position)
        position = max(position, end)
    return computed


def in_fleet(report: Report, held: int, known: int) -> Report:
    """Corrects the cause of tokens that were new only to their replica. Another replica could have
    resumed at `held`, and some replica had been sent the first `known` tokens."""
    computed = Counter(report.computed)
    position = report.cached_tokens + computed.total() - computed["new"]
    for cause, end in (("other_replica", held), ("evicted", known)):
        if (tokens := min(computed["new"], end - position)) > 0:
            computed.update({cause: tokens, "new": -tokens})
            position += tokens
    return replace(report, computed=dict(computed))


def handed_over(report: Report, prefill: Report, found: int) -> Report:
    """A decoder's report, in which what its prefill worker has just computed is not reused.

    `prefill` is the worker's own report, and the decoder already had `found` tokens.
    """
    start = max(found, prefill.cached_tokens)
    end = report.cached_tokens
    reused = {}
    left = start
    for tier, tokens in report.reused.items():
        reused[tier] = min(tokens, left)
        left = max(0, left - tokens)
    computed = Counter[str]()
    position = prefill.cached_tokens
    for cause, tokens in prefill.computed.items():
        computed[cause] = max(0, min(position + tokens, end) - max(position, start))
        position += tokens
    computed.update(report.computed)
    return replace(report, reused=reused, computed=dict(computed))


def total(reports: list[Report]) -> Report:
    """Adds up the reports of several prompts."""
    reused = sum((Counter(report.reused) for report in reports), Counter[str]())
    computed = sum((Counter(report.computed) for report in reports), Counter[str]())
    diverged_at = next((report.diverged_at for report in reports if report.diverged_at), None)
    moved_bytes: Counter[str] = Counter()
    speculation: Counter[str] = Counter()
    for report in reports:
        moved_bytes.update(report.moved_bytes)
        speculation.update(report.speculation)
    return Report(
        reused,
        computed,
        all(report.exact for report in reports),
        diverged_at,
        sum(report.rebuilt_tokens for report in reports),
        moved_bytes,
        max(report.load_ms for report in reports),
        speculation=speculation,
    )
