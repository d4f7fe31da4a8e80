"""Writes records to the tiers in the background.

A store has two stages. One thread copies each page off the device into a record, and until then the
page is pinned. Each tier's writer then writes the records that it wants.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Protocol

from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.kernels.step import Bytes, Ints
from warmturn.offload.codec import RecordCodec
from warmturn.offload.tier import LocalTier, OffloadTier, TierContext

log = logging.getLogger(__name__)


class PagePins(Protocol):
    """What keeps a page on the device from being freed while it is being copied."""

    def pin(self, page: Ints) -> None: ...

    def unpin(self, state_class: StateClass, page: Ints) -> None: ...

    def is_foreign(self, pages: Ints) -> bool: ...


@dataclass
class _Batch:
    """Pages that are copied together, and the records of them that each tier wants."""

    keys: TokenKeys
    pages: dict[RecordAddress, Ints]
    foreign: set[RecordAddress]
    wanted: dict[OffloadTier, list[RecordAddress]]
    fence: Any  # The device has written the pages once it has passed this.


class StoreQueue:
    """The stores of one model that have yet to be copied or written."""

    def __init__(self, pool: PagePins, codec: RecordCodec, context: TierContext):
        self._pool = pool
        self._codec = codec
        self._context = context
        self._stager = context.make_workers("stager", 1)
        self._unstaged: deque[_Batch] = deque()
        self._staging_bytes: Counter[OffloadTier] = Counter()  # Queued, but not yet copied.
        self.pinning = 0  # Counts the batches that have pages pinned.

    def add(
        self,
        keys: TokenKeys,
        wanted: dict[OffloadTier, list[RecordAddress]],
        page_of: Callable[[RecordAddress], Ints],
    ) -> None:
        """Pins the pages of the records that each tier wants, and queues them in batches."""
        sets = {tier: set(addresses) for tier, addresses in wanted.items()}
        for tier, addresses in wanted.items():
            tier.pending.update(address.name for address in addresses)
        every = sorted(set[RecordAddress]().union(*sets.values()), key=lambda address: address.end)
        for addresses in self._codec.batches(every):
            pages = {address: page_of(address).copy() for address in addresses}
            for page in pages.values():
                self._pool.pin(page)
            foreign = {address for address, page in pages.items() if self._pool.is_foreign(page)}
            shares = {
                tier: [each for each in addresses if each in own] for tier, own in sets.items()
            }
            shares = {tier: share for tier, share in shares.items() if share}
            self._unstaged.append(_Batch(keys, pages, foreign, shares, self._codec.fence()))
            self.pinning += 1
        self.pump()

    def pump(self, hurry: bool = False) -> None:
        """Starts to copy batches for as long as their tiers' queues have room. With `hurry`, a tier
        that is behind loses its share of a batch instead of holding it up."""
        while self._unstaged:
            batch = self._unstaged[0]
            sizes = {tier: self._codec.total_bytes(share) for tier, share in batch.wanted.items()}
            full = [
                t
                for t, size in sizes.items()
                if 0 < t.queued_bytes > self._context.queue_bytes - size
            ]
            if any(not (tier.is_down or (hurry and self._is_behind(tier))) for tier in full):
                return
            for tier, size_bytes in sizes.items():
                if tier in full or tier.is_down:
                    share = batch.wanted.pop(tier)
                    tier.end_stores(share)
                    tier.fault("dropped", "it is too far behind to take more", len(share))
                else:
                    tier.queued_bytes += size_bytes
                    self._staging_bytes[tier] += size_bytes
            self._stager.submit(partial(self._stage, self._unstaged.popleft()))

    def close(self) -> None:
        self._stager.close()

    def _is_behind(self, tier: OffloadTier) -> bool:
        """Whether its queue is of records that it has yet to write, and not of copies to come."""
        return 2 * self._staging_bytes[tier] < tier.queued_bytes

    def _stage(self, batch: _Batch) -> None:
        """Copies a batch's pages into records, on the stager's thread, and queues their writes."""
        records: dict[RecordAddress, Bytes] = {}
        try:
            pages = {each: batch.pages[each] for share in batch.wanted.values() for each in share}
            records = self._codec.encode(pages, batch.foreign, batch.fence)
        except Exception:  # memory has run out, and each write fails for the lack of its records
            log.exception("A store could not be staged")
        self._context.mailbox.post(partial(self._unpin, batch))
        for tier, share in batch.wanted.items():
            write = partial(self._write, tier, share, records)
            tier.run(tier.writer, write, partial(self._written, tier, batch.keys, share))

    def _unpin(self, batch: _Batch) -> None:
        for address, page in batch.pages.items():
            self._pool.unpin(address.state_class, page)
        for tier, share in batch.wanted.items():
            self._staging_bytes[tier] -= self._codec.total_bytes(share)
        self.pinning -= 1

    def _write(
        self, tier: OffloadTier, share: list[RecordAddress], records: dict[RecordAddress, Bytes]
    ) -> tuple[list[RecordAddress], list[RecordAddress]]:
        """Runs on the tier's thread. Returns the records that the tier now has, and those of them
        that were written."""
        if tier.is_down:
            raise ConnectionError("it is down")
        kept = [address for address in share if tier.wants(address.name)]
        names = {address: tier.key(address.name) for address in kept}
        if kept and tier.is_remote:  # Another server may have stored them.
            for address in compress(kept, tier.backend.has(list(names.values()))):
                if names.pop(address) == address.name and tier.is_mixed:  # With other kernels.
                    names[address] = tier.second_key(address.name)
        if names:
            tier.backend.write({name: records[address] for address, name in names.items()})
        return kept, list(names)

    def _written(
        self,
        tier: OffloadTier,
        keys: TokenKeys,
        share: list[RecordAddress],
        result: tuple[list[RecordAddress], list[RecordAddress]] | Exception,
        took_s: float,
    ) -> None:
        tier.queued_bytes -= self._codec.total_bytes(share)
        if isinstance(result, Exception):
            tier.fault("write", result, len(share))
            if isinstance(tier, LocalTier):  # some may have been written
                tier.discard(share)
        else:
            kept, new = result
            tier.mark_stored(keys, kept)
            for address in new:
                tier.stored_bytes[address.state_class] += self._codec.payload_bytes(address)
            if new:
                tier.write_speed.note(self._codec.total_bytes(new), took_s, self._context.clock())
        tier.end_stores(share)
        if isinstance(tier, LocalTier):
            tier.reconcile()
