"""Brings a history back from the lower tiers just before its conversation is expected."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from warmturn.cache.policies.queue import Queue
from warmturn.cache.tree import Ids
from warmturn.cache.turn import Turn
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Sequence

LEAD_S = 2.0
MOST_WATCHED = 256
_CHANCES = (0.1, 0.4, 0.7)  # of its being back: it is tried once before each


@dataclass(frozen=True)
class _Watch:
    ids: Ids
    salt: str | None
    turn: Turn


class Prefetcher:
    """One at a time. It displaces only what the policy knows to be worth less, and gives way to
    any request that needs its room."""

    def __init__(self, residency: CacheManager, counters: Counter[str]):
        self._residency, self._counters = residency, counters
        self._watches: dict[Hashable, _Watch] = {}  # oldest first
        self._due = Queue[Hashable]()
        self._current: tuple[Hashable, Sequence] | None = None
        self._tokens = 0  # that the current load adds
        counters.update(prefetched_tokens=0)

    @property
    def is_busy(self) -> bool:
        return self._current is not None

    @property
    def next_s(self) -> float | None:
        return self._due.first()[0] if self._due else None

    def watch(self, key: Hashable, sequence: Sequence, now_s: float) -> None:
        """Takes a sequence that has just ended."""
        if self._residency.lower.tiers and sequence.computed:
            ids = sequence.tokens[: sequence.computed].copy()
            self._watches[key] = _Watch(ids, sequence.salt, sequence.turn)
            self.revise(key, now_s)
            if len(self._watches) > MOST_WATCHED:
                self.forget(next(iter(self._watches)))

    def revise(self, key: Hashable, now_s: float) -> None:
        """Sets when it is next tried, if ever."""
        if not (watch := self._watches.get(key)):
            return
        turn, returns = watch.turn, self._residency.cache.forecast.returns
        assert turn.habit.wait
        if turn.due_s:
            times_s: list[float | None] = [turn.due_s[0], turn.due_s[0] + LEAD_S]
        else:
            times_s = [returns.due_s(turn.habit.wait, chance) for chance in _CHANCES]
        if later := [each - LEAD_S for each in times_s if each and each - LEAD_S > now_s]:
            self._due.put(key, later[0])
        else:
            self._due.discard(key)

    def forget(self, key: Hashable) -> None:
        if self._current and self._current[0] is key:
            self.give_way()
        self._watches.pop(key, None)
        self._due.discard(key)

    def clear(self) -> None:
        for key in list(self._watches):
            self.forget(key)

    def give_way(self) -> bool:
        """Returns whether that has freed any room."""
        sequence, self._current = self._current and self._current[1], None
        if not (sequence and sequence.running):
            return False
        self._residency.release(sequence, offloads=False)
        return True

    def step(self, now_s: float) -> None:
        while self._current or ((next_s := self.next_s) is not None and next_s <= now_s):
            if not self._current:
                watch = self._watches[key := self._due.first()[1]]
                self.revise(key, now_s)
                self._current = key, Sequence.unasked(watch.ids, watch.salt, {})
                self._current[1].turn = watch.turn
            if self._is_under_way(self._current[1], now_s):
                return
            self.give_way()

    def _is_under_way(self, sequence: Sequence, now_s: float) -> bool:
        residency, fetcher = self._residency, self._residency.lower.fetcher
        if sequence.running:
            if not residency.land(sequence):
                return False
            self._counters["prefetched_tokens"] += 0 if sequence.running.load else self._tokens
            return sequence.running.load is not None
        if fetcher.is_waiting(sequence):
            return True
        if (plan := fetcher.plan(sequence, residency.lookup(sequence))) is None:
            return True
        if not plan.sources or plan.replay_tokens:
            return False
        self._tokens, forecast = plan.position - plan.match.resume, residency.cache.forecast
        layout, forecast.now_s = residency.cache.layout, now_s
        size_bytes = (plan.position - plan.base) * layout.full_bytes_per_token
        saved = forecast.rate(sequence.turn)[0] * self._tokens
        sequence.worth = saved / max(1, size_bytes + layout.checkpoint_bytes)
        return residency.admit(sequence, plan)
