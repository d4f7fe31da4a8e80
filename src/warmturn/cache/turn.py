"""One request, as the cache remembers it."""

import math
from dataclasses import dataclass, field

from warmturn.cache.ending import Ending
from warmturn.cache.returns import Absence


def log_pause(pause_s: float) -> float:
    """The scale on which pauses are averaged and guessed."""
    return math.log2(pause_s + 1)


@dataclass(eq=False, slots=True)
class Habit:
    """The pattern of returns of a conversation, or of a place where prompts part."""

    wait: Absence | None = None  # It is None until the turn is over.
    returns: int = 0  # How often it has come back.
    pace: float = 0.0  # A moving average of the logs of its last few pauses.
    usual_pace: float = 0.0  # The same, over more of them.
    last_pace: float = 0.0  # The log of its last pause.
    usual_reply: float = 0.0  # A moving average of the logs of its replies' lengths.
    lateness: float = 0.0  # A moving average of how far its pauses were above their guesses.

    def after(self, pause_s: float, reply_tokens: int = 0, late: float = 0.0) -> "Habit":
        """The habit that it has once it has come back from a pause."""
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

    start: int  # The next prompt may differ from here on, as at the generation prompt.
    prompt: int  # The length of its prompt.
    end: int
    habit: Habit
    rewinds: list[float]  # `RewindModel.shares`, as of its arrival.
    is_request: bool = True  # False for background work.
    ending: Ending = field(default_factory=Ending)
    forks: dict[int, Habit] = field(default_factory=dict)  # In its prompt, until it is over.
    young_until_s: float = 0.0  # Until then it may be a live branch, though another has left it.
    held_s: float = 0.0  # How long its request may be held back.
    due_s: tuple[float, float] | None = None  # When a hint expects it back, and the latest time.
