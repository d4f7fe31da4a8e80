"""Makes the records with which another server can resume a prompt, from the device and from the
host and disk tiers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from warmturn.cache.keys import RecordAddress, TokenKeys, page_start
from warmturn.cache.layout import StateClass
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.tree import ancestry, path_to
from warmturn.kernels.step import Bytes, Ints
from warmturn.offload.codec import RecordCodec
from warmturn.offload.lookup import Query, Sources, find_stored, held_by_any, nearest_sources
from warmturn.offload.manager import OffloadManager
from warmturn.pool.pages import PagePool

FULL, WINDOW, RECURRENT = StateClass

Take = Callable[[int], bool]  # Asks for that many bytes of host memory.


@dataclass(frozen=True, eq=False)
class Export:
    """The state at `position`, less what the other server has. If that is 0, there is none."""

    codec: RecordCodec
    position: int = 0
    size_bytes: int = 0
    copied: dict[RecordAddress, Bytes] = field(default_factory=dict)  # from the device
    stored: Sources = field(default_factory=dict)

    def batches(self) -> Iterator[dict[str, Bytes]]:
        """Yields the records by name. It reads the tiers, so call it on a worker's thread. A record
        that has been evicted since is left out."""
        for batch in self.codec.batches(list(self.copied)):
            yield {address.name: self.copied[address] for address in batch}
        for tier, addresses in self.stored.items():
            for batch in self.codec.batches(addresses):
                sizes = {address.name: self.codec.record_bytes(address) for address in batch}
                found = zip(sizes, tier.backend.read(sizes), strict=True)
                yield {name: record.copy() for name, record in found if record is not None}


class Exporter:
    """Exports one model's state. It copies from the device at once, so it pins nothing."""

    def __init__(self, cache: PrefixCache, pool: PagePool, offload: OffloadManager):
        self._cache = cache
        self._pool = pool
        self._tiers = offload.local_tiers
        self._codec = offload.codec
        self._layout = cache.layout

    def furthest(self, keys: TokenKeys, held: int, limit: int, take: Take) -> Export:
        """The last resume point up to `limit`, for a server that has full KV up to `held`."""
        match = self._cache.lookup(keys.ids, keys.salt, limit)
        exists = partial(held_by_any, tiers=self._tiers, counts_pending=False)
        found = find_stored(self._layout, Query(keys, len(keys.ids), limit, match), exists)
        if found.resume <= match.resume:
            return self.at(keys, [match.resume], take, held)
        # As in a load, the device gives its whole pages, and the tiers give the rest.
        is_enough = found.resume <= match.held
        device_end = found.resume if is_enough else page_start(match.held + 1)
        full = [each for each in found.full if each.start < found.resume and each.end > held]
        stored = nearest_sources(([] if is_enough else full) + found.checkpoint, self._tiers)
        assert stored is not None
        return self._export(found.resume, self._full_pages(keys, held, device_end), stored, take)

    def at(self, keys: TokenKeys, positions: Sequence[int], take: Take, held: int = 0) -> Export:
        """Those of the positions, in rising order, at which the device can resume."""
        lookup = partial(self._cache.lookup, keys.ids, keys.salt)
        positions = [at for at in positions if at and lookup(at).resume == at]
        pages: dict[RecordAddress, Ints] = {}
        for position in positions:
            pages |= self._full_pages(keys, held, position) | self._checkpoint(keys, position)
            held = max(held, position)
        return self._export(max(positions, default=0), pages, {}, take)

    def _export(
        self, position: int, pages: dict[RecordAddress, Ints], stored: Sources, take: Take
    ) -> Export:
        codec = self._codec
        size_bytes = sum(map(codec.total_bytes, [list(pages), *stored.values()]))
        if not (position and take(size_bytes)):
            return Export(codec)
        fence = codec.fence()
        copied: dict[RecordAddress, Bytes] = {}
        for batch in codec.batches(list(pages)):
            foreign = {address for address in batch if self._pool.is_foreign(pages[address])}
            copied |= codec.encode({address: pages[address] for address in batch}, foreign, fence)
        return Export(codec, position, size_bytes, copied, stored)

    def _full_pages(self, keys: TokenKeys, held: int, end: int) -> dict[RecordAddress, Ints]:
        if held >= end:
            return {}
        match = self._cache.lookup(keys.ids[:end], keys.salt)
        spans = self._cache.state.full_spans(path_to(match.last))
        addresses = keys.pages(FULL, page_start(held + 1), end)
        return {address: self._pool.cached_page(spans, address) for address in addresses}

    def _checkpoint(self, keys: TokenKeys, position: int) -> dict[RecordAddress, Ints]:
        """The first page of a window that was rebuilt begins with wrong tokens. Such a window is
        left out, and the other server rebuilds it too."""
        if not self._layout.has_checkpoints:
            return {}
        last = self._cache.lookup(keys.ids[:position], keys.salt).last
        node = self._cache.tree.cut(next(n for n in ancestry(last) if n.start < position), position)
        state = self._pool.open(self._cache.state.checkpoint_state(node), position)
        addresses = [keys.address(RECURRENT, position)] if self._layout.recurrent_bytes else []
        tail = keys.pages(WINDOW, self._layout.tail_start(position), position)
        addresses += tail if tail and self._pool.is_whole(state.page(tail[0])) else []
        pages = {address: state.page(address).copy() for address in addresses}
        self._pool.close(state)
        return pages
