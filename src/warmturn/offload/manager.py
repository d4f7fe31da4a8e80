"""The tiers below the device, together."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.kernels.step import Ints
from warmturn.offload.codec import RecordCodec
from warmturn.offload.fetching import Fetcher
from warmturn.offload.lookup import Planner
from warmturn.offload.peer import PeerTier
from warmturn.offload.store import PagePins, StoreQueue
from warmturn.offload.tier import LocalTier, OffloadTier, TierContext
from warmturn.offload.tier_index import TierIndex

log = logging.getLogger(__name__)

FLUSH_S = 10.0
TIMED_TOKENS = 16  # a step with fewer says little about prefill


class OffloadManager:
    def __init__(
        self,
        pool: PagePins,
        codec: RecordCodec,
        context: TierContext,
        replay_tokens: int | None,
        window_offload: str,
    ):
        self._pool, self.codec, self.context = pool, codec, context
        self.tiers: list[OffloadTier] = []  # nearest first
        self.stores_windows = window_offload != "rebuild"
        replay_tokens = None if window_offload == "store" else replay_tokens
        self.planner = Planner(codec.geometry.layout, replay_tokens, codec)
        self.fetcher = Fetcher(self.tiers, self.planner, codec, context.clock)

    @cached_property
    def stores(self) -> StoreQueue:
        return StoreQueue(self._pool, self.codec, self.context)

    @property
    def pending(self) -> int:
        """Records that are yet to be stored, and other changes under way."""
        return sum(len(tier.pending) + tier.changing for tier in self.tiers)

    @property
    def is_down(self) -> bool:
        return any(tier.is_down for tier in self.tiers)

    @property
    def is_pinning(self) -> bool:
        """Whether stores have pages of the pool that they are yet to copy."""
        return bool(self.tiers and self.stores.pinning)

    @property
    def local(self) -> list[LocalTier]:
        return [tier for tier in self.tiers if isinstance(tier, LocalTier)]

    @property
    def peer(self) -> PeerTier | None:
        return next((tier for tier in self.tiers if isinstance(tier, PeerTier)), None)

    @property
    def shelves(self) -> list[TierIndex]:
        return [tier.shelf for tier in self.local]

    def store(
        self,
        line: TokenKeys,
        addresses: Collection[RecordAddress],
        page_of: Callable[[RecordAddress], Ints],
        if_gone: Callable[[], None] | None,
    ) -> None:
        """Each tier gets those that it wants and lacks. With `if_gone`, a remote one is also asked
        about those that it is believed to have."""
        wanted = {}
        for tier in [tier for tier in self.tiers if not tier.is_down]:
            kept = [address for address in addresses if tier.wants(address.name)]
            if not (tier.needs_windows or self._takes_windows(tier)):
                kept = [each for each in kept if each.state_class is not StateClass.WINDOW]
            wanted[tier] = [address for address in kept if tier.lacks(address.name)]
            if tier.is_remote and if_gone:
                self._verify(tier, [each for each in kept if each.name in tier.present], if_gone)
        self.stores.add(line, wanted, page_of)

    def poll(self) -> bool:
        """Returns whether any worker had something to say."""
        if not self.tiers:
            return False
        has_heard = self.context.mailbox.deliver()
        self.stores.pump()
        for tier in self.tiers:
            if tier.is_down:
                tier.check()
        return has_heard

    def hurry(self) -> bool:
        """A request needs room. Returns whether stores hold any, which they now soon let go of."""
        if not self.tiers:
            return False
        self.stores.pump(hurry=True)
        return self.stores.pinning > 0

    @contextmanager
    def timing(self, prefill_tokens: int) -> Iterator[None]:
        started_s = self.context.clock()
        yield
        if prefill_tokens >= TIMED_TOKENS:
            now_s = self.context.clock()
            self.planner.prefill.note(prefill_tokens, now_s - started_s, now_s)

    def clear(self) -> None:
        for tier in self.tiers:
            tier.clear()

    def flush(self) -> None:
        until_s = self.context.clock() + FLUSH_S
        while self.pending and self.context.clock() < until_s:
            self.context.mailbox.wait(0.1)
            self.poll()
        if self.pending:
            log.warning("After %d s, %d stores were given up", FLUSH_S, self.pending)

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()
        if self.tiers:
            self.stores.close()

    def _takes_windows(self, tier: OffloadTier) -> bool:
        layout = self.codec.geometry.layout
        tail_bytes = layout.size_bytes(StateClass.WINDOW, layout.window or 0)
        return self.stores_windows and self.planner.prefers_storing(
            tier, tail_bytes, self.context.clock()
        )

    def _verify(
        self, remote: OffloadTier, believed: list[RecordAddress], if_gone: Callable[[], None]
    ) -> None:
        """A remote tier evicts without a word, and one page gone would hide all after it."""

        def done(found: list[bool] | Exception, took_s: float) -> None:
            if isinstance(found, Exception):
                remote.fault("read", found)
                return
            remote.latency.note(1, took_s, self.context.clock())
            if not all(found):
                remote.lost(a for a, is_there in zip(believed, found, strict=True) if not is_there)
                if_gone()

        if believed:
            remote.run_pending(partial(remote.has, [a.name for a in believed]), done)
