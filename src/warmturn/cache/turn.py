"""One request, as the cache remembers it."""

import math
from dataclasses import dataclass, field

from warmturn.cache.ending import Ending
from warmturn.cache.returns import Absence


def log_pause(pause_s: float) -> float:
    return math.log2(pause_s + 1)


@dataclass(eq=False, slots=True)
class Habit:
    """The pattern of returns of a conversation, or of a place where prompts part."""

    wait: Absence | None = None
    returns: int = 0
    pace: float = 0.0  # moving averages of the log of its pauses: of the last few, and of more
    usual_pace: float = 0.0
    last_pace: float = 0.0
    usual_reply: float = 0.0  # the same, of its replies' lengths
    lateness: float = 0.0  # and of how much longer its pauses were than was guessed

    def after(self, pause_s: float, reply_tokens: int = 0, late: float = 0.0) -> "Habit":
        returns = self.returns + 1
        pause = log_pause(pause_s)

        def average(before: float, new: float, most: int) -> float:
            return before + (new - before) / min(returns, most)

        paces = average(self.pace, pause, 3), average(self.usual_pace, pause, 12), pause
        reply = average(self.usual_reply, math.log2(1 + reply_tokens), 5)
        return Habit(
            None,
            returns,
            *paces,
            reply,
            self.lateness + (late - self.lateness) / min(returns + 1, 8),
        )


@dataclass(eq=False, slots=True)
class Turn:
    """One request, as the forecast and the policies see it. Positions count ids."""

    start: int  # of what the next prompt may well write otherwise, such as the generation prompt
    prompt: int
    end: int
    habit: Habit
    rewinds: list[float]  # how far prompts went back, as that was known when it came
    is_request: bool = True  # by a client, and not work done ahead of one
    ending: Ending = field(default_factory=Ending)
    forks: dict[int, Habit] = field(default_factory=dict)  # in its prompt, until it is over
    held_s: float = 0.0  # how long its request may be kept waiting
    due_s: tuple[float, float] | None = None  # its client said it would be back by, and at worst
