"""A trace: requests as runs of opaque ids, with their times. Every reader yields this."""

from dataclasses import dataclass, field

from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
from warmturn.cache.tree import Ids


@dataclass(eq=False, slots=True)
class Entry:
    """One request. Under one salt, two prefixes are the same text if their ids are the same."""

    time_s: float
    ids: Ids  # the prompt's, and then the reply's if the trace has them
    prompt_ids: int  # they may cover a little more or less than `prompt_tokens`
    prompt_tokens: int
    output_tokens: int
    salt: str | None = None
    conversation: int | None = None  # with its sub-agents. No policy is told
    ending: Ending = Ending()
    boundaries: Offers = field(default_factory=dict)  # between messages, in ids
    # In a closed loop it is sent `pause_s` after all of these have ended, or else at `time_s`.
    after: tuple["Entry", ...] = field(default=(), repr=False)
    pause_s: float = 0.0
    duration_s: float | None = None  # as recorded


@dataclass(frozen=True)
class Trace:
    format: str  # for people to read
    tokens_per_id: int
    entries: list[Entry]  # by time, each after all that it waits for
    notes: tuple[str, ...] = ()  # on what had to be estimated
