"""A trace: requests as runs of opaque ids, with their times. Every reader yields this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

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
    ending: Ending = field(default_factory=Ending)
    boundaries: Offers = field(default_factory=dict)  # between messages, in ids
    # In a closed loop it is sent `pause_s` after all of these have ended, or else at `time_s`.
    after: tuple["Entry", ...] = field(default=(), repr=False)
    pause_s: float = 0.0
    duration_s: float | None = None  # as recorded
    served_s: float = 0.0  # that a server took, if this is its log
    undone_ids: int = 0  # at its end, which that server was stopped short of
    is_scored: bool = False  # it asked for its prompt's log-probabilities, which no cache holds
    stop_points: tuple[int, ...] = ()  # in its reply, where a stop string might have begun

    @property
    def line(self) -> Ids:
        return self.ids

    @property
    def limit(self) -> int:
        """Of a resume point. Where ids are tokens, the last is run for its logits."""
        return (
            0 if self.is_scored else self.prompt_ids - (0 < self.prompt_ids == self.prompt_tokens)
        )


@dataclass(frozen=True)
class Aside:
    """What a server did, or was told, between two requests."""

    kind: Literal["idle", "retire", "hint", "reset"]
    entry: Entry  # has the line that it is about
    after: int  # the position past which the line was retired
    return_in_s: float  # of a hint


_Count = Annotated[int, Meta(ge=0, le=1 << 40)]
_Size = Annotated[int, Meta(ge=1, le=1 << 20)]


class Server(Struct, frozen=True):
    """How the server that wrote a log counted its bytes."""

    full_bytes_per_token: _Count
    window_bytes_per_token: _Count
    window: Annotated[int, Meta(ge=1)] | None
    recurrent_bytes: _Count
    recurrent_blocks: Annotated[int, Meta(ge=0, le=1 << 24)]
    block_bytes: Annotated[int, Meta(ge=1, le=1 << 40)]
    kv_cache_dtype: Literal["bfloat16", "float32"]
    step_tokens: _Size


@dataclass(frozen=True)
class Trace:
    format: str  # for people to read
    tokens_per_id: int
    entries: list[Entry]  # by time, each after all that it waits for
    notes: tuple[str, ...] = ()  # on what had to be estimated
    asides: Mapping[Entry, list[Aside]] = field(default_factory=dict)  # by the entry they precede
    server: Server | None = None
    concurrency: int | None = None  # at which to lay it out by default, if it records no times
