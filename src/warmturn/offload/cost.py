"""What it costs to load state, and what it costs to recompute it.

The server, the vLLM connector, the router and the planner all decide with `CostModel`. They differ
only in where its speeds come from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

# A load leaves the cores to other requests, so it wins unless it is slower by more than this.
ALLOWANCE_S = 0.05
_FRESH_S = 60.0


@dataclass(frozen=True)
class CostModel:
    """The speeds of prefill and of each tier, by its name. What has no speed costs nothing."""

    prefill_s_per_token: float
    read_s_per_byte: Mapping[str, float] = field(default_factory=dict)
    write_s_per_byte: Mapping[str, float] = field(default_factory=dict)
    latency_s: Mapping[str, float] = field(default_factory=dict)

    def prefill_s(self, tokens: int) -> float:
        return tokens * self.prefill_s_per_token

    def load_s(self, bytes_by_tier: Mapping[str, float]) -> float:
        return sum(
            max(self.latency_s.get(tier, 0.0), size_bytes * self.read_s_per_byte.get(tier, 0.0))
            for tier, size_bytes in bytes_by_tier.items()
        )

    def resume_s(self, prefill_tokens: int, bytes_by_tier: Mapping[str, float]) -> float:
        """The cost of one way to resume a request. The way that costs least is taken."""
        return self.prefill_s(prefill_tokens) + max(0.0, self.load_s(bytes_by_tier) - ALLOWANCE_S)

    def is_worth_asking(self, tier: str, tokens: int) -> bool:
        """Whether saving that many tokens could pay for a round trip to look, and one to load."""
        trips_s = 2 * self.latency_s.get(tier, 0.0)
        return tokens > 0 and trips_s - ALLOWANCE_S < self.prefill_s(tokens)

    def prefers_storing_window(self, tier: str, tail_bytes: int, replay_tokens: int) -> bool:
        """Whether to write a window's tail and read it back costs less than to rebuild it."""
        s_per_byte = self.write_s_per_byte.get(tier, 0.0) + self.read_s_per_byte.get(tier, 0.0)
        return tail_bytes * s_per_byte - ALLOWANCE_S <= self.prefill_s(replay_tokens)


class Speed:
    """A moving average of the time that a unit of work takes.

    A tier that is thought slow is no longer used, and so no longer measured. An estimate therefore
    lapses after `fresh_s`. `decay` is the weight that each measurement leaves to those before it.
    """

    def __init__(self, fresh_s: float = _FRESH_S, decay: float = 0.8):
        self._fresh_s = fresh_s
        self._decay = decay
        self._units = 0.0
        self._took_s = 0.0
        self._measured_s = 0.0

    def note(self, units: float, took_s: float, now_s: float) -> None:
        weight = self._decay if now_s - self._measured_s <= self._fresh_s else 0
        self._units = weight * self._units + units
        self._took_s = weight * self._took_s + took_s
        self._measured_s = now_s

    def s_per_unit(self, now_s: float) -> float | None:
        """Returns None if it has not been measured lately."""
        is_known = self._units and now_s - self._measured_s <= self._fresh_s
        return self._took_s / self._units if is_known else None
