"""Decides which requests wait while the pool thrashes, so that those who are warm stay warm."""

from warmturn.cache.report import Report
from warmturn.engine.planning import Plan
from warmturn.engine.sequence import Sequence

_THRASHING_SHARE = 0.25  # of the tokens lately computed, that had been computed before
_KEPT = 1 - 1 / 64  # of the past, at each request
_LEAST_TOKENS = 2048  # of those, before anything is concluded
_CHEAP_TOKENS = 128


class Holding:
    def __init__(self, longest_s: float):
        self._longest_s = longest_s
        self._lost_tokens = self._computed_tokens = 0.0

    def note(self, report: Report) -> None:
        """Takes that of each request that is admitted."""
        lost = report.computed.get("evicted", 0) + report.computed.get("no_checkpoint", 0)
        self._lost_tokens = _KEPT * self._lost_tokens + lost
        self._computed_tokens = _KEPT * self._computed_tokens + sum(report.computed.values())

    def may_hold(self, sequence: Sequence, now_s: float) -> bool:
        least = max(_LEAST_TOKENS, _THRASHING_SHARE * self._computed_tokens)
        is_thrashing = self._lost_tokens > least
        return (
            is_thrashing and not sequence.furthest and now_s < sequence.arrived_s + self._longest_s
        )


def is_cold(sequence: Sequence, plan: Plan) -> bool:
    """Whether it is a new conversation, or most of its work would be to redo its history."""
    tokens = sequence.length - plan.position
    is_lost = 2 * (plan.match.known - plan.position) > tokens
    return tokens > _CHEAP_TOKENS and (is_lost or not sequence.turn.habit.returns)
