"""Searches in one row of logits, by one program, without sorting it.

A token's mass is its weight in fixed point. Sums of masses are exact, so every pass over a row
agrees with every other, in whatever order the device adds.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)  # It is the least finite float32.
UNIT_MASS = tl.constexpr(2.0**40)  # The likeliest token has this mass.
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def weight_of(values: tl.tensor, softmax: tl.tensor) -> tl.tensor:
    """`softmax` is the row's largest value, its temperature, and the least weight that counts."""
    peak, temperature, least = softmax
    weights = tl.exp((values - peak) / temperature)
    return tl.where(weights >= least, weights, 0.0)


@triton.jit
def mass_of(values: tl.tensor, softmax: tl.tensor) -> tl.tensor:
    return (weight_of(values, softmax) * UNIT_MASS).to(tl.int64)


@triton.jit
def split(
    row: tl.tensor, count: tl.tensor, at: tl.tensor, softmax: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Returns the mass of the values from `at` up, the least of those, and the largest of the rest.
    If `softmax` is None, each value has a mass of 1."""
    masses = tl.full((TILE,), 0, tl.int64)
    least = tl.full((TILE,), _INFINITY, tl.float32)
    largest = tl.full((TILE,), -_INFINITY, tl.float32)
    for start in range(0, count, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(row + columns, columns < count, other=-_INFINITY)
        is_above = values >= at
        if softmax is None:
            masses += is_above.to(tl.int64)
        else:
            masses += tl.where(is_above, mass_of(values, softmax), 0)
        least = tl.where(is_above, tl.minimum(least, values), least)
        largest = tl.where(is_above, largest, tl.maximum(largest, values))
    return tl.sum(masses, 0), tl.min(least, 0), tl.max(largest, 0)


@triton.jit
def threshold(
    row: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    needed: tl.tensor,
    softmax: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the largest value from which up there is that much mass, or else `LOWEST`, and the
    mass above that value. It bisects, and moves each bound on to a value that the row has."""
    low = tl.full((), LOWEST, tl.float32)
    high = peak
    above = tl.full((), 0, tl.int64)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        mass, least, largest = split(
            row, count, tl.where(middle > low, middle, high), softmax, TILE
        )
        low = tl.where(mass >= needed, least, low)
        high = tl.where(mass >= needed, high, largest)
        above = tl.where(mass >= needed, above, mass)
    return low, above


@triton.jit
def bound_of_largest(
    row: tl.tensor, count: tl.tensor, wanted: tl.tensor, maxima: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """A lower bound on the `wanted`-th largest value: the `wanted`-th largest of the lanes' maxima.
    `maxima` is room for a tile."""
    largest = tl.full((TILE,), -_INFINITY, tl.float32)
    for start in range(0, count, TILE):
        columns = start + tl.arange(0, TILE)
        largest = tl.maximum(largest, tl.load(row + columns, columns < count, other=-_INFINITY))
    tl.store(maxima + tl.arange(0, TILE), largest)
    tl.debug_barrier()
    bound, _ = threshold(maxima, TILE, tl.max(largest, 0), wanted, None, TILE)
    return tl.where(bound > LOWEST, bound, -_INFINITY)


@triton.jit
def compact(
    row: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    kept: tl.tensor,
    kept_columns: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Lists the values from `bound` up, in order, and returns how many. `kept` may be `row`."""
    length = tl.full((), 0, tl.int32)
    for start in range(0, count, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(row + columns, columns < count, other=0.0)
        is_kept = (values >= bound) & (columns < count)
        places = length + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.debug_barrier()  # Other threads have yet to load this tile.
        tl.store(kept + places, values, is_kept)
        tl.store(kept_columns + places, columns, is_kept)
        length += tl.sum(is_kept.to(tl.int32), 0)
    tl.debug_barrier()
    return length


@triton.jit
def next_largest(
    row: tl.tensor, count: tl.tensor, last: tl.tensor, last_column: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The value and column that follow those, from the largest down and from left to right."""
    largest = tl.full((TILE,), -_INFINITY, tl.float32)
    best = tl.full((TILE,), -1, tl.int32)
    for start in range(0, count, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(row + columns, columns < count, other=0.0)
        follows = (values < last) | ((values == last) & (columns > last_column))
        is_better = follows & (columns < count) & ((values > largest) | (best < 0))
        largest = tl.where(is_better, values, largest)
        best = tl.where(is_better, columns, best)
    peak = tl.max(largest, 0)
    return peak, tl.min(tl.where((largest == peak) & (best >= 0), best, count - 1), 0)


@triton.jit
def pick(
    row: tl.tensor,
    count: tl.tensor,
    skipped: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    softmax: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The column at which the mass of the values from `low` to `high` first exceeds `skipped`."""
    chosen = tl.full((), 0, tl.int32)
    for start in range(0, count, TILE):
        if skipped >= 0:
            columns = start + tl.arange(0, TILE)
            values = tl.load(row + columns, columns < count, other=-_INFINITY)
            masses = tl.where((values >= low) & (values <= high), mass_of(values, softmax), 0)
            mass = tl.sum(masses, 0)
            if mass > skipped:
                chosen = tl.min(tl.where(tl.cumsum(masses, 0) > skipped, columns, count - 1), 0)
            skipped -= mass
    return chosen
