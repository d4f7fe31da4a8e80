"""DeepSeek V4's compressor, which pools groups of tokens into entries, token by token in float32.

A program takes one tile of columns. The state at a position depends only on the last two or three
groups, so a long chunk can be cut into segments of tokens, which run in parallel. `compress` takes
each chunk's first segment, and then skips to each place where the state is saved.
`compress_segments` takes the later segments, and starts each from an empty state a few groups
early. Nothing is added across lanes, so both kernels give the same bits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, cells, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.metadata import (
    CHUNK_COUNT,
    FIRST_ROW,
    POSITION,
    RECURRENT_TABLE,
    ROWS,
    SAVE_COUNT,
    SAVES,
    STORE_AT,
    STORED_AT,
    StepMetadata,
    header_of,
)
from warmturn.kernels.gpu.recurrent import State, note_at, state_of, tile_in

_LEAST_SEGMENT = 32
_WARP_COLUMNS = 64


class Compressor(NamedTuple):
    """A `Compress` as a kernel's argument."""

    out: Rows
    x: Rows  # The op's `values`. That name is taken in Triton's tuples.
    gates: Rows
    bias: Tensor
    rate: tl.constexpr
    groups: tl.constexpr  # that a token goes to
    segment: tl.constexpr  # In tokens. Later in a chunk, the state depends on that chunk alone.


@lower_op.register
def _compress(op: ops.Compress, context: LaunchContext) -> Iterator[Launch]:
    groups = op.values.width // op.out.width
    segment = max(_LEAST_SEGMENT, (groups + 1) * op.rate)
    compressor = Compressor(
        context.rows(op.out),
        context.rows(op.values),
        context.rows(op.gates),
        context.vectors[op.bias],
        *map(tl.constexpr, (op.rate, groups, segment)),
    )
    arguments = {"op": compressor, "state": state_of(op.state, context), "step": context.step}
    tiles = len(op.state.offsets)
    warps = max(1, op.state.columns // _WARP_COLUMNS)
    yield Launch(compress, (tiles, context.bucket.chunks), arguments, warps)
    if later := (context.bucket.rows - 1) // segment:
        yield Launch(compress_segments, (tiles, later), arguments, warps)


@triton.jit
def compress(op: Compressor, state: State, step: StepMetadata) -> None:
    """A note is a token's value and its biased gate, for the open group and for any next one."""
    if tl.program_id(1) < tl.load(step.data + CHUNK_COUNT):
        header = header_of(step, tl.program_id(1))
        tile = tl.program_id(0)
        columns = tl.arange(0, state.columns)
        position = tl.load(header + POSITION)
        store_at = tl.load(header + STORE_AT)
        segment_end = position + op.segment
        at = tl.load(header + STORED_AT)
        stored = tile_in(state, step.data + tl.load(header + RECURRENT_TABLE), tile) + columns
        sums = _load_rows(stored, at > 0, state.rows, state.columns)
        saves = step.data + tl.load(header + SAVES)
        for save in range(tl.load(header + SAVE_COUNT)):
            save_at = tl.load(saves + 2 * save)
            for noted in range(at, tl.minimum(save_at, position)):
                note = note_at(state, header, tile, noted) + columns
                inputs = _load_rows(note, noted >= 0, 2 * op.groups, state.columns)
                sums = _pooled(op, sums, inputs, noted)
            tl.debug_barrier()  # Other threads have yet to load the state, or a note.
            at = tl.maximum(at, tl.minimum(save_at, position))
            until = tl.maximum(at, tl.minimum(save_at, segment_end))
            sums = _walk(op, state, header, sums, (at, until), store_at, True)
            at = until
            # No token that needs a note is skipped.
            origin = _origin(op, tl.minimum(save_at, store_at))
            if origin > at:
                sums = _no_rows(state.rows, state.columns)
                at = origin
            sums = _walk(op, state, header, sums, (at, save_at), store_at, False)
            at = save_at
            table = tl.load(saves + 2 * save + 1)
            if table >= 0:
                _store_rows(tile_in(state, step.data + table, tile) + columns, sums)


@triton.jit
def compress_segments(op: Compressor, state: State, step: StepMetadata) -> None:
    """A program takes one segment of the step's rows. Only the chunk that has the segment's first
    row needs it, since a chunk that begins later is still within its own first segment."""
    row = (tl.program_id(1) + 1) * op.segment
    if row < row_count(op.out):
        header = header_of(step, tl.load(step.chunks + row))
        position = tl.load(header + POSITION)
        first = tl.maximum(tl.load(step.positions + row), position + op.segment)
        end = tl.load(step.positions + row) + op.segment
        end = tl.minimum(end, position + tl.load(header + ROWS))
        if first < end:
            sums = _no_rows(state.rows, state.columns)
            sums = _walk(op, state, header, sums, (_origin(op, first), first), None, False)
            _walk(op, state, header, sums, (first, end), None, True)


@triton.jit
def _origin(op: Compressor, position: tl.tensor) -> tl.tensor:
    """The earliest token on which the state at a position depends."""
    return (position // op.rate - op.groups) * op.rate


@triton.jit
def _walk(
    op: Compressor,
    state: State,
    header: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    first_noted: tl.tensor,
    WRITES: tl.constexpr,
) -> tl.tensor:
    """Pools a range of a chunk's tokens. If it `WRITES`, they get their rows of `out`. Tokens from
    `first_noted` on also leave a note in the ring."""
    within = tl.arange(0, state.columns)
    columns = tl.program_id(0) * state.columns + within
    row_of_0 = tl.load(header + FIRST_ROW) - tl.load(header + POSITION)
    for token in tl.range(tokens[0], tokens[1], num_stages=3):
        row = row_of_0 + token
        bias = op.bias + token % op.rate * op.gates.width
        inputs: tl.tensor = ()
        for group in tl.static_range(op.groups):  # The open group is last in a token's columns.
            own = (op.groups - 1 - group) * op.out.width + columns
            gate = tl.load(cells(op.gates, row, own)) + tl.load(bias + own)
            inputs += (tl.load(cells(op.x, row, own)), gate)
        sums = _pooled(op, sums, inputs, token)
        if WRITES:
            tl.store(cells(op.out, row, columns), sums[0])
        if first_noted is not None:  # noqa: SIM102 (It is decided as the kernel is compiled.)
            if token >= first_noted:
                _store_rows(note_at(state, header, tl.program_id(0), token) + within, inputs)
    return sums


@triton.jit
def _pooled(op: Compressor, sums: tl.tensor, inputs: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The rows of the state after the token at that position."""
    pooled: tl.tensor = (sums[0],)
    for group in tl.static_range(op.groups):
        value = inputs[2 * group]
        gate = inputs[2 * group + 1]
        mass = sums[3 * group + 2]
        earlier = tl.where(mass == 0, gate, sums[3 * group + 1])
        top = tl.maximum(earlier, gate)
        kept = tl.exp(earlier - top)
        weight = tl.exp(gate - top)
        pooled += (top, mass * kept + weight, sums[3 * group + 3] * kept + weight * value)
    if (position + 1) % op.rate == 0:
        ended: tl.tensor = (pooled[3] / pooled[2],)
        for row in tl.static_range(4, 1 + 3 * op.groups):
            ended += (pooled[row],)
        pooled = ended + _no_rows(3, sums[0].shape[0])
    return pooled


@triton.jit
def _no_rows(COUNT: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    rows: tl.tensor = ()
    for _ in tl.static_range(COUNT):
        rows += (tl.full((COLUMNS,), 0.0, tl.float32),)
    return rows


@triton.jit
def _load_rows(
    first: tl.tensor, is_there: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    rows: tl.tensor = ()
    for row in tl.static_range(COUNT):
        rows += (tl.load(first + row * COLUMNS, is_there, other=0.0),)
    return rows


@triton.jit
def _store_rows(first: tl.tensor, rows: tl.tensor) -> None:
    for row in tl.static_range(len(rows)):
        tl.store(first + row * first.shape[0], rows[row])
