"""The tiers below the device, together."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from warmturn.engine.fetching import Fetcher
from warmturn.engine.planning import Planner
from warmturn.storage.codec import Codec
from warmturn.storage.lower import Context, LowerTier
from warmturn.storage.pool import Pool
from warmturn.storage.stores import Stores

log = logging.getLogger(__name__)

FLUSH_S = 10.0
_TIMED_TOKENS = 16  # a step with fewer says little about prefill


class Lower:
    def __init__(
        self,
        pool: Pool,
        codec: Codec,
        context: Context,
        replay_tokens: int | None,
        window_offload: str,
    ):
        self._pool, self.codec, self.context = pool, codec, context
        self.tiers: list[LowerTier] = []  # nearest first
        self.stores_windows = window_offload != "rebuild"
        replay_tokens = None if window_offload == "store" else replay_tokens
        self.planner = Planner(pool.geometry.layout, replay_tokens, codec)
        self.fetcher = Fetcher(self.tiers, self.planner, codec, context.clock)

    @cached_property
    def stores(self) -> Stores:
        return Stores(self._pool, self.codec, self.context)

    @property
    def pending(self) -> int:
        """Records that are yet to be stored, and other changes under way."""
        return sum(len(tier.pending) + tier.changing for tier in self.tiers)

    @property
    def is_down(self) -> bool:
        return any(tier.is_down for tier in self.tiers)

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
        if prefill_tokens >= _TIMED_TOKENS:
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
