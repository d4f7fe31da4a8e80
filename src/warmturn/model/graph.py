"""Records a model's ops, and lays its state out in pool blocks."""

import math
from collections import Counter

from warmturn.errors import SetupError
from warmturn.kernels.ops import Op, Tiles
from warmturn.model.weights import Weights


class Graph:
    def __init__(self, weights: Weights, block_bytes: int, windows: list[int]):
        """`windows` has each attention layer's window, or 0 for full attention."""
        self.weights = weights
        self.ops: list[Op] = []
        self.block_bytes = block_bytes
        self.recurrent_bytes = 0  # the state itself
        self.recurrent_end = 0  # with the gaps at the ends of blocks
        self.recurrent_used: Counter[int] = Counter()  # bytes, by block
        self._layers = Counter(windows)
        self._taken: Counter[int] = Counter()

    def add(self, op: Op) -> None:
        self.ops.append(op)

    def add_once(self, op: Op) -> None:
        if op not in self.ops:
            self.add(op)

    def kv_layer(self, window: int) -> tuple[int, int]:
        """The next layer number in the class, and how many layers the class has."""
        self._taken[window] += 1
        return self._taken[window] - 1, self._layers[window]

    def state(self, rows: int, width: int, tile_columns: int) -> Tiles:
        """Room for [rows, width] floats, in tiles whose width divides `tile_columns`."""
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
        return Tiles(tuple(offsets), rows, columns)
