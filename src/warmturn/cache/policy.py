"""The interface between the prefix cache and its eviction policy."""

import math
from abc import ABC, abstractmethod
from typing import Protocol

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.forecast import Forecast
from warmturn.cache.layout import Layout
from warmturn.cache.turn import Turn


class CacheView(Protocol):
    """What a policy may ask of the cache."""

    layout: Layout
    capacity_bytes: int

    def weigh(self, checkpoint: Checkpoint) -> tuple[Checkpoint | None, float, bool]:
        """The checkpoint before it, the bytes that it keeps, and whether full KV is among them."""


class EvictionPolicy(ABC):
    """Hears of every checkpoint in one cache, and names the one to evict."""

    view: CacheView
    forecast: Forecast
    gives_worths = False  # Whether `victim` ever names one for a finite `below`.

    def attach(self, view: CacheView, forecast: Forecast) -> None:
        self.view = view
        self.forecast = forecast

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        """Whether to take a checkpoint that is on offer, room allowing."""
        return True

    @abstractmethod
    def add(self, checkpoint: Checkpoint) -> None:
        """The checkpoint is new, or has just been used."""

    @abstractmethod
    def remove(self, checkpoint: Checkpoint) -> None: ...

    def revise(self, turn: Turn, taken: list[Checkpoint]) -> None:  # noqa: B027
        """Something about the turn has changed, and those checkpoints now belong to it."""

    def is_retired(self, checkpoint: Checkpoint) -> bool:
        """Whether its conversation is known not to need it soon."""
        return False

    def is_protected(self, checkpoint: Checkpoint) -> bool:
        """Whether its conversation is known to need it soon."""
        return False

    @abstractmethod
    def victim(self, below: float = math.inf) -> Checkpoint | None:
        """The checkpoint to evict, if any is known to save fewer than `below` tokens for each byte
        and second. A request sets no bound, and must be able to evict every checkpoint."""
