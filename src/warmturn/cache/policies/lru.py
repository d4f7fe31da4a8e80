"""The baselines: all checkpoints are equals, and the least recently used goes first."""

from collections import OrderedDict

from warmturn.cache.checkpoint import Checkpoint, Rank

INTERVAL_TOKENS = 8192


class Lru:
    """Takes checkpoints only at the ends of prompts and replies."""

    def __init__(self) -> None:
        self._queue: OrderedDict[Checkpoint, None] = OrderedDict()

    def wants(self, position_tokens: int, rank: Rank) -> bool:
        return rank <= Rank.REGENERATE

    def add(self, checkpoint: Checkpoint) -> None:
        self._queue[checkpoint] = None

    def remove(self, checkpoint: Checkpoint) -> None:
        del self._queue[checkpoint]

    def supersede(self, checkpoint: Checkpoint) -> None:
        """Only its last use counts."""

    def victim(self, rank: Rank) -> Checkpoint | None:
        return next(iter(self._queue), None)


class LruInterval(Lru):
    """Also takes them at forks and at regular intervals."""

    def wants(self, position_tokens: int, rank: Rank) -> bool:
        return rank <= Rank.FORK or position_tokens % INTERVAL_TOKENS == 0
