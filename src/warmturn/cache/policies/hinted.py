"""Puts what is known of conversations' futures before a policy's own order."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.forecast import Forecast
from warmturn.cache.policy import CacheView, EvictionPolicy
from warmturn.cache.turn import Turn


@dataclass(frozen=True)
class Protection:
    """Checkpoints that are protected until their conversation is due back."""

    checkpoints: list[Checkpoint]
    until_s: float
    size_bytes: int  # of all that they hold


class Hinted(EvictionPolicy):
    """Wraps a policy, so that retired checkpoints are evicted first and protected ones last.

    A running request can still evict both.
    """

    def __init__(self, policy: EvictionPolicy, protected_limit_bytes: int):
        self.gives_worths = policy.gives_worths
        self._policy = policy
        self._room_bytes = protected_limit_bytes
        self._retired: OrderedDict[Checkpoint, None] = OrderedDict()
        self._protections: dict[Hashable, Protection] = {}
        self._protected: dict[Checkpoint, Protection] = {}  # Some may have been evicted since.
        self._kept: set[Checkpoint] = set()  # Those of them that are still cached.

    def attach(self, view: CacheView, forecast: Forecast) -> None:
        self._policy.attach(view, forecast)

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        return self._policy.wants(turn, position, rank)

    def add(self, checkpoint: Checkpoint) -> None:
        if checkpoint in self._protected:
            self._kept.add(checkpoint)
        else:
            self._policy.add(checkpoint)

    def remove(self, checkpoint: Checkpoint) -> None:
        if checkpoint in self._kept:
            self._kept.remove(checkpoint)
        elif checkpoint in self._retired:
            del self._retired[checkpoint]
        else:
            self._policy.remove(checkpoint)

    def revise(self, turn: Turn, taken: list[Checkpoint]) -> None:
        own = [each for each in taken if each not in self._kept and each not in self._retired]
        self._policy.revise(turn, own)

    def is_retired(self, checkpoint: Checkpoint) -> bool:
        return checkpoint in self._retired

    def is_protected(self, checkpoint: Checkpoint) -> bool:
        return checkpoint in self._kept

    def victim(self, below: float = math.inf) -> Checkpoint | None:
        victim = next(iter(self._retired), None) or self._policy.victim(below)
        if victim or below < math.inf:
            return victim
        return max(
            self._kept, key=lambda each: (self._protected[each].until_s, each.rank), default=None
        )

    def retire(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Makes those checkpoints the first to be evicted, until they are next used."""
        for checkpoint in checkpoints:
            if checkpoint not in self._kept:
                self.remove(checkpoint)
                self._retired[checkpoint] = None

    def protect(self, key: Hashable, protection: Protection) -> None:
        """Protects checkpoints. Past the limit, the conversation that is expected back last loses
        its protection."""
        self.unprotect(key)
        self._protections[key] = protection
        self._room_bytes -= protection.size_bytes
        for checkpoint in protection.checkpoints:
            self.remove(checkpoint)
            self._protected[checkpoint] = protection
            self._kept.add(checkpoint)
        if self._room_bytes < 0:
            for other in sorted(
                self._protections, key=lambda each: -self._protections[each].until_s
            ):
                if self._room_bytes < 0:
                    self.unprotect(other)

    def unprotect(self, key: Hashable) -> None:
        if protection := self._protections.pop(key, None):
            self._room_bytes += protection.size_bytes
            for checkpoint in protection.checkpoints:
                if self._protected.get(checkpoint) is protection:
                    del self._protected[checkpoint]
                    if checkpoint in self._kept:
                        self._kept.remove(checkpoint)
                        self._policy.add(checkpoint)

    def expire(self, now_s: float) -> None:
        for key in [key for key, each in self._protections.items() if each.until_s < now_s]:
            self.unprotect(key)
