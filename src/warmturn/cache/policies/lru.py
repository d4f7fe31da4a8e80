"""The baselines: all checkpoints are equals, and the least recently used goes first."""

import math
from collections import OrderedDict

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.turn import Turn

INTERVAL_TOKENS = 8192


class Lru(EvictionPolicy):
    """Evicts the least recently used checkpoint, and takes them only at the ends of prompts and
    replies."""

    def __init__(self) -> None:
        self._queue: OrderedDict[Checkpoint, None] = OrderedDict()

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        return rank <= Rank.REGENERATE

    def add(self, checkpoint: Checkpoint) -> None:
        self._queue[checkpoint] = None

    def remove(self, checkpoint: Checkpoint) -> None:
        del self._queue[checkpoint]

    def victim(self, below: float = math.inf) -> Checkpoint | None:
        return next(iter(self._queue), None) if below == math.inf else None


class LruInterval(Lru):
    """The same, but it also takes checkpoints at forks and at regular intervals."""

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        tokens = position * self.view.layout.tokens_per_id
        if rank == Rank.FORK and (fork := turn.forks.get(position)) and not fork.returns:
            rank = Rank.SPACING  # an earlier prompt parted there, and none has since
        return rank <= Rank.FORK or tokens % INTERVAL_TOKENS == 0
