"""A conversation as a script: how each request follows from the one before it and its reply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

Message = dict[str, Any]

TOOL_PAUSE_S, USER_PAUSE_S = 1.0, 4.0  # medians
MAX_IDLE_S = 300.0  # or a conversation left overnight would hold its lane and send nothing


@dataclass(frozen=True)
class Turn:
    """After `pause_s`, drop the history's last `dropped` messages, add `added`, and send it.

    The reply then joins the history. So a regenerate drops one message, and an edit drops two.
    Each of `forks` is a sub-agent that starts from the history; all end before the pause begins.
    """

    added: tuple[Message, ...]
    pause_s: float
    dropped: int = 0
    forks: tuple["Conversation", ...] = ()
    tools: tuple[dict[str, Any], ...] = ()  # that its request lists

    def prompt(self, history: Sequence[Message]) -> list[Message]:
        return [*history[: len(history) - self.dropped], *self.added]


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]


def count_turns(*conversations: Conversation) -> int:
    """Sub-agents' turns included."""
    return sum(1 + count_turns(*turn.forks) for each in conversations for turn in each.turns)


def draw_pause(rng: Random, median_s: float) -> float:
    return rng.lognormvariate(math.log(median_s), 0.7)
