"""Decides which records a bounded lower tier keeps. It is a cache core of its own.

A span of KV has the whole pages that end in it, and a checkpoint has the partial pages that end
where it is. Bytes are counted by records, so two spans that share one pay for it once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from warmturn.cache.addressed_store import AddressedStore
from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
from warmturn.cache.held_state import HeldState
from warmturn.cache.keys import Paging, RecordAddress, TokenKeys
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policies.hinted import Hinted
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.store import EmptyStore
from warmturn.cache.turn import Turn

FULL, WINDOW, RECURRENT = StateClass


@dataclass(frozen=True)
class StoredTurn:
    """What a shelf is told of the request whose state it is offered."""

    prompt_length: int
    turn_start: int
    arrived_s: float
    ended_s: float
    ending: Ending | None  # None if it is not over, or no client asked for it


class TierIndex:
    def __init__(
        self,
        record_bytes: Callable[[StateClass], int],
        paging: Paging,
        window: int | None,
        capacity_bytes: int,
        policy: EvictionPolicy,
        added: Callable[[list[RecordAddress]], None],
        removed: Callable[[list[RecordAddress]], None],
    ):
        """`record_bytes` is the most that one takes, or 0 for a class that is not stored."""
        self._sizes = sizes = {each: record_bytes(each) for each in StateClass}
        full, in_window = (-(-sizes[each] // paging.tokens(each)) for each in (FULL, WINDOW))
        self._layout = Layout(full, in_window, window if in_window else None, sum(sizes.values()))
        self.capacity_bytes, self._policy = capacity_bytes, Hinted(policy, 0)
        self._records = records = _RecordCounter(sizes, paging, capacity_bytes)

        def count(addresses: list[RecordAddress], change: int) -> None:
            records.free_bytes -= change * sum(sizes[each.state_class] for each in addresses)
            (added if change > 0 else removed)(addresses)

        self._store = AddressedStore(
            records, self._label, lambda _, new: count(new, +1), lambda gone: count(gone, -1)
        )
        self._tier = HeldState("shelf", self._layout, self._store, self._policy)
        self.cache = PrefixCache(self._layout, [self._tier])

    def owns(self, name: str) -> bool:
        return name in self._store.counts

    def file(self, line: TokenKeys, offers: Offers, stay: StoredTurn) -> None:
        """The whole turn of a request that it hears of only once."""
        if not (offers := self._fitting(offers)):
            return
        ids, is_asked = line.ids[: max(offers)], stay.ending is not None
        prompt = ids[: stay.prompt_length]
        turn = self.cache.begin(prompt, line.salt, stay.turn_start, stay.arrived_s, is_asked)
        self.keep(turn, line, offers)
        self.cache.end(turn, ids, line.salt, stay.ending or turn.ending, stay.ended_s)

    def keep(self, turn: Turn, line: TokenKeys, offers: Offers) -> None:
        """Takes the checkpoints that its policy wants, with all that they need. The turn is one
        that its `cache` has begun."""
        if not (offers := self._fitting(offers)):
            return
        cache, ids, salt = self.cache, line.ids[: max(offers)], line.salt
        match = cache.lookup(ids, salt)
        match = replace(match, tier=None, resume=min(match.held, *offers))
        lease, _ = cache.acquire(match, salt, turn)
        end = max((at for at, rank in offers.items() if cache.wants(turn, at, rank)), default=0)
        cache.commit(lease, ids[:end], offers, line, window_start=end)
        cache.release(lease)

    def retire(self, line: TokenKeys, after: int) -> None:
        self._policy.retire(self.cache.checkpoints(self._tier, line.ids, line.salt, after))

    def expect(self, line: TokenKeys, return_in_s: float, now_s: float) -> None:
        self.cache.expect(line.ids, line.salt, return_in_s, now_s)

    def fits(self, position: int) -> bool:
        tail = position - self._layout.tail_start(position)
        costs = map(self._records.cost_bytes, StateClass, (position, tail, 0))
        return sum(costs) <= self.capacity_bytes

    def resize(self, capacity_bytes: int) -> None:
        self._records.free_bytes += capacity_bytes - self.capacity_bytes
        self.capacity_bytes = capacity_bytes
        self.cache.make_room(self._tier, lambda: 0)

    def clear(self) -> None:
        self.cache.clear()

    def _fitting(self, offers: Offers) -> Offers:
        return {at: rank for at, rank in offers.items() if self.fits(at)}

    def _label(
        self, line: TokenKeys, state_class: StateClass, start: int, end: int
    ) -> list[RecordAddress]:
        if state_class is not RECURRENT:
            return line.whole_pages(state_class, start, end)
        own = StateClass if end % line.paging.full else [RECURRENT]
        return [line.address(each, end) for each in own if self._sizes[each]]


class _RecordCounter(EmptyStore):
    """It only says what a span may cost. What one does cost is counted as its records come."""

    def __init__(self, sizes: dict[StateClass, int], paging: Paging, free_bytes: int):
        self._sizes, self._paging, self.free_bytes = sizes, paging, free_bytes

    def cost_bytes(self, state_class: StateClass, ids: int) -> int:
        if state_class is RECURRENT:
            return sum(self._sizes.values())
        return self._sizes[state_class] * -(-ids // self._paging.tokens(state_class))
