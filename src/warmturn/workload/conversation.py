"""A conversation as a script: how each request follows from the one before it and its reply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

Message = dict[str, Any]

TOOL_PAUSE_S = 1.0  # the median pause before a tool's result
USER_PAUSE_S = 4.0  # and before a user's message
MAX_IDLE_S = 300.0  # or a conversation left overnight would hold its lane and send nothing


@dataclass(frozen=True)
class ScriptedTurn:
    """One request of a script, as a change to the history.

    After `pause_s`, the last `dropped` messages go, `added` come, and the history is sent. The
    reply then joins it. So a regenerate drops one message, and an edit drops two. Each of `forks`
    is a sub-agent that starts from the history; all end before the pause begins.
    """

    added: tuple[Message, ...]
    pause_s: float
    dropped: int = 0
    forks: tuple["ConversationScript", ...] = ()
    tools: tuple[dict[str, Any], ...] = ()  # that its request lists

    def prompt(self, history: Sequence[Message]) -> list[Message]:
        return [*history[: len(history) - self.dropped], *self.added]


@dataclass(frozen=True)
class ConversationScript:
    """The turns that one client sends, in order."""

    turns: tuple[ScriptedTurn, ...]


def count_turns(*conversations: ConversationScript) -> int:
    """Counts their turns, with those of their sub-agents."""
    return sum(1 + count_turns(*turn.forks) for each in conversations for turn in each.turns)


def draw_pause(rng: Random, median_s: float) -> float:
    return rng.lognormvariate(math.log(median_s), 0.7)
