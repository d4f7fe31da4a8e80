"""Policies choose which checkpoints to take, and which to give up. Full KV goes with the last
checkpoint that uses it."""

from collections.abc import Callable
from typing import Protocol

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.policies.adaptive import Adaptive
from warmturn.cache.policies.lru import Lru, LruInterval


class Policy(Protocol):
    def wants(self, position_tokens: int, rank: Rank) -> bool:
        """Whether to take a checkpoint that is on offer, room allowing."""

    def add(self, checkpoint: Checkpoint) -> None:
        """It is new, or has just been used."""

    def remove(self, checkpoint: Checkpoint) -> None: ...

    def supersede(self, checkpoint: Checkpoint) -> None:
        """A later turn has gone past it."""

    def victim(self, rank: Rank) -> Checkpoint | None:
        """What to give up for a checkpoint of this rank, if anything.

        Running requests ask as `Rank.END`, which must be able to displace every checkpoint.
        """


POLICIES: dict[str, Callable[[], Policy]] = {
    "adaptive": Adaptive,
    "lru": Lru,
    "lru-interval": LruInterval,
}
