"""Decides which records a tier of a fixed size keeps.

It is a second `PrefixCache`, with the same policies as the device's, whose store counts records.
It only ever causes deletions, so a mistake in it can cost a hit but never change an answer.
"""

from collections.abc import Callable
from dataclasses import dataclass

from warmturn.cache.addressed_store import AddressedStore
from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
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
    """What the index's policy is told about the request whose state is being stored."""

    prompt_length: int
    turn_start: int
    arrived_s: float
    ended_s: float
    ending: Ending | None  # None if it was pre-empted, or is background work.


class TierIndex:
    """The eviction order of one tier. It calls `added` and `removed` as records come and go.

    A span of KV owns the whole pages that end in it, and a checkpoint owns the partial pages that
    end where it is. `record_bytes` is the most that a record of a class takes, or 0 if that class
    is not stored.
    """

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
        sizes = {each: record_bytes(each) for each in StateClass}
        full, in_window = (-(-sizes[each] // paging.tokens(each)) for each in (FULL, WINDOW))
        counter = _RecordCounter(sizes, paging, capacity_bytes)

        def on_added(_: TokenKeys, addresses: list[RecordAddress]) -> None:
            counter.free_bytes -= sum(sizes[each.state_class] for each in addresses)
            added(addresses)

        def on_removed(addresses: list[RecordAddress]) -> None:
            counter.free_bytes += sum(sizes[each.state_class] for each in addresses)
            removed(addresses)

        self.capacity_bytes = capacity_bytes
        self._sizes = sizes
        self._counter = counter
        self._layout = Layout(full, in_window, window if in_window else None, sum(sizes.values()))
        self._policy = Hinted(policy, 0)
        self._store = AddressedStore(counter, self._addresses, on_added, on_removed)
        self.cache = PrefixCache(self._layout, self._store, self._policy)

    def owns(self, name: str) -> bool:
        return name in self._store.counts

    def add_turn(self, keys: TokenKeys, offers: Offers, stored: StoredTurn) -> None:
        """Takes in a whole request at once: its arrival, its checkpoints and its end."""
        if not (offers := self._fitting(offers)):
            return
        ids = keys.ids[: max(offers)]
        salt = keys.salt
        prompt = ids[: stored.prompt_length]
        is_request = stored.ending is not None
        turn = self.cache.begin(prompt, salt, stored.turn_start, stored.arrived_s, is_request)
        self.add_checkpoints(turn, keys, offers)
        self.cache.end(turn, ids, salt, stored.ending or turn.ending, stored.ended_s)

    def add_checkpoints(self, turn: Turn, keys: TokenKeys, offers: Offers) -> None:
        """Takes in those checkpoints that the policy wants, with the KV that they need.

        `turn` must come from `self.cache.begin`.
        """
        if not (offers := self._fitting(offers)):
            return
        cache = self.cache
        ids = keys.ids[: max(offers)]
        match = cache.lookup(ids, keys.salt)
        lease = cache.acquire_full_kv(match, min(match.held, *offers), keys.salt, turn)
        wanted = (at for at, rank in offers.items() if self._policy.wants(turn, at, rank))
        end = max(wanted, default=0)
        cache.commit(lease, ids[:end], offers, keys, window_start=end)
        cache.release(lease)

    def retire(self, keys: TokenKeys, after: int) -> None:
        """Makes the checkpoints past a position the first to be evicted."""
        self._policy.retire(self.cache.checkpoints(keys.ids, keys.salt, after))

    def fits(self, position: int) -> bool:
        """Whether the tier could hold a history of that length, if it held nothing else."""
        tail = position - self._layout.tail_start(position)
        costs = map(self._counter.cost_bytes, StateClass, (position, tail, 0))
        return sum(costs) <= self.capacity_bytes

    def resize(self, capacity_bytes: int) -> None:
        self._counter.free_bytes += capacity_bytes - self.capacity_bytes
        self.capacity_bytes = capacity_bytes
        self.cache.make_room(lambda: 0)

    def clear(self) -> None:
        self.cache.clear()

    def _fitting(self, offers: Offers) -> Offers:
        return {at: rank for at, rank in offers.items() if self.fits(at)}

    def _addresses(
        self, keys: TokenKeys, state_class: StateClass, start: int, end: int
    ) -> list[RecordAddress]:
        if state_class is not RECURRENT:
            return keys.whole_pages(state_class, start, end)
        own = StateClass if end % keys.paging.full else [RECURRENT]
        return [keys.address(each, end) for each in own if self._sizes[each]]


class _RecordCounter(EmptyStore):
    """Says the most that a span can cost. Two spans may share a record, so `TierIndex` subtracts
    the real cost from `free_bytes` as records are added."""

    def __init__(self, sizes: dict[StateClass, int], paging: Paging, free_bytes: int):
        self.free_bytes = free_bytes
        self._sizes = sizes
        self._paging = paging

    def cost_bytes(self, state_class: StateClass, ids: int) -> int:
        if state_class is RECURRENT:
            return sum(self._sizes.values())
        return self._sizes[state_class] * -(-ids // self._paging.tokens(state_class))
