"""The ops with recurrent state: the causal convolution, and the scan of Gated DeltaNet, KDA and
Mamba-2. A program takes some columns of the state through one chunk.

The scan goes token by token in float32, so a checkpoint can follow any token. For each token past
`STORE_AT`, both ops note in the chunk's ring what a later step needs to apply that token again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, cells, read
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.metadata import (
    CHUNK_COUNT,
    FIRST_ROW,
    POSITION,
    RECURRENT_TABLE,
    RING,
    ROWS,
    SAVE_COUNT,
    SAVES,
    STORE_AT,
    STORED_AT,
    StepMetadata,
    header_of,
)
from warmturn.kernels.gpu.rowwise import sigmoid

_CONV_COLUMNS = 64
_CONV_TOKENS = 16
_CELLS_FOR_A_WARP = 1024


class State(NamedTuple):
    """One op's `Tiles` as a kernel's argument. Sizes and offsets count floats."""

    pool: Tensor
    offsets: Tensor  # of each tile, from the start of a sequence's state
    rings: Tensor  # from this op's first note on
    ring_size: int
    block_size: tl.constexpr
    rows: tl.constexpr
    columns: tl.constexpr
    slots: tl.constexpr
    note_size: tl.constexpr


def state_of(tiles: ops.Tiles, context: LaunchContext) -> State:
    pool = context.pool.view(torch.float32)
    slots = context.bucket.ring_slots
    sizes = (pool.shape[1], tiles.rows, tiles.columns, slots, tiles.note_floats)
    rings = context.rings[:, tiles.ring_offset * slots :]
    return State(
        pool, context.tile_offsets[tiles], rings, rings.stride(0), *map(tl.constexpr, sizes)
    )


@triton.jit
def tile_in(state: State, table: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """A pointer to a tile, in the blocks that `table` lists."""
    offset = tl.load(state.offsets + tile)
    block = tl.load(table + offset // state.block_size)
    return state.pool + block.to(tl.int64) * state.block_size + offset % state.block_size


@triton.jit
def note_at(state: State, header: tl.tensor, tile: tl.tensor, position: tl.tensor) -> tl.tensor:
    ring = state.rings + tl.load(header + RING).to(tl.int64) * state.ring_size
    return ring + (tile * state.slots + position % state.slots) * state.note_size


@lower_op.register
def _conv(op: ops.Conv, context: LaunchContext) -> Iterator[Launch]:
    columns = min(op.state.columns, _CONV_COLUMNS)
    arguments = {
        "x": context.rows(op.x),
        "weight": context.vector(op.weight),
        "bias": context.vector(op.bias),
        "state": state_of(op.state, context),
        "step": context.step,
        "HAS_SILU": op.silu,
        "KEPT": triton.next_power_of_2(op.state.rows),
        "SLOTS": triton.next_power_of_2(context.bucket.ring_slots),
        "TOKENS": _CONV_TOKENS,
        "COLUMNS": columns,
    }
    yield Launch(
        conv, (op.x.width // columns, context.bucket.chunks), arguments, warps=8, avoids_spills=True
    )


@triton.jit
def conv(
    x: Rows,
    weight: tl.tensor,
    bias: tl.tensor,
    state: State,
    step: StepMetadata,
    HAS_SILU: tl.constexpr,
    KEPT: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The state is the last few inputs, and a note is one input. The outputs replace the inputs, so
    it works from the last token to the first, and changes the state and the ring only then."""
    if tl.program_id(1) < tl.load(step.data + CHUNK_COUNT):
        header = header_of(step, tl.program_id(1))
        position = tl.load(header + POSITION)
        count = tl.load(header + ROWS)
        store_at = tl.load(header + STORE_AT)
        own_table = tl.load(header + RECURRENT_TABLE)
        tile = tl.program_id(0) * COLUMNS // state.columns
        channels = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        columns = channels % state.columns
        stored = tile_in(state, step.data + own_table, tile) + columns
        source = (header, tile, channels, stored)

        kept = tl.arange(0, KEPT)[:, None]
        is_kept = kept < state.rows
        saves = step.data + tl.load(header + SAVES)
        for save in range(tl.load(header + SAVE_COUNT) - 1):
            table = tl.load(saves + 2 * save + 1)
            if table != own_table:
                inputs = _inputs(
                    x, state, source, tl.load(saves + 2 * save) - state.rows + kept, is_kept
                )
                snapshot = tile_in(state, step.data + table, tile) + columns
                tl.store(snapshot + kept * state.columns, inputs, is_kept)
        next_state = _inputs(x, state, source, store_at - state.rows + kept, is_kept)
        noted = tl.maximum(store_at, position) + tl.arange(0, SLOTS)[:, None]
        is_noted = noted < position + count
        notes = _inputs(x, state, source, noted, is_noted)

        for done in range(0, count, TOKENS):
            tokens = count - done - TOKENS + tl.arange(0, TOKENS)[:, None]
            total = tl.full((TOKENS, COLUMNS), 0.0, tl.float32)
            if bias is not None:
                total += tl.load(bias + channels)
            for tap in tl.static_range(state.rows + 1):
                taken = _inputs(x, state, source, position + tokens - state.rows + tap, tokens >= 0)
                total += taken * tl.load(weight + tap * x.width + channels)
            if HAS_SILU:
                total *= sigmoid(total)
            tl.debug_barrier()  # Other threads have yet to load these rows.
            tl.store(cells(x, tl.load(header + FIRST_ROW) + tokens, channels), total, tokens >= 0)
        tl.debug_barrier()
        tl.store(stored + kept * state.columns, next_state, is_kept)
        tl.store(note_at(state, header, tile, noted) + columns, notes, is_noted)


@triton.jit
def _inputs(
    x: Rows, state: State, source: tl.tensor, positions: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The convolution's inputs at those positions, from the step, the ring or the stored state."""
    header, tile, channels, stored = source
    stored_at = tl.load(header + STORED_AT)
    tokens = positions - tl.load(header + POSITION)
    in_ring = note_at(state, header, tile, positions) + channels % state.columns
    in_state = stored + (positions - stored_at + state.rows) * state.columns
    is_earlier = mask & (tokens < 0) & (positions >= 0)
    inputs = tl.load(in_state, is_earlier & (positions < stored_at), other=0.0)
    inputs = tl.load(in_ring, is_earlier & (positions >= stored_at), other=inputs)
    in_step = cells(x, tl.load(header + FIRST_ROW) + tokens, channels)
    return tl.load(in_step, mask & (tokens >= 0), other=inputs)


@lower_op.register
def _scan(op: ops.Scan, context: LaunchContext) -> Iterator[Launch]:
    heads = op.strength.width
    depth = triton.next_power_of_2(op.state.rows)
    views = ("out", "q", "k", "v", "decay", "strength")
    arguments = {name: context.rows(getattr(op, name)) for name in views} | {
        "skip": context.vector(op.skip),
        "state": state_of(op.state, context),
        "step": context.step,
        "IS_DELTA": op.delta,
        "DECAYS_BY_ROW": op.decay.width > heads,
        "TILES_IN_HEAD": len(op.state.offsets) // heads,
        "HEADS_FOR_KEY": heads * op.state.rows // op.k.width,
        "DEPTH": depth,
    }
    warps = min(max(1, depth * op.state.columns // _CELLS_FOR_A_WARP), 8)
    yield Launch(scan, (len(op.state.offsets), context.bucket.chunks), arguments, warps)


@triton.jit
def scan(
    out: Rows,
    q: Rows,
    k: Rows,
    v: Rows,
    decay: Rows,
    strength: Rows,
    skip: tl.tensor,
    state: State,
    step: StepMetadata,
    IS_DELTA: tl.constexpr,
    DECAYS_BY_ROW: tl.constexpr,
    TILES_IN_HEAD: tl.constexpr,
    HEADS_FOR_KEY: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A tile stays in registers for the whole chunk. A note is what a token wrote, its key and its
    decay, so to apply it again takes no sum, and gives the same bits."""
    if tl.program_id(1) < tl.load(step.data + CHUNK_COUNT):
        header = header_of(step, tl.program_id(1))
        tile = tl.program_id(0)
        head = tile // TILES_IN_HEAD
        position = tl.load(header + POSITION)
        store_at = tl.load(header + STORE_AT)
        row_of_0 = tl.load(header + FIRST_ROW) - position
        dims = tl.arange(0, DEPTH)[:, None]
        is_dim = dims < state.rows
        columns = tl.arange(0, state.columns)[None, :]
        key_columns = head // HEADS_FOR_KEY * state.rows + dims
        value_columns = tile * state.columns + columns
        decays = dims if DECAYS_BY_ROW else 0
        is_decay = decays < state.rows
        decay_columns = head * (state.rows if DECAYS_BY_ROW else 1) + decays
        in_tile = dims * state.columns + columns

        at = tl.load(header + STORED_AT)
        stored = tile_in(state, step.data + tl.load(header + RECURRENT_TABLE), tile)
        matrix = tl.load(stored + in_tile, is_dim & (at > 0), other=0.0)
        saves = step.data + tl.load(header + SAVES)
        for save in range(tl.load(header + SAVE_COUNT)):
            save_at = tl.load(saves + 2 * save)
            for noted in range(at, tl.minimum(save_at, position)):
                note = note_at(state, header, tile, noted)
                key = tl.load(note + state.columns + dims, is_dim, other=0.0)
                kept = tl.load(note + state.columns + state.rows + decays, is_decay, other=0.0)
                matrix = _written(matrix * kept, key, tl.load(note + columns))
            tl.debug_barrier()  # A new note may take the slot of one that has just been read.
            for token in tl.range(tl.maximum(at, position), save_at, num_stages=3):
                row = row_of_0 + token
                key = read(k, row, key_columns, is_dim)
                kept = read(decay, row, decay_columns, is_decay)
                value = tl.load(cells(v, row, value_columns))
                force = tl.load(cells(strength, row, head))
                matrix *= kept
                if IS_DELTA:
                    written = sigmoid(force) * (value - tl.sum(key * matrix, 0)[None, :])
                else:
                    written = force * value
                matrix = _written(matrix, key, written)
                result = tl.sum(read(q, row, key_columns, is_dim) * matrix, 0)[None, :]
                if skip is not None:
                    result += tl.load(skip + head) * value
                tl.store(cells(out, row, value_columns), result)
                if token >= store_at:
                    note = note_at(state, header, tile, token)
                    tl.store(note + columns, written)
                    tl.store(note + state.columns + dims, key, is_dim)
                    tl.store(note + state.columns + state.rows + decays, kept, is_decay)
            at = save_at
            table = tl.load(saves + 2 * save + 1)
            if table >= 0:
                tl.store(tile_in(state, step.data + table, tile) + in_tile, matrix, is_dim)


@triton.jit
def _written(matrix: tl.tensor, key: tl.tensor, written: tl.tensor) -> tl.tensor:
    return tl.fma(
        tl.broadcast_to(key, matrix.shape), tl.broadcast_to(written, matrix.shape), matrix
    )
