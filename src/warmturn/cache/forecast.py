"""Learns when conversations come back, and how much of their history they come back with.

It needs no conversation ids: a request follows the last turn that ran through the node at which it
departs from the tree. Where prompts have parted before, the return is credited to that fork.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmturn.cache.ending import Ending
from warmturn.cache.pauses import PauseModel
from warmturn.cache.returns import ReturnModel, Traits
from warmturn.cache.rewinds import RewindModel, depth
from warmturn.cache.tree import Node, ancestry
from warmturn.cache.turn import Habit, Turn

# A conversation may be later than its hint by this long, plus this share of the hinted pause.
_GRACE_S = 5
_GRACE_SHARE = 0.5
_CHANCE_SHARE = 1 / 32
_MANY_BRANCHES = 3  # One edit or one dropped reply makes two.
# A prompt that leaves a turn this soon may be its sibling, as a sub-agent is, and not an edit.
_YOUNG_S = 10
# The wait for a branch that a prompt has left in or just before its last reply. An untrained
# `ReturnModel` would rank that as the most recently used state of all. So until enough such
# branches have come back, one is expected no sooner than `_LEFT_NEAR_END_S`.
_LEFT_NEAR_END = "left 0"
_LEFT_NEAR_END_S = 60
_ENOUGH_RETURNS = 16


def latest_s(return_in_s: float) -> float:
    """How long a conversation is waited for, when its client has said `return_in_s`."""
    return return_in_s * (1 + _GRACE_SHARE) + _GRACE_S


def _is_chance(earlier: Turn, node: Node) -> bool:
    """Whether it shares hardly more with that turn than others do, as when two begin alike."""
    common = next((each.end for each in ancestry(node.parent) if each.fork), 0)
    return _CHANCE_SHARE * (earlier.start - common) > node.end - common


class HabitFields(NamedTuple):
    """The fields of a `Habit` that do not refer to one replica's model of returns."""

    returns: int
    pace: float
    usual_pace: float
    last_pace: float
    usual_reply: float
    lateness: float


@dataclass(frozen=True)
class TurnSummary:
    """What one replica's forecast tells another's of a turn that has ended. Positions count ids."""

    start: int  # These are as in `Turn`.
    prompt: int
    end: int
    is_request: bool
    ending: Ending
    habit: HabitFields
    wait_kind: str  # As `Forecast._wait` names them.
    age_s: float
    young_for_s: float
    due_in_s: tuple[float, float] | None
    has_returned: bool = False  # Its conversation is back, and the other forecast has counted that.


class Forecast:
    """What the `adaptive` policy and the prefetcher know of the future."""

    def __init__(self) -> None:
        self.returns = ReturnModel()
        self.rewinds = RewindModel()
        self._pauses = PauseModel()
        self._near_end_returns = 0
        self.now_s = 0.0  # of the last thing that it was told

    def begin(self, turn: Turn, node: Node) -> Turn | None:
        """The turn's prompt departs at the end of the node. Returns the turn that it follows."""
        earlier = node.turn
        was_fork = node.fork
        if turn.is_request and (was_fork or node.children):
            self.note_fork(node)
        if not (earlier and (wait := earlier.habit.wait)):
            return None
        pause_s = max(0.0, self.now_s - wait.since_s)
        is_passed = node.end >= earlier.end
        if not is_passed and node.end < earlier.start and (was_fork or _is_chance(earlier, node)):
            return None
        self.returns.close(wait, self.now_s, has_returned=turn.is_request)
        if not turn.is_request:
            turn.habit = replace(earlier.habit, wait=None)
            turn.ending = earlier.ending
            turn.due_s = earlier.due_s
        else:
            self._near_end_returns += is_passed and wait.traits[0] == _LEFT_NEAR_END
            # A prompt that is all known still runs its last id.
            self.rewinds.note(earlier, max(1, min(node.end, turn.prompt - 1)))
            if 2 * node.end >= earlier.start:
                late = self._pauses.note(earlier, pause_s) if wait.traits[0] == "turn" else 0
                turn.habit = earlier.habit.after(pause_s, earlier.ending.reply_tokens, late)
        if node.end < earlier.start and wait.traits[0] == "turn":
            earlier.young_until_s = wait.since_s + _YOUNG_S
        if not is_passed:
            kind = f"left {depth(earlier, node.end) // 4:.0f}" if turn.is_request else "ahead"
            self._wait(kind, earlier)
        return earlier

    def end(self, turn: Turn) -> None:
        self._wait("turn" if turn.is_request else "ahead", turn)

    def describe(self, turn: Turn) -> TurnSummary:
        habit = turn.habit
        assert habit.wait
        paces = habit.pace, habit.usual_pace, habit.last_pace
        return TurnSummary(
            turn.start,
            turn.prompt,
            turn.end,
            turn.is_request,
            turn.ending,
            HabitFields(habit.returns, *paces, habit.usual_reply, habit.lateness),
            str(habit.wait.traits[0]),
            max(0.0, self.now_s - habit.wait.since_s),
            max(0.0, turn.young_until_s - self.now_s),
            turn.due_s and (turn.due_s[0] - self.now_s, turn.due_s[1] - self.now_s),
        )

    def stop_waiting(self, turn: Turn, has_returned: bool) -> None:
        """Stops waiting for a conversation that has gone to another replica."""
        assert turn.habit.wait
        self.returns.close(turn.habit.wait, self.now_s, has_returned)
        turn.rewinds = [0.0] * len(turn.rewinds)  # No later prompt will keep any of it here.

    def resume_waiting(self, summary: TurnSummary) -> Turn:
        """Goes on with a wait that another replica began."""
        start = min(summary.start, summary.end)
        prompt = min(summary.prompt, summary.end)
        habit = Habit(None, *summary.habit)
        turn = Turn(start, prompt, summary.end, habit, self.rewinds.shares(), summary.is_request)
        turn.ending = summary.ending
        turn.due_s = summary.due_in_s and (
            self.now_s + summary.due_in_s[0],
            self.now_s + summary.due_in_s[1],
        )
        turn.young_until_s = self.now_s + summary.young_for_s
        self._wait(summary.wait_kind, turn)
        assert habit.wait
        self.returns.backdate(habit.wait, summary.age_s)
        if summary.has_returned:
            self.returns.close(habit.wait, self.now_s, has_returned=False)
        return turn

    def note_fork(self, node: Node) -> None:
        """Notes that prompts part at the end of the node, or are likely to."""
        fork = node.fork or Habit()
        if fork.wait:
            self.returns.close(fork.wait, self.now_s, has_returned=True)
            fork = fork.after(max(0.0, self.now_s - fork.wait.since_s))
        often = ("fork", min(4, fork.returns.bit_length()), bool(node.children))
        pace = ("fork", math.floor(fork.pace)) if fork.returns else None
        fork.wait = self.returns.open(("fork", often, pace, None, None), self.now_s)
        node.fork = fork

    def fall_back(self, passed: Iterable[Node], known: int) -> None:
        """A request's own checkpoint is gone, so any well-used fork on its way could serve it.

        Prompts that arrive together are not counted as returns. So a fork is also well used if many
        branches begin at or after it, as after a system prompt. The nodes are from the last back.
        """
        is_trunk = False
        for node in passed:
            is_trunk |= len(node.children) >= _MANY_BRANCHES
            if node.fork and (node.fork.returns or is_trunk) and node.end < known:
                self.note_fork(node)

    def rate(self, turn: Turn) -> tuple[float, float]:
        """The turn's expected returns for each second that it is kept, and the time until which
        that estimate holds."""
        assert turn.habit.wait
        if turn.due_s and self.now_s < turn.due_s[1]:
            left_s = max(turn.due_s[0] - self.now_s, _GRACE_S)
            return 1 / left_s, min(turn.due_s[1], self.now_s + left_s / 4)
        rate, until_s = self.returns.rate(turn.habit.wait, self.now_s)
        if self.now_s < turn.young_until_s:
            return max(rate, 1 / _YOUNG_S), min(until_s, turn.young_until_s)
        if turn.habit.wait.traits[0] == _LEFT_NEAR_END and self._near_end_returns < _ENOUGH_RETURNS:
            return min(rate, 1 / _LEFT_NEAR_END_S), until_s
        return rate, until_s

    def _wait(self, kind: str, turn: Turn) -> None:
        """Begins to wait for a turn's conversation. The kind is "turn" after a request, "ahead"
        after background work, and "left" with a depth for a branch that a later prompt has left."""
        habit = turn.habit
        stop, _, reply_tokens = turn.ending
        traits: Traits = (kind, (kind, stop, bool(habit.returns)), None, None, None)
        if kind == "turn":
            measures = (
                3 * self._pauses.guess(turn),
                2 * math.log2(1 + reply_tokens),
                3 * habit.lateness,
            )
            traits = (*traits[:2], *map(math.floor, measures))
        turn.habit.wait = self.returns.open(traits, self.now_s)
