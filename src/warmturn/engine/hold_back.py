"""Holding back: while the KV cache thrashes, cold requests wait so that warm ones stay warm."""

import math
from dataclasses import dataclass

from warmturn.cache.report import Report
from warmturn.cache.tree import Ids, common_prefix
from warmturn.cache.turn import Turn

_DEFAULT_HOLD_S = 30
_THRASHING_SHARE = 0.25  # The cache thrashes if this share of recent prefill had been evicted.
_LEAST_TOKENS = 2048  # That must also come to this many tokens.
_KEPT = 1 - 1 / 64  # Each request multiplies the counts so far by this.
_HALF_LIFE_S = 120
_CHEAP_TOKENS = 128  # A request with no more than this many to compute is never held back.


@dataclass(frozen=True)
class HoldLimits:
    """How long a cold request may be held back.

    Past `usual_s` it waits only while another that was held back prefills. It would have to share
    the cores with that one anyway, and to start it early would only evict warm histories sooner.
    """

    usual_s: float
    longest_s: float


def hold_limits(policy: str, stated_s: float | None, most_s: float = math.inf) -> HoldLimits:
    """A stated limit is strict, and so is `most_s`. By default only `adaptive` holds back."""
    if stated_s is None and policy == "adaptive":
        return HoldLimits(min(_DEFAULT_HOLD_S, most_s), most_s)
    limit_s = min(stated_s or 0, most_s)
    return HoldLimits(limit_s, limit_s)


class ThrashDetector:
    """Measures how much of the recent prefill was of tokens that had been evicted."""

    def __init__(self, limits: HoldLimits):
        self._limits = limits
        self._lost_tokens = 0.0
        self._computed_tokens = 0.0
        self._noted_s = 0.0

    def note(self, report: Report, now_s: float) -> None:
        """Takes the cache report of each request that is admitted."""
        kept = _KEPT * self._fading(now_s)
        self._noted_s = now_s
        self._lost_tokens = kept * self._lost_tokens + report.computed.get("evicted", 0)
        self._computed_tokens = kept * self._computed_tokens + sum(report.computed.values())

    def may_hold(self, arrived_s: float, now_s: float, is_cold_prefilling: bool) -> bool:
        """Whether the cache is thrashing, and a request has yet to wait its limit."""
        limit_s = self._limits.longest_s if is_cold_prefilling else self._limits.usual_s
        return (
            now_s < arrived_s + limit_s
            and self._lost_tokens > _THRASHING_SHARE * self._computed_tokens
            and self._lost_tokens * self._fading(now_s) > _LEAST_TOKENS
        )

    def _fading(self, now_s: float) -> float:
        return math.exp2(min(0.0, self._noted_s - now_s) / _HALF_LIFE_S)


def is_cold(turn: Turn, length: int, position: int, known: int) -> bool:
    """Whether it is a new conversation, or most of its work would be to redo its history.

    Of its `length` tokens it would resume at `position`, and `known` have been computed before.
    """
    tokens = length - position
    is_lost = 2 * (known - position) > tokens
    return tokens > _CHEAP_TOKENS and (is_lost or not turn.habit.returns)


def is_warmed_by(held: Ids, admitted: Ids) -> bool:
    """Whether a held-back prompt is no longer cold, because another is computing most of it."""
    return 2 * common_prefix(held, admitted) > len(held)
