"""Chooses what of a turn goes to the lower tiers, and finds its pages in the pool."""

from functools import partial

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.held_state import HeldState
from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.tree import Node, Tree, path_to
from warmturn.kernels.step import Ints
from warmturn.offload.manager import OffloadManager
from warmturn.offload.tier_index import StoredTurn
from warmturn.pool.pages import PagePool, RequestState

FULL, WINDOW, RECURRENT = StateClass

NEAR_TOKENS = 16  # recurrent state is not worth storing twice within these


class Offloader:
    def __init__(self, lower: OffloadManager, pool: PagePool, tree: Tree, device: HeldState):
        self._lower, self._pool, self._tree, self._device = lower, pool, tree, device
        self._layout = pool.geometry.layout

    def store(self, line: TokenKeys, offers: Offers, stay: StoredTurn, verify: bool = True) -> None:
        """Of the offers, it takes those that the device's cache has the state for."""
        if not self._lower.tiers:
            return
        last, known = self._tree.match(line.ids[: max(offers)], line.salt)
        path = [node for node in path_to(last) if self._device.holds(node)]
        held = min(known, path[-1].end) if path else 0
        checkpoints = {node.end: node for node in path if self._device.held[node].checkpoint}
        offers = self._spread(
            {at: rank for at, rank in offers.items() if 0 < at <= held}, checkpoints
        )
        if not offers:
            return
        states = {0: self._pool.open(self._device.full_kv(path), path[-1].end)}
        states |= {at: self._open(checkpoints[at]) for at in offers if at in checkpoints}
        owners = self._records(line, offers, states)

        def page_of(address: RecordAddress) -> Ints:
            return states[owners[address]].page(address)

        for tier in self._lower.local if verify else ():  # or else this is the remote's second try
            tier.shelf.file(line, offers, stay)
            tier.check_fit(max(offers))
        again = partial(self.store, line, offers, stay, verify=False) if verify else None
        self._lower.store(line, owners, page_of, again)
        for state in states.values():
            self._pool.close(state)

    def _spread(self, offers: Offers, checkpoints: dict[int, Node]) -> dict[int, Rank]:
        """Of recurrent checkpoints close together the first serves all. The turn's end stays."""
        if not self._layout.recurrent_bytes:
            return dict(offers)
        spread: dict[int, Rank] = {}
        for at in sorted(offers.keys() & checkpoints.keys()):
            before = max(spread, default=-NEAR_TOKENS)
            if at - before < NEAR_TOKENS and at < max(offers) and offers[before] < Rank.FORK:
                spread[before] = min(spread[before], offers[at])
            else:
                spread[at] = offers[at]
        return spread

    def _open(self, node: Node) -> RequestState:
        return self._pool.open(self._device.checkpoint_state(node), node.end)

    def _records(
        self, line: TokenKeys, offers: Offers, states: dict[int, RequestState]
    ) -> dict[RecordAddress, int]:
        """Each with the key of the state that has its page."""
        owners = dict.fromkeys(line.pages(FULL, 0, max(offers)), 0)
        for at in offers:
            owners[line.address(FULL, at)] = 0
            if at not in states:
                continue
            if self._layout.recurrent_bytes:
                owners[line.address(RECURRENT, at)] = at
            tail = (
                line.pages(WINDOW, self._layout.tail_start(at), at) if self._layout.window else []
            )
            if tail and self._pool.is_whole(states[at].page(tail[0])):  # a rebuilt one is not
                owners |= dict.fromkeys(tail, at)
        return owners
