"""Records a model's ops, and lays its state out in pool blocks."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from warmturn.cache.kv_format import KvFormat
from warmturn.errors import SetupError
from warmturn.kernels.ops import Matmul, Op, Part, Store, Tiles, Vector, View
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.model.weights import Weights


@dataclass(frozen=True)
class Entries:
    """What a layer with sparse attention keeps in one `Part`: an entry for every `rate` tokens."""

    width: int
    rate: int = 1
    window: int = 0
    first: int = 0  # the first position that later ones see

    @property
    def slice_width(self) -> int:
        return -(-self.width // self.rate)


class Graph:
    """Collects the ops of a forward pass as its layers record them, and lays out their state."""

    def __init__(self, weights: Weights, block_bytes: int, kv_format: KvFormat):
        self.weights = weights
        self.block_bytes = block_bytes
        self.kv_format = kv_format
        self.ops: list[Op] = []
        self.given: View | None = None
        self.recurrent_bytes = 0  # the state itself
        self.recurrent_end = 0  # with the gaps at the ends of blocks
        self.recurrent_used: Counter[int] = Counter()  # bytes, by block
        self.ring_floats = 0
        self._page_bytes: Counter[int] = Counter()  # by window, which is 0 for full attention

    def add(self, op: Op) -> None:
        if isinstance(op, Matmul) and op.weight.pieces:
            self.ops += _product_for_each_piece(op)
        else:
            self.ops.append(op)

    def add_once(self, op: Op) -> None:
        if op not in self.ops:
            self.add(op)

    def kv_offset(self, window: int, elements: int, is_new: bool = True) -> int:
        """Where in a page a layer with that many elements for each token lies: after the last of
        its class, or else just where that one does."""
        size_bytes = PAGE_TOKENS * self.kv_format.size_bytes(elements)
        self._page_bytes[window] += size_bytes * is_new
        return self._page_bytes[window] - size_bytes

    def store(self, x: View, entries: Entries) -> Part:
        """Adds a part to the end of the full or the window page, and records storing x in it."""
        offset = self._page_bytes[entries.window]
        self._page_bytes[entries.window] += PAGE_TOKENS * self.kv_format.slice_bytes(
            entries.slice_width
        )
        widths = entries.width, entries.slice_width
        part = Part(offset, *widths, entries.rate, entries.window, entries.first)
        self.add(Store(x, part))
        return part

    def state(
        self, rows: int, width: int, tile_columns: int, noted: int = 0, noted_rows: int = 1
    ) -> Tiles:
        """Room for [rows, width] floats, in tiles whose width divides `tile_columns`. In a ring,
        each tile notes `noted_rows` rows and `noted` more floats for each token."""
        columns = math.gcd(width, tile_columns)
        while 4 * rows * columns > self.block_bytes:
            if columns % 2:
                raise SetupError(f"a recurrent state of {rows} rows does not fit a pool block")
            columns //= 2
        tile_bytes, offsets = 4 * rows * columns, []
        for _ in range(width // columns):
            if -self.recurrent_end % self.block_bytes < tile_bytes:
                self.recurrent_end += -self.recurrent_end % self.block_bytes
            offsets.append(self.recurrent_end)
            self.recurrent_used[self.recurrent_end // self.block_bytes] += tile_bytes
            self.recurrent_end += tile_bytes
        self.recurrent_bytes += 4 * rows * width
        tiles = Tiles(tuple(offsets), rows, columns, self.ring_floats, noted_rows * columns + noted)
        self.ring_floats += len(offsets) * tiles.note_floats
        return tiles


def _product_for_each_piece(op: Matmul) -> Iterator[Matmul]:
    def own_bias(bias: Vector, out: View) -> Vector:
        start = out.start - op.out.start
        return Vector(
            lambda: bias.read().view(-1, op.weight.rows)[:, start : start + out.width].flatten()
        )

    pieces = op.weight.pieces
    for piece, out in zip(pieces, op.out.split(*(each.rows for each in pieces)), strict=True):
        yield replace(op, out=out, weight=piece, bias=own_bias(op.bias, out) if op.bias else None)
