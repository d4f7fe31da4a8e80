"""What a tier asks of its policy, and what the policy may ask of the tier."""

import math
from abc import ABC, abstractmethod
from typing import Protocol

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.forecast import Forecast
from warmturn.cache.layout import Layout
from warmturn.cache.turn import Turn


class CacheView(Protocol):
    layout: Layout
    capacity_bytes: int

    def weigh(self, checkpoint: Checkpoint) -> tuple[Checkpoint | None, float, bool]: ...


class EvictionPolicy(ABC):
    """Told of every checkpoint in one tier, it names the one to give up."""

    view: CacheView
    forecast: Forecast

    def attach(self, view: CacheView, forecast: Forecast) -> None:
        self.view, self.forecast = view, forecast

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        """Whether to take a checkpoint that is on offer, room allowing."""
        return True

    @abstractmethod
    def add(self, checkpoint: Checkpoint) -> None:
        """It is new, or has just been used."""

    @abstractmethod
    def remove(self, checkpoint: Checkpoint) -> None: ...

    def revise(self, turn: Turn, taken: list[Checkpoint]) -> None:  # noqa: B027
        """There is news of the turn, whose line now has those checkpoints too."""

    @abstractmethod
    def victim(self, below: float = math.inf) -> Checkpoint | None:
        """What to give up, if anything is known to save fewer tokens than that for each byte and
        second. Running requests set no bound, and must be able to displace every checkpoint."""
