"""What the scheduler's half and the workers' tell each other. Times are the scheduler's."""

from dataclasses import dataclass, field
from typing import Any

from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
from warmturn.cache.tree import Ids
from warmturn.integrations.vllm.groups import Tables


@dataclass(frozen=True)
class AddRequest:
    request_id: str
    prompt: Ids
    salt: str | None
    inputs: dict[int, bytes]
    at_s: float


@dataclass(frozen=True)
class AppendTokens:
    request_id: str
    ids: Ids  # that it has generated since


@dataclass(frozen=True)
class LookupCommand:
    """For the furthest resume point past `since`, up to `limit`."""

    request_id: str
    number: int
    since: int
    limit: int


@dataclass(frozen=True)
class LoadCommand:
    request_id: str
    since: int
    position: int
    tables: Tables


@dataclass(frozen=True)
class StoreCommand:
    request_id: str
    number: int
    offers: Offers
    tables: Tables  # whose blocks are pinned until every rank has answered


@dataclass(frozen=True)
class FinishRequest:
    request_id: str
    computed: int
    ending: Ending
    at_s: float


@dataclass(frozen=True)
class PrefillTiming:
    tokens: int
    took_s: float


@dataclass(frozen=True)
class HurryStores:
    """vLLM is short of blocks."""


@dataclass(frozen=True)
class ClearTiers:
    """Of all that host and disk hold."""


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
    look: LookupCommand
    position: int  # 0 if there is none
    stored: int = 0  # it could resume here, at a price
    held: int = 0  # there is full KV up to here
    failed_until: int = 0


@dataclass(frozen=True)
class LoadResult:
    request_id: str
    failed_blocks: list[int]
    reused: dict[str, int] = field(default_factory=dict)
    moved_bytes: dict[str, int] = field(default_factory=dict)
    took_s: float = 0.0


@dataclass(frozen=True)
class StoreCopied:
    number: int  # of a store


@dataclass(frozen=True)
class WorkerStatus:
    orders: int  # that it has taken, ever
    pending: int
    tiers: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class WeightsChanged:
    """The rank answers no lookup and stores nothing until it is told to `ClearTiers`."""


WorkerReply = LookupResult | LoadResult | StoreCopied | WorkerStatus | WeightsChanged
