"""Allocation of pages from equal blocks, with reference counts.

A page is a row of block numbers, and its first block carries its counts. Pages of different classes
have different numbers of blocks, so one budget serves all and nothing fragments. Every method
takes a table of distinct pages, as [page, block].
"""

import numpy as np
from numpy.typing import NDArray

from warmturn.kernels.step import Ints


class StaleHandleError(RuntimeError):
    """A page was used after it was freed. This is always a bug."""


def first_blocks(table: Ints) -> NDArray[np.intp]:
    """The block that stands for each page, as an index. A class without state has none."""
    return table[:, :1].astype(np.intp).ravel()


class BlockAllocator:
    """A free list of blocks, with each page's references, pins and generation."""

    def __init__(self, count: int):
        self.count = count
        self.free = count
        self.pinned = 0  # blocks that running requests refer to
        self._stack = np.arange(count, dtype=np.int32)[::-1].copy()  # the first `free` are free
        self._references = np.zeros(count, np.int32)
        self._pins = np.zeros(count, np.int32)
        self._generations = np.zeros(count, np.int32)

    def allocate(self, pages: int, width: int) -> Ints:
        """New pages, with no reference yet."""
        if pages * width > self.free:
            raise RuntimeError("pages were allocated without making room")
        self.free -= pages * width
        return self._stack[self.free : self.free + pages * width][::-1].reshape(pages, width).copy()

    def refer(self, table: Ints, pin: bool = False) -> None:
        """Adds a reference to each page. A pinned page is in use, and cannot be evicted."""
        heads = first_blocks(table)
        self._references[heads] += 1
        if pin:
            pins = self._pins[heads]
            self.pinned += (len(pins) - int(np.count_nonzero(pins))) * table.shape[1]
            self._pins[heads] = pins + 1

    def release(self, table: Ints, pin: bool = False) -> int:
        """Takes a reference from each page, and returns how many blocks that has freed."""
        if not table.size:
            return 0
        heads = first_blocks(table)
        if pin:
            pins = self._pins[heads] = self._pins[heads] - 1
            self.pinned -= (len(pins) - int(np.count_nonzero(pins))) * table.shape[1]
        left = self._references[heads] - 1
        if (fewest := left.min()) < 0:
            raise StaleHandleError("a free page was released")
        self._references[heads] = left
        if fewest:
            return 0
        self._reclaim(freed := table[left == 0])
        return int(freed.size)

    def is_shared(self, page: Ints) -> bool:
        return bool(page.size and self._references[page[0]] > 1)

    def generations(self, table: Ints) -> Ints:
        """How often each page's first block has been freed."""
        return self._generations[first_blocks(table)]

    def check(self, table: Ints, generations: Ints) -> None:
        if self.generations(table).tobytes() != generations.tobytes():
            raise StaleHandleError("a page was freed while a handle referred to it")

    def _reclaim(self, table: Ints) -> None:
        self._generations[table[:, 0]] += 1
        self._stack[self.free : self.free + table.size] = table.ravel()[::-1]
        self.free += table.size
