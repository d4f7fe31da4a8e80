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
class Promise:
    """Checkpoints that are protected until their conversation is due back."""

    checkpoints: list[Checkpoint]
    until_s: float
    size_bytes: int  # of all that they hold


class Hinted(EvictionPolicy):
    """Wraps a policy, so that retired checkpoints are evicted first and promised ones last.

    A running request can still evict both.
    """

    def __init__(self, policy: EvictionPolicy, promised_limit_bytes: int):
        self._policy = policy
        self._room_bytes = promised_limit_bytes
        self._retired: OrderedDict[Checkpoint, None] = OrderedDict()
        self._promises: dict[Hashable, Promise] = {}
        self._promised: dict[Checkpoint, Promise] = {}  # some may have been given up since
        self._kept: set[Checkpoint] = set()  # those of them that have not

    def attach(self, view: CacheView, forecast: Forecast) -> None:
        self._policy.attach(view, forecast)

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        return self._policy.wants(turn, position, rank)

    def add(self, checkpoint: Checkpoint) -> None:
        if checkpoint in self._promised:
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

    def victim(self, below: float = math.inf) -> Checkpoint | None:
        victim = next(iter(self._retired), None) or self._policy.victim(below)
        if victim or below < math.inf:
            return victim
        return max(
            self._kept, key=lambda each: (self._promised[each].until_s, each.rank), default=None
        )

    def retire(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Makes those checkpoints the first to be evicted, until they are next used."""
        for checkpoint in checkpoints:
            if checkpoint not in self._kept:
                self.remove(checkpoint)
                self._retired[checkpoint] = None

    def promise(self, key: Hashable, promise: Promise) -> None:
        """Protects checkpoints. Past the limit, the conversation that is expected back last loses
        its protection."""
        self.withdraw(key)
        self._promises[key] = promise
        self._room_bytes -= promise.size_bytes
        for checkpoint in promise.checkpoints:
            self.remove(checkpoint)
            self._promised[checkpoint] = promise
            self._kept.add(checkpoint)
        if self._room_bytes < 0:
            for other in sorted(self._promises, key=lambda each: -self._promises[each].until_s):
                if self._room_bytes < 0:
                    self.withdraw(other)

    def withdraw(self, key: Hashable) -> None:
        if promise := self._promises.pop(key, None):
            self._room_bytes += promise.size_bytes
            for checkpoint in promise.checkpoints:
                if self._promised.get(checkpoint) is promise:
                    del self._promised[checkpoint]
                    if checkpoint in self._kept:
                        self._kept.remove(checkpoint)
                        self._policy.add(checkpoint)

    def expire(self, now_s: float) -> None:
        for key in [key for key, each in self._promises.items() if each.until_s < now_s]:
            self.withdraw(key)
