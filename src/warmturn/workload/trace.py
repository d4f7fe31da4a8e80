"""A trace: requests as runs of opaque ids, with their times. Every reader yields this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
from warmturn.cache.kv_format import VALUE_BYTES
from warmturn.cache.tree import Ids


@dataclass(eq=False, slots=True)
class TraceEntry:
    """One request. Under one salt, two prefixes are the same text if their ids are the same."""

    time_s: float
    ids: Ids  # the prompt's, and then the reply's if the trace has them
    prompt_ids: int  # they may cover a little more or less than `prompt_tokens`
    prompt_tokens: int
    output_tokens: int
    salt: str | None = None
    conversation: int | None = None  # shared with its sub-agents. No policy is told of it
    ending: Ending = field(default_factory=Ending)
    boundaries: Offers = field(default_factory=dict)  # between messages, in ids
    # In a closed loop it is sent `pause_s` after all of these have ended, or else at `time_s`.
    after: tuple["TraceEntry", ...] = field(default=(), repr=False)
    pause_s: float = 0.0
    duration_s: float | None = None  # as recorded
    served_s: float = 0.0  # how long it took, if the trace is a server's log
    undone_ids: int = 0  # the last ids of its prompt, if that server stopped before them
    lacked_room: bool = False  # it stopped there because it could evict nothing more
    is_scored: bool = False  # it asked for its prompt's log-probabilities, which no cache holds
    stop_points: tuple[int, ...] = ()  # in its reply, where a stop string might have begun

    @property
    def all_ids(self) -> Ids:
        """The ids of the prompt and the reply. A server's log works them out on each call."""
        return self.ids

    @property
    def limit(self) -> int:
        """The latest position at which it may resume. The last token must run for its logits."""
        return (
            0 if self.is_scored else self.prompt_ids - (0 < self.prompt_ids == self.prompt_tokens)
        )


@dataclass(frozen=True)
class TraceEvent:
    """Something that a server did, or was told, between two requests."""

    kind: Literal["idle", "retire", "hint", "reset"]
    entry: TraceEntry  # has the ids that it is about
    after: int  # the position past which they were retired
    return_in_s: float  # that a hint gave


_Count = Annotated[int, Meta(ge=0, le=1 << 40)]
_Size = Annotated[int, Meta(ge=1, le=1 << 20)]


class ServerGeometry(Struct, frozen=True):
    """The sizes of state, blocks and steps in the server that wrote a log."""

    full_bytes_per_token: _Count
    window_bytes_per_token: _Count
    window: Annotated[int, Meta(ge=1)] | None
    recurrent_bytes: _Count
    recurrent_blocks: Annotated[int, Meta(ge=0, le=1 << 24)]
    block_bytes: Annotated[int, Meta(ge=1, le=1 << 40)]
    kv_cache_dtype: Annotated[str, Meta(pattern=f"^({'|'.join(VALUE_BYTES)})$")]
    step_tokens: _Size


@dataclass(frozen=True)
class Trace:
    """A workload to replay: its requests in order, and what else its file says."""

    format: str  # for people to read
    tokens_per_id: int
    entries: list[TraceEntry]  # by time, each after all that it waits for
    notes: tuple[str, ...] = ()  # for the user, on what had to be estimated
    # By the entry that they come before.
    events: Mapping[TraceEntry, list[TraceEvent]] = field(default_factory=dict)
    server: ServerGeometry | None = None
    concurrency: int | None = None  # at which to lay it out by default, if it records no times
