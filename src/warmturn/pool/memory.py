"""The pool's memory as pages, and each page as the payload of a record."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from warmturn.cache.keys import RecordAddress
from warmturn.cache.kv_format import SCALE_BYTES, KvFormat
from warmturn.cache.layout import StateClass
from warmturn.kernels.blocks import BlockMemory, HostCopy
from warmturn.kernels.kv import KV_DTYPES
from warmturn.kernels.step import PAGE_TOKENS, Bytes, Ints
from warmturn.pool.pages import Geometry

PageCopy = tuple[Ints, RecordAddress, Bytes]  # A page, its record's address, and the payload.


def _split_like(payload: Bytes, parts: list[Bytes]) -> list[Bytes]:
    """Consecutive views of a payload, with the shapes of those parts."""
    *pieces, _ = np.split(payload, np.cumsum([part.size for part in parts], dtype=np.intp))
    return [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]


class DeviceMemory:
    """Copies pages within the pool, and between it and payloads. The back end's `blocks` move the
    bytes, so a payload is the same on every device."""

    def __init__(self, blocks: BlockMemory, geometry: Geometry, kv_format: KvFormat):
        self.blocks = blocks
        self.tensor = blocks.tensor.view(KV_DTYPES[kv_format.dtype])
        self.prefers_batches = blocks.array is None
        self._geometry = geometry
        self._kv_format = kv_format

    def copy(self, sources: Ints, targets: Ints) -> None:
        self.blocks.copy(sources, targets)

    def zero(self, page: Ints) -> None:
        self.blocks.zero(page)

    def copy_tokens(self, source: Ints, target: Ints, count: int) -> None:
        """Copies the first `count` tokens of a page of window KV. It is rare, so it goes by way of
        the host."""
        ours, theirs = (
            HostCopy(page, np.empty(self._shape(StateClass.WINDOW), np.uint8))
            for page in (target, source)
        )
        fence = self.fence()
        self._gather([ours, theirs], [StateClass.WINDOW] * 2, fence)
        parts = (self._kv(each.data, StateClass.WINDOW, count) for each in (ours, theirs))
        for into, out_of in zip(*parts, strict=True):
            into[:] = out_of
        self._scatter([ours], [StateClass.WINDOW], fence)

    def fence(self) -> Any:
        return self.blocks.fence()

    # For any thread, on pages that nothing else writes to meanwhile.

    def buffer(self, size_bytes: int) -> Bytes:
        """Allocates host memory for a record. The host tier keeps it, so it is not pinned."""
        return np.empty(size_bytes, np.uint8)

    def read(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        self.read_batch([(page, address, payload)], self.fence())

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        self.write_batch([(page, address, payload)], self.fence())

    def read_batch(self, pages: Sequence[PageCopy], fence: Any) -> None:
        """Copies pages into payloads. Whatever else their blocks hold is left over from other
        requests, and is not copied."""
        copies = [self._host_copy(*each) for each in pages]
        self._gather(copies, [address.state_class for _, address, _ in pages], fence)
        for (_, address, payload), (_, data) in zip(pages, copies, strict=True):
            if self._is_partial(address):
                for packed, part in self._packed_parts(data, address, payload):
                    packed[:] = part
            if address.state_class is StateClass.RECURRENT:
                for block, used_bytes in zip(data, self._geometry.recurrent_used, strict=True):
                    block[used_bytes:] = 0
            else:  # A page of parts may end inside its last block.
                tokens = address.end - address.start
                payload[self._geometry.layout.size_bytes(address.state_class, tokens) :] = 0

    def write_batch(self, pages: Sequence[PageCopy], fence: Any) -> None:
        """Copies payloads into pages. The rest of a partial page is cleared."""
        copies = [self._host_copy(*each) for each in pages]
        for (_, address, payload), (_, data) in zip(pages, copies, strict=True):
            if self._is_partial(address):
                data[:] = 0
                for packed, part in self._packed_parts(data, address, payload):
                    part[:] = packed
        self._scatter(copies, [address.state_class for _, address, _ in pages], fence)

    def in_place(self, page: Ints, address: RecordAddress) -> list[Bytes] | None:
        array = self.blocks.array
        if array is None or not len(page) or self._is_partial(address):
            return None
        blocks = page.tolist()
        end = blocks[0] + len(blocks)
        if blocks == list(range(blocks[0], end)):
            return [array[blocks[0] : end].ravel()]
        runs: list[list[int]] = []
        for block in blocks:
            if runs and runs[-1][1] == block:
                runs[-1][1] += 1
            else:
                runs.append([block, block + 1])
        return [array[start:end].reshape(-1) for start, end in runs]

    # These two move whole pages, of the given classes. `ShardedMemory` overrides them.

    def _gather(self, copies: list[HostCopy], classes: list[StateClass], fence: Any) -> None:
        self.blocks.gather(copies, fence)

    def _scatter(self, copies: list[HostCopy], classes: list[StateClass], fence: Any) -> None:
        self.blocks.scatter(copies, fence)

    def _host_copy(self, page: Ints, address: RecordAddress, payload: Bytes) -> HostCopy:
        """The payload of a whole page is its blocks. A partial page needs room for them."""
        shape = self._shape(address.state_class)
        is_partial = self._is_partial(address)
        return HostCopy(page, np.empty(shape, np.uint8) if is_partial else payload.reshape(shape))

    def _shape(self, state_class: StateClass) -> tuple[int, int]:
        return self._geometry.page_blocks(state_class), self._geometry.block_bytes

    def _packed_parts(
        self, blocks: Bytes, address: RecordAddress, payload: Bytes
    ) -> list[tuple[Bytes, Bytes]]:
        """Each part of a partial page, as it is in the payload and as it is in the blocks."""
        parts = self._kv(blocks, address.state_class, address.end - address.start)
        return list(zip(_split_like(payload, parts), parts, strict=True))

    def _is_partial(self, address: RecordAddress) -> bool:
        return address.end % PAGE_TOKENS > 0 and address.state_class is not StateClass.RECURRENT

    def _kv(self, blocks: Bytes, state_class: StateClass, tokens: int) -> list[Bytes]:
        """Views of all that a page's first tokens have in its blocks, in a payload's order."""
        heads = self._geometry.heads
        if heads.full_parts or heads.window_parts:  # One class may have none, and empty pages.
            return self._views_of_parts(blocks, heads.parts(state_class), tokens)
        return self._views_of_heads(blocks, state_class, tokens)

    def _views_of_parts(self, blocks: Bytes, widths: tuple[int, ...], tokens: int) -> list[Bytes]:
        """Views of each part's values, and then of any scales of that part."""
        kv_format = self._kv_format
        scales = [SCALE_BYTES] * kv_format.is_quantised
        sizes = [size for width in widths for size in (width * kv_format.value_bytes, *scales)]
        page = blocks.reshape(-1)
        starts = accumulate((PAGE_TOKENS * size for size in sizes), initial=0)
        return [page[at : at + tokens * size] for at, size in zip(starts, sizes, strict=False)]

    def _views_of_heads(self, blocks: Bytes, state_class: StateClass, tokens: int) -> list[Bytes]:
        """Views of K as [head, dimension, token] and of any V as [head, token, dimension], and
        then of any scales of each, as [head, copy, token]."""
        shape = self._geometry.heads
        size = self._kv_format.value_bytes
        dim = shape.full_dim if state_class is StateClass.FULL else shape.window_dim
        halves = 1 if shape.is_latent else 2
        heads = blocks.reshape(-1, halves, PAGE_TOKENS * self._kv_format.size_bytes(dim))
        values, scales = np.split(heads, [PAGE_TOKENS * dim * size], axis=2)
        parts = [values[:, 0].reshape(-1, dim, PAGE_TOKENS * size)[:, :, : tokens * size]]
        if not shape.is_latent:
            parts.append(values[:, 1, : tokens * dim * size])
        if copies := self._kv_format.scales(dim):
            scales = scales.reshape(-1, halves, copies, PAGE_TOKENS * SCALE_BYTES)
            parts += [scales[:, half, :, : tokens * SCALE_BYTES] for half in range(halves)]
        return parts
