"""Holding back: while the KV cache thrashes, cold requests wait so that warm ones stay warm."""

import math

from warmturn.cache.report import Report
from warmturn.engine.sequence import Sequence
from warmturn.offload.lookup import ResumePlan

_THRASHING_SHARE = 0.25  # The cache thrashes if this share of recent prefill had been evicted.
_LEAST_TOKENS = 2048  # That must also come to this many tokens.
_KEPT = 1 - 1 / 64  # Each request multiplies the counts so far by this.
_HALF_LIFE_S = 120
_CHEAP_TOKENS = 128  # A request with no more than this many to compute is never held back.


class ThrashDetector:
    """Measures how much of the recent prefill was of tokens that had been evicted."""

    def __init__(self, longest_s: float):
        self._longest_s = longest_s
        self._lost_tokens = 0.0
        self._computed_tokens = 0.0
        self._noted_s = 0.0

    def note(self, report: Report, now_s: float) -> None:
        """Takes the cache report of each request that is admitted."""
        kept = _KEPT * self._fading(now_s)
        self._noted_s = now_s
        self._lost_tokens = kept * self._lost_tokens + report.computed.get("evicted", 0)
        self._computed_tokens = kept * self._computed_tokens + sum(report.computed.values())

    def may_hold(self, sequence: Sequence, now_s: float) -> bool:
        """Whether the cache is thrashing, and the request has yet to start or to wait its limit."""
        return (
            not sequence.has_started
            and now_s < sequence.arrived_s + self._longest_s
            and self._lost_tokens > _THRASHING_SHARE * self._computed_tokens
            and self._lost_tokens * self._fading(now_s) > _LEAST_TOKENS
        )

    def _fading(self, now_s: float) -> float:
        return math.exp2(min(0.0, self._noted_s - now_s) / _HALF_LIFE_S)


def is_cold(sequence: Sequence, plan: ResumePlan) -> bool:
    """Whether it is a new conversation, or most of its work would be to redo its history."""
    tokens = sequence.length - plan.position
    is_lost = 2 * (plan.match.known - plan.position) > tokens
    return tokens > _CHEAP_TOKENS and (is_lost or not sequence.turn.habit.returns)
