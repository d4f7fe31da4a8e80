"""Tokens summed over turns, and the cross-turn hit rate."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from warmturn.cache.report import RECOMPUTED, Report
from warmturn.observe.turn import TurnRecord

UNAVOIDABLE = ("new", "diverged", "last_token", "prompt_logprobs", "partial_block", RECOMPUTED)
"""The causes that an infinite cache would have too. Any other is a miss."""


@dataclass
class Tally:
    """The tokens that some turns reused from each tier, and computed for each cause."""

    turns: int = 0
    output_tokens: int = 0
    rewritten_tokens: int = 0
    reused: Counter[str] = field(default_factory=Counter)  # by tier
    computed: Counter[str] = field(default_factory=Counter)  # by cause

    @classmethod
    def of(cls, turns: Iterable[TurnRecord]) -> "Tally":
        tally = cls()
        for turn in turns:
            tally.add(turn)
        return tally

    def add(self, turn: TurnRecord) -> None:
        self.turns += 1
        self.output_tokens += turn.output_tokens
        self.rewritten_tokens += turn.rewritten_tokens
        if turn.report:
            self.add_report(turn.report)

    def add_report(self, report: Report) -> None:
        self.reused.update(report.reused)
        self.computed.update(report.computed)

    @property
    def prompt_tokens(self) -> int:
        return self.reused.total() + self.computed.total()

    @property
    def reusable_tokens(self) -> int:
        """What an infinite cache would have reused."""
        return self.prompt_tokens - sum(self.computed[cause] for cause in UNAVOIDABLE)

    @property
    def cross_turn_hit_rate(self) -> float | None:
        """Reused tokens over reusable ones, or None while there are no reusable ones."""
        return self.reused.total() / self.reusable_tokens if self.reusable_tokens else None

    def to_json(self) -> dict[str, Any]:
        return {
            "turns": self.turns,
            "hit_rate": self.reused.total() / self.prompt_tokens if self.prompt_tokens else None,
            "cross_turn_hit_rate": self.cross_turn_hit_rate,
            "prompt_tokens": self.prompt_tokens,
            "reusable_tokens": self.reusable_tokens,
            "reused": dict(+self.reused),
            "computed": dict(+self.computed),
        }
