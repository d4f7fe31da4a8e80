"""Chooses which of a finished turn's state is offloaded, and finds its pages in the pool."""

from functools import partial
from itertools import takewhile

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.tree import Node, ancestry, path_to
from warmturn.kernels.step import Ints
from warmturn.offload.manager import OffloadManager
from warmturn.offload.tier_index import StoredTurn
from warmturn.pool.pages import PagePool, RequestState

FULL, WINDOW, RECURRENT = StateClass

_NEAR_TOKENS = 16  # Recurrent state is not worth storing twice within this many tokens.


class TurnOffloader:
    """Stores turns from the device's prefix cache to the tiers below it."""

    def __init__(self, cache: PrefixCache, pool: PagePool, offload: OffloadManager):
        self._cache = cache
        self._pool = pool
        self._offload = offload
        self._layout = cache.layout

    def store(
        self, keys: TokenKeys, offers: Offers, turn: StoredTurn, is_retry: bool = False
    ) -> None:
        """Stores the offered checkpoints that the device has, with the full KV before them.

        It is tried once more if a remote tier turns out to have lost some of the earlier pages.
        """
        if not self._offload.tiers:
            return
        held_state = self._cache.state
        match = self._cache.lookup(keys.ids[: max(offers)], keys.salt)
        recent = takewhile(lambda node: node.end >= min(offers), ancestry(match.last))
        checkpoints = {
            node.end: node
            for node in recent
            if held_state.holds(node) and held_state.nodes[node].checkpoint
        }
        offers = {at: rank for at, rank in offers.items() if 0 < at <= match.held}
        if not (offers := self._spread_out(offers, checkpoints)):
            return
        full_kv = held_state.full_spans(path_to(match.last))
        addresses = keys.whole_pages(FULL, 0, max(offers))
        addresses += [keys.address(FULL, at) for at in offers if at % keys.paging.full]
        states = [
            self._pool.open(held_state.checkpoint_state(checkpoints[at]), at)
            for at in offers
            if at in checkpoints
        ]
        owners = {each: state for state in states for each in self._checkpoint_records(keys, state)}

        def page_of(address: RecordAddress) -> Ints:
            if address.state_class is FULL:
                return self._pool.cached_page(full_kv, address)
            return owners[address].page(address)

        for tier in () if is_retry else self._offload.local_tiers:
            tier.index.add_turn(keys, offers, turn)
            tier.check_fit(max(offers))
        retry = None if is_retry else partial(self.store, keys, offers, turn, is_retry=True)
        self._offload.store(keys, [*addresses, *owners], page_of, retry)
        for state in states:
            self._pool.close(state)

    def _spread_out(self, offers: Offers, checkpoints: dict[int, Node]) -> dict[int, Rank]:
        """Keeps only the first of recurrent checkpoints that are close together, and the last."""
        if not self._layout.recurrent_bytes:
            return dict(offers)
        kept: dict[int, Rank] = {}
        for at in sorted(offers.keys() & checkpoints.keys()):
            before = max(kept, default=-_NEAR_TOKENS)
            if at - before < _NEAR_TOKENS and at < max(offers) and offers[before] < Rank.FORK:
                kept[before] = min(kept[before], offers[at])
            else:
                kept[at] = offers[at]
        return kept

    def _checkpoint_records(self, keys: TokenKeys, state: RequestState) -> list[RecordAddress]:
        at = state.position
        records = [keys.address(RECURRENT, at)] if self._layout.recurrent_bytes else []
        tail = keys.pages(WINDOW, self._layout.tail_start(at), at)
        # The first page of a window that was rebuilt begins with wrong tokens.
        return records + tail if tail and self._pool.is_whole(state.page(tail[0])) else records
