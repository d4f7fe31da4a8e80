"""A step's description, as one array of int32 that is copied to the device before the step runs.

The array has the step's counts, then a header for each chunk, and then whatever the headers point
to, by its index in the array. Kernels read every length from it, so one graph serves all steps that
fit its grids.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels.step import PAGE_TOKENS, Capacity, Chunk, Ints

SPAN_TOKENS = 256  # Attention's softmax is computed for each such span of positions, and merged.
_MOST_SPLIT_TOKENS = 32  # A longer chunk has enough queries to fill the device.

# The counts. They are 16 bytes apart, because Triton compiles anew for another alignment.
ROW_COUNT = 0
OUTPUT_COUNT = 4
CHUNK_COUNT = tl.constexpr(8)
_HEADERS = tl.constexpr(16)

# The fields of a chunk's header.
FIRST_ROW = tl.constexpr(0)
ROWS = tl.constexpr(1)
POSITION = tl.constexpr(2)
_FIRST_OUTPUT = tl.constexpr(3)
_OUTPUTS = tl.constexpr(4)
_TOKENS = tl.constexpr(5)
FULL_TABLE = tl.constexpr(6)  # Where its page 0 begins, or would if it still had that page.
WINDOW_TABLE = tl.constexpr(7)
RECURRENT_TABLE = tl.constexpr(8)
REPLAYS = tl.constexpr(9)  # As in `Chunk`. The next three are as in its `Ring`.
RING = tl.constexpr(10)
STORED_AT = tl.constexpr(11)  # The position of the pool's recurrent state before the step,
STORE_AT = tl.constexpr(12)  # and after it.
SAVES = tl.constexpr(13)  # Pairs, in order, of a position and the table that gets the state there.
SAVE_COUNT = tl.constexpr(14)  # The last pair is the chunk's end, with the table -1.
FIRST_PARTIAL = tl.constexpr(15)  # Its first slot among attention's partial results, or -1.
WRITES_WINDOW = tl.constexpr(16)  # These two are as in `Chunk`.
ANCHOR = tl.constexpr(17)
_FIELDS = tl.constexpr(18)


class StepMetadata(NamedTuple):
    """The description on the device, and what `expand` derives from it for each row."""

    data: Tensor
    tokens: Tensor
    positions: Tensor
    chunks: Tensor
    output_rows: Tensor


def most_entries(capacity: Capacity, pool_blocks: int) -> int:
    """The length of the largest step's description. Any token may be followed by a snapshot."""
    full_pages = capacity.context // PAGE_TOKENS + 2
    window_pages = (capacity.window + capacity.rows) // PAGE_TOKENS + 2
    tables = min(full_pages * capacity.full_blocks + capacity.recurrent_blocks, pool_blocks)
    tables += window_pages * capacity.window_blocks  # A rebuild lists one page many times.
    for_each_chunk = _FIELDS.value + 4 + tables
    snapshots = min(capacity.rows * capacity.recurrent_blocks, pool_blocks)
    return int(_HEADERS.value + capacity.chunks * for_each_chunk + 3 * capacity.rows + snapshots)


def spans_in(tokens: int) -> int:
    return -(-tokens // SPAN_TOKENS)


def describe(chunks: list[Chunk], window: int, partial_slots: int, into: Ints) -> int:
    """Writes a step's description, and returns its length. `window` is that of the model."""
    end = _HEADERS.value + len(chunks) * _FIELDS.value

    def append(values: Ints) -> int:
        nonlocal end
        start = end
        end += values.size
        into[start:end] = values.reshape(-1)
        return int(start)

    headers: list[int] = []
    row = 0
    output = 0
    for chunk, first_partial in zip(chunks, _first_partials(chunks, partial_slots), strict=True):
        tables = chunk.tables
        pages = -(-chunk.end // PAGE_TOKENS)
        first_seen = max(0, min(chunk.position, chunk.anchor) - window + 1)
        first_page = first_seen // PAGE_TOKENS if window else pages
        full = append(tables.full[:pages])
        sliding = append(tables.window[first_page:pages]) - first_page * tables.window.shape[1]
        recurrent = append(tables.recurrent)
        stored_at, store_at = chunk.stored
        saves = [(at, append(blocks)) for at, blocks in chunk.snapshots.items()]
        if store_at > stored_at:
            saves.append((store_at, recurrent))
        saves = [*sorted(saves), (chunk.end, -1)]
        headers += (row, len(chunk.tokens), chunk.position, output, chunk.outputs)
        headers += (append(chunk.tokens), full, sliding, recurrent, chunk.replays)
        headers += (chunk.ring.number if chunk.ring else 0, stored_at, store_at)
        headers += (append(np.array(saves, np.int32)), len(saves), first_partial)
        headers += (chunk.writes_window, chunk.anchor)
        row += len(chunk.tokens)
        output += chunk.outputs
    into[[ROW_COUNT, OUTPUT_COUNT, CHUNK_COUNT.value]] = row, output, len(chunks)
    into[_HEADERS.value :][: len(headers)] = headers
    return int(end)


def _first_partials(chunks: list[Chunk], slots: int) -> list[int]:
    """Chooses the chunks whose spans are shared among programs: the deepest short ones that fit.
    Each takes a slot for each of its tokens and spans. The choice changes no result."""
    firsts = [-1] * len(chunks)
    used = 0
    for index in sorted(range(len(chunks)), key=lambda each: -chunks[each].position):
        count = len(chunks[index].tokens)
        spans = spans_in(chunks[index].end)
        if spans > 1 and count <= _MOST_SPLIT_TOKENS and used + count * spans <= slots:
            firsts[index] = used
            used += count * spans
    return firsts


@triton.jit
def header_of(step: StepMetadata, chunk: tl.tensor) -> tl.tensor:
    """A pointer to that chunk's header."""
    return step.data + _HEADERS + chunk * _FIELDS


@triton.jit
def expand(step: StepMetadata, sampled: tl.tensor, TILE: tl.constexpr) -> None:
    """Gives each row its token, position and chunk. The token -1 - i stands for `sampled[i]`, which
    the step before this one chose and the host has yet to see."""
    chunk = tl.program_id(0)
    if chunk < tl.load(step.data + CHUNK_COUNT):
        header = header_of(step, chunk)
        count = tl.load(header + ROWS)
        first_with_output = count - tl.load(header + _OUTPUTS)
        for start in range(0, count, TILE):
            index = start + tl.arange(0, TILE)
            is_row = index < count
            rows = tl.load(header + FIRST_ROW) + index
            tokens = tl.load(step.data + tl.load(header + _TOKENS) + index, is_row, other=0)
            tokens = tl.load(sampled - 1 - tokens, tokens < 0, other=tokens)
            tl.store(step.tokens + rows, tokens, is_row)
            tl.store(step.positions + rows, tl.load(header + POSITION) + index, is_row)
            tl.store(step.chunks + rows, chunk, is_row)
            outputs = tl.load(header + _FIRST_OUTPUT) + index - first_with_output
            tl.store(step.output_rows + outputs, rows, is_row & (index >= first_with_output))
