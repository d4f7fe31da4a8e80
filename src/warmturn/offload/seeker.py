"""A request, as the lower tiers see it."""

from collections.abc import Callable
from dataclasses import dataclass

from warmturn.cache.checkpoint import Rank
from warmturn.cache.keys import TokenKeys


@dataclass(frozen=True)
class Wait:
    """For a lower tier."""

    until_s: float
    is_over: Callable[[], bool]
    give_up: Callable[[], None] = lambda: None


class Seeker:
    def __init__(self, line: TokenKeys, length: int, outputs_from: int, offers: dict[int, Rank]):
        self.line, self.length, self.offers = line, length, offers
        self.outputs_from = outputs_from  # it can resume no later
        self.wait: Wait | None = None
        self.has_asked_remote = self.has_awaited_stores = False
        self.failed_loads = 0
