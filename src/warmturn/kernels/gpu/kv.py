"""Keys and values in the pool, in the layout that `kernels/kv.py` defines.

A piece is one head's keys, or its values, for one page. Keys lie as [dimension, token] and values
as [token, dimension]. If they are quantised, each token's scale follows them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, read, row_count
from warmturn.kernels.gpu.context import LaunchContext
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.metadata import (
    FULL_TABLE,
    REPLAYS,
    WINDOW_TABLE,
    WRITES_WINDOW,
    StepMetadata,
    header_of,
)
from warmturn.kernels.gpu.weights import from_e4m3
from warmturn.kernels.step import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
_TILE_CELLS = 2048
_LARGEST_BFLOAT16 = tl.constexpr(torch.finfo(torch.bfloat16).max)
_LEAST_SCALE = tl.constexpr(2.0**-100)  # as in kernels/kv.py
_ROUNDS_TO_WHOLE = tl.constexpr(1.5 * 2**23)  # A sum with this has no bits left for a fraction.


class LayerKv(NamedTuple):
    """Where one layer's KV is, as a kernel's argument. Sizes count the pool's elements."""

    pool: Tensor  # Codes are int8, even those of FP8.
    page_blocks: int
    table: tl.constexpr  # The field of a chunk's header that points to the page table.
    block_size: tl.constexpr
    piece_size: tl.constexpr
    dim: tl.constexpr
    scales: tl.constexpr  # Copies of each token's scale, or 0.
    is_fp8: tl.constexpr
    is_latent: tl.constexpr


def kv_arguments(op: ops.Attention, context: LaunchContext) -> dict[str, Any]:
    """`first_piece` is a separate argument, so that `do_not_specialize` can name it."""
    kv_format = context.kv_format
    pool = context.pool.view(torch.int8) if kv_format.values_per_scale else context.pool
    piece_bytes = PAGE_TOKENS * kv_format.size_bytes(op.head_dim)
    kv = LayerKv(
        pool,
        context.bucket.window_blocks if op.window else context.bucket.full_blocks,
        WINDOW_TABLE if op.window else FULL_TABLE,
        tl.constexpr(pool.shape[1]),
        tl.constexpr(piece_bytes // pool.itemsize),
        tl.constexpr(op.head_dim),
        tl.constexpr(kv_format.scales(op.head_dim)),
        tl.constexpr(kv_format.dtype == "fp8"),
        tl.constexpr(op.latent),
    )
    return {"kv": kv, "first_piece": op.offset // piece_bytes}


def store_launches(op: ops.Attention, context: LaunchContext) -> Iterator[Launch]:
    """Stores the step's keys and values, if the layer has its own."""
    if op.k:
        columns = triton.next_power_of_2(op.head_dim)
        rows = max(1, _TILE_CELLS // columns)
        arguments = {
            "k": context.rows(op.k),
            "v": context.rows(op.v),
            **kv_arguments(op, context),
            "step": context.step,
            "ROWS": rows,
            "COLUMNS": columns,
        }
        yield Launch(store_kv, (triton.cdiv(context.bucket.rows, rows), op.kv_heads), arguments)


@triton.jit
def own_piece(kv: LayerKv, first_piece: tl.tensor) -> tl.tensor:
    """The piece of a page that has the keys of this program's head. Any values are in the next."""
    return first_piece + tl.program_id(1) * (1 if kv.is_latent else 2)


@triton.jit
def pieces_at(
    kv: LayerKv, table: tl.tensor, pages: tl.tensor, piece: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """A pointer to that piece of each page."""
    IN_BLOCK: tl.constexpr = kv.block_size // kv.piece_size
    blocks = tl.load(table + pages * kv.page_blocks + piece // IN_BLOCK, mask, other=0)
    return kv.pool + blocks.to(tl.int64) * kv.block_size + piece % IN_BLOCK * kv.piece_size


@triton.jit
def scales_in(kv: LayerKv, pieces: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """A pointer to the first copy of each position's scale."""
    return (pieces + PAGE * kv.dim).to(tl.pointer_type(tl.bfloat16)) + positions % PAGE


@triton.jit
def widen(kv: LayerKv, stored: tl.tensor) -> tl.tensor:
    """Makes floats of codes. Each is exact in bfloat16, so the scales are applied afterwards."""
    if kv.is_fp8:
        stored = from_e4m3(stored)
    elif kv.scales > 0:
        stored = stored.to(tl.float32)
    return stored


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    """Whether it is finite even in bfloat16."""
    return tl.abs(x.to(tl.float32)) <= _LARGEST_BFLOAT16


@triton.jit(do_not_specialize=["first_piece"])
def store_kv(
    k: Rows,
    v: Rows,
    kv: LayerKv,
    first_piece: tl.tensor,
    step: StepMetadata,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, COLUMNS)[None, :]
    is_row = rows < row_count(k)
    positions = tl.load(step.positions + rows, is_row, other=0)
    headers = header_of(step, tl.load(step.chunks + rows, is_row, other=0))
    if kv.table == FULL_TABLE:
        is_row &= tl.load(headers + REPLAYS) == 0
    else:
        is_row &= tl.load(headers + WRITES_WINDOW) != 0
    table = step.data + tl.load(headers + kv.table)
    mask = is_row & (dims < kv.dim)
    keys = read(k, rows, head * kv.dim + dims, mask)
    pieces = pieces_at(kv, table, positions // PAGE, own_piece(kv, first_piece), is_row)
    if v is not None:
        values = read(v, rows, head * kv.dim + dims, mask)
        # Earlier tokens give this one a weight of 0, which would not stop a NaN among its values.
        # A NaN in its key reaches only the tokens that see it.
        keys = tl.where(is_finite(values), keys, float("nan"))
        values = tl.where(is_finite(values), values, 0.0)
    _store(kv, pieces, dims * PAGE + positions % PAGE, positions, keys, is_row, mask)
    if v is not None:
        pieces = pieces_at(kv, table, positions // PAGE, own_piece(kv, first_piece) + 1, is_row)
        _store(kv, pieces, positions % PAGE * kv.dim + dims, positions, values, is_row, mask)


@triton.jit
def _store(
    kv: LayerKv,
    pieces: tl.tensor,
    places: tl.tensor,
    positions: tl.tensor,
    x: tl.tensor,
    is_row: tl.tensor,
    mask: tl.tensor,
) -> None:
    if kv.scales > 0:
        x, scales = quantise(x, kv.is_fp8)
        for copy in tl.static_range(kv.scales):
            tl.store(scales_in(kv, pieces, positions) + copy * PAGE, scales, is_row)
    tl.store(pieces + places, x, mask)


@triton.jit
def quantise(x: tl.tensor, IS_FP8: tl.constexpr) -> tl.tensor:
    """Returns the same codes as `quantise_kv`, and the same scale for each row."""
    largest = tl.max(tl.abs(x), 1)[:, None] + 0 * tl.sum(x, 1)[:, None]  # which keeps a NaN
    scales = tl.div_rn(largest, 448.0 if IS_FP8 else 127.0)
    scales = tl.where(scales < _LEAST_SCALE, _LEAST_SCALE, scales).to(tl.bfloat16)
    x = tl.div_rn(x, tl.broadcast_to(scales.to(tl.float32), x.shape))
    codes = _to_e4m3(x) if IS_FP8 else (x + _ROUNDS_TO_WHOLE - _ROUNDS_TO_WHOLE).to(tl.int8)
    return codes, scales


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """The inverse of `from_e4m3`, which rounds to the nearest even."""
    size = tl.abs(x)
    power = (tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000).to(
        tl.float32, bitcast=True
    )
    keeps_three_bits = power * 2.0**20
    rounded = size + keeps_three_bits - keeps_three_bits
    bits = (rounded * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) >> 7
    return (bits | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
