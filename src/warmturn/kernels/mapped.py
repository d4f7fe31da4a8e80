"""Matrices that the native kernels read from a mapped file, and not from their own memory."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128

from warmturn.kernels.memory import prefer_huge_pages
from warmturn.kernels.ops import Matrix
from warmturn.kernels.packing import PackedMatrix, pack
from warmturn.kernels.step import Bytes
from warmturn.kernels.weight_cache import FileAllocator, WeightCache

_ADDRESSES = ("data", "levels", "order")  # The index has offsets in the file in their place.


@dataclass(frozen=True)
class MappedWeights:
    """The matrices that are offloaded, and where their file is kept. A GPU needs no file."""

    layers: tuple[tuple[Matrix, ...], ...]  # Each offloaded layer's matrices.
    size_bytes: int  # It leaves out padding.
    identity: str  # It changes whenever the matrices' values do.
    cache: WeightCache
    prefetch_step: int  # How many of those layers ahead they are read, or 0 for `uva`.

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for layer in self.layers for matrix in layer]

    def load(
        self, functions: ctypes.CDLL, rounds_inputs: bool
    ) -> tuple[Bytes, dict[Matrix, PackedMatrix]]:
        """Returns the file's memory, which must be kept, and each matrix within it."""

        def fill(allocator: FileAllocator) -> list[dict[str, int]]:
            index = []
            for matrix in self.matrices:
                packed = pack(functions, matrix, allocator.take, rounds_inputs)
                entry = {name: getattr(packed, name) for name, *_ in packed._fields_}
                for name in _ADDRESSES:
                    if address := entry.pop(name):
                        entry[name] = allocator.offset_of(address)
                index.append(entry)
                allocator.flush()
            return index

        # Each build of the kernels may pack in its own way.
        key = xxh3_128(Path(functions._name).read_bytes())
        key.update(f"{self.identity} {rounds_inputs}".encode())
        file = self.cache.open(key.hexdigest(), self.size_bytes, fill)
        if self.prefetch_step:
            prefer_huge_pages(file.mapping)
        start = file.memory.ctypes.data
        packed = {}
        for matrix, entry in zip(self.matrices, file.index, strict=True):
            addresses = {name: start + entry[name] for name in _ADDRESSES if name in entry}
            packed[matrix] = PackedMatrix(**entry | addresses)
        return file.memory, packed
