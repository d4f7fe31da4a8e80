"""What a replay is run with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from warmturn.cache.layout import Layout
from warmturn.offload.cost import CostModel
from warmturn.workload.trace import ServerGeometry

CLAIRVOYANT = "clairvoyant"
TIERS = ("device", "host", "disk")
PEER = "peer"  # Another replica, as a place that state comes from and goes to.


@dataclass(frozen=True)
class Speeds:
    """The speeds that the user has stated."""

    prefill_tokens_per_s: float = 10_000  # of one replica, over all its ranks
    decode_tokens_per_s: float = 50  # of each request
    bytes_per_s: Mapping[str, float] = field(
        default_factory=lambda: {"host": 25e9, "disk": 3e9, PEER: 1e9}
    )
    # A token at this position takes twice as long as the first. With None, all take the same.
    prefill_doubling_tokens: int | None = None

    def prefill_work(self, start: int, end: int) -> float:
        """What the tokens between two positions cost, in tokens at the start of a prompt."""
        return (end - start) * (1 + (start + end) / 2 / (self.prefill_doubling_tokens or math.inf))

    def cost_model(self) -> CostModel:
        s_per_byte = {tier: 1 / speed for tier, speed in self.bytes_per_s.items()}
        return CostModel(1 / self.prefill_tokens_per_s, s_per_byte, s_per_byte)


@dataclass(frozen=True)
class Setup:
    """The model, the deployment and the kind of replay, which all runs of a sweep share."""

    layout: Layout  # in the trace's ids
    replay_tokens: int | None = None  # The tokens that rebuild a window, if that is possible.
    window_offload: str = "auto"
    block_tokens: int = 1  # state is kept, and found, only at multiples of this
    is_closed_loop: bool = False
    warmup: float = 0.0
    speeds: Speeds = Speeds()
    max_hold_back_s: float | None = None  # None is the server's default for each policy.
    replicas: int = 1
    routing: str = "affinity"
    peer_cache: bool = True  # Whether replicas lend and spill histories to one another.
    server: ServerGeometry | None = (
        None  # It is set if the trace is a log of a server of this model.
    )
    context_tokens: int | None = None  # the model's longest sequence
    block_bytes: int = 1  # Each page in the server's pool takes a multiple of this.

    @property
    def has_peers(self) -> bool:
        return self.peer_cache and self.replicas > 1

    def aligned(self, position: int) -> int:
        """Rounds a position down to one at which state can be kept."""
        tokens = position * self.layout.tokens_per_id
        return (tokens - tokens % self.block_tokens) // self.layout.tokens_per_id


@dataclass(frozen=True)
class Case:
    """What differs between the runs of a sweep: the policy, the sizes, and perhaps the replicas."""

    policy: str
    sizes: tuple[int, int, int]  # in bytes, of each of the tiers
    replicas: int | None = None  # in place of the setup's
