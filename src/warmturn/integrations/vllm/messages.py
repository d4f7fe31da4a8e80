"""The commands that the connector's scheduler sends to its workers, and their replies.

All times are on the scheduler's clock.
"""

from dataclasses import dataclass, field
from typing import Any

from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
from warmturn.cache.tree import Ids
from warmturn.integrations.vllm.groups import Tables


@dataclass(frozen=True)
class AddRequest:
    """A request has arrived."""

    request_id: str
    prompt: Ids
    salt: str | None
    inputs: dict[int, bytes]
    at_s: float


@dataclass(frozen=True)
class AppendTokens:
    """A request has generated tokens that a lookup or a store now needs."""

    request_id: str
    ids: Ids  # Those that the ranks do not have yet.


@dataclass(frozen=True)
class LookupCommand:
    """Asks for the furthest resume point past `since`, up to `limit`."""

    request_id: str
    number: int
    since: int
    limit: int


@dataclass(frozen=True)
class LoadCommand:
    """Asks for the state from `since` to `position` to be loaded into the request's blocks."""

    request_id: str
    since: int
    position: int
    tables: Tables


@dataclass(frozen=True)
class StoreCommand:
    """Asks for the state at some resume points to be stored."""

    request_id: str
    number: int
    offers: Offers
    tables: Tables  # Their blocks are pinned until every rank has answered.
    needs_snapshot: bool = False  # The step that it comes with overwrites its recurrent state.


@dataclass(frozen=True)
class FinishRequest:
    """A request has ended."""

    request_id: str
    computed: int
    ending: Ending
    at_s: float


@dataclass(frozen=True)
class PrefillTiming:
    """A measurement of the speed of prefill, for the cost model."""

    tokens: int
    took_s: float


@dataclass(frozen=True)
class HurryStores:
    """vLLM is short of blocks, so stores should unpin theirs soon."""


@dataclass(frozen=True)
class ClearTiers:
    """Asks for the host and disk tiers to be emptied."""


@dataclass(frozen=True)
class PrefixCacheReset:
    """vLLM has emptied its own prefix cache, as it must when its weights change."""


Command = (
    AddRequest
    | AppendTokens
    | LookupCommand
    | LoadCommand
    | StoreCommand
    | FinishRequest
    | PrefillTiming
    | HurryStores
    | ClearTiers
    | PrefixCacheReset
)


@dataclass(frozen=True)
class LookupResult:
    """One rank's answer to a `LookupCommand`."""

    lookup: LookupCommand
    position: int  # 0 if there is none
    stored: int = 0  # It could resume here, if the load were worth its cost.
    held: int = 0  # there is full KV up to here
    failed_until: int = 0


@dataclass(frozen=True)
class LoadResult:
    """One rank's answer to a `LoadCommand`. It has succeeded if no block has failed."""

    request_id: str
    failed_blocks: list[int]
    reused: dict[str, int] = field(default_factory=dict)
    moved_bytes: dict[str, int] = field(default_factory=dict)
    took_s: float = 0.0


@dataclass(frozen=True)
class StoreCopied:
    """One rank has copied a store's blocks, and no longer needs them pinned."""

    number: int  # That of its `StoreCommand`.


@dataclass(frozen=True)
class WorkerStatus:
    """One rank's progress, and the status of its tiers."""

    commands: int  # How many it has taken in all.
    pending: int  # Records that are yet to be written.
    tiers: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class WeightsChanged:
    """The weights have changed. The rank answers no lookup and stores nothing until it gets a
    `ClearTiers`."""


WorkerReply = LookupResult | LoadResult | StoreCopied | WorkerStatus | WeightsChanged
