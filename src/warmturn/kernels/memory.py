"""Large allocations of host memory."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 256 << 20


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):  # Linux only, and its kernel may lack them
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)


def reserve(size_bytes: int) -> NDArray[np.uint8]:
    """Zeroed memory, which the system supplies only as it is touched."""
    mapping = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    prefer_huge_pages(mapping)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]


def release_free_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc only
        trim(0)


class Slabs:
    """Lays allocations end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size_bytes: int) -> NDArray[np.uint8]:
        padded = size_bytes + -size_bytes % 128
        if padded > len(self._rest):
            self._rest = reserve(max(padded, _SLAB_BYTES))
        taken = self._rest[:size_bytes]
        self._rest = self._rest[padded:]
        return taken
