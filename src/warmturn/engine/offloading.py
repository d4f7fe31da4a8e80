"""Chooses what of a turn goes to the lower tiers, and hands over those pages that they lack."""

from collections.abc import Callable
from functools import partial

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.keys import Address, Line
from warmturn.cache.layout import StateClass
from warmturn.cache.shelf import Shelf, Stay
from warmturn.cache.tier import Tier
from warmturn.cache.tree import Node, Tree, path_to
from warmturn.engine.lower import Lower
from warmturn.kernels.step import Ints
from warmturn.storage.lower import LocalTier, LowerTier
from warmturn.storage.pool import Pool, RequestState

FULL, WINDOW, RECURRENT = StateClass

NEAR_TOKENS = 16  # recurrent state is not worth storing twice within these


class Offloader:
    def __init__(self, lower: Lower, pool: Pool, tree: Tree, device: Tier):
        self._lower, self._tiers, self._clock = lower, lower.tiers, lower.context.clock
        self._pool, self._tree, self._device, self._layout = (
            pool,
            tree,
            device,
            pool.geometry.layout,
        )

    def store(self, line: Line, offers: Offers, stay: Stay, verify: bool = True) -> None:
        """Of the offers, it takes those that the device's cache has the state for."""
        if not self._tiers:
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

        def page_of(address: Address) -> Ints:
            return states[owners[address]].page(address)

        wanted = {}
        for tier in [tier for tier in self._tiers if not tier.is_down]:
            if isinstance(tier, LocalTier) and verify:  # or else this is the remote's second try
                tier.shelf.file(line, offers, stay)
                if not tier.shelf.fits(max(offers)):
                    tier.fault(
                        "dropped", f"a history of {max(offers):,} tokens is larger than it is"
                    )
            kept = [address for address in owners if tier.wants(address.name)]
            if not self._takes_windows(tier):
                kept = [address for address in kept if address.state_class is not WINDOW]
            wanted[tier] = [
                a for a in kept if a.name not in tier.present and a.name not in tier.pending
            ]
            if tier.is_remote and verify:
                believed = [address for address in kept if address.name in tier.present]
                self._verify(tier, believed, partial(self.store, line, offers, stay, verify=False))
        self._lower.stores.add(line, wanted, page_of)
        for state in states.values():
            self._pool.close(state)

    @property
    def shelves(self) -> list[Shelf]:
        return [tier.shelf for tier in self._tiers if isinstance(tier, LocalTier)]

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
        self, line: Line, offers: Offers, states: dict[int, RequestState]
    ) -> dict[Address, int]:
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

    def _takes_windows(self, tier: LowerTier) -> bool:
        tail_bytes = self._layout.size_bytes(WINDOW, self._layout.window or 0)
        return self._lower.stores_windows and self._lower.planner.prefers_storing(
            tier, tail_bytes, self._clock()
        )

    def _verify(
        self, remote: LowerTier, believed: list[Address], store_again: Callable[[], None]
    ) -> None:
        """A remote tier evicts without a word, and one page gone would hide all after it."""

        def done(found: list[bool] | Exception, took_s: float) -> None:
            if isinstance(found, Exception):
                remote.fault("read", found)
                return
            remote.latency.note(1, took_s, self._clock())
            if not all(found):
                remote.lost(a for a, is_there in zip(believed, found, strict=True) if not is_there)
                store_again()

        if believed:
            remote.run_pending(partial(remote.backend.has, [a.name for a in believed]), done)
