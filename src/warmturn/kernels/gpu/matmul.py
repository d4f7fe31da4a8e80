"""Matmul with float and quantised weights, for one matrix or for each row's expert.

The weights are the left operand, so that the tensor-core instruction has the same depth and the
same rows for a single token as for a long prompt. One program adds up a whole row, 64 columns after
64. Only the number of tokens and outputs in a tile follows the size of the step.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import triton
import triton.language as tl

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, cells, read, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.metadata import StepMetadata
from warmturn.kernels.gpu.weights import DEPTH, Weight, weight_tile

_NEIGHBOURS = tl.constexpr(8)  # Tiles of tokens that run together, and so share weights in the L2.


@dataclass(frozen=True)
class Tile:
    """The part of the result that one program computes."""

    tokens: int
    outputs: int
    warps: int
    most_stages: int


SMALL = Tile(16, 64, 4, 8)  # Decoding waits for memory, so it loads far ahead.
MEDIUM = Tile(64, 64, 4, 5)
LARGE = Tile(128, 128, 8, 4)
_PRECISE = Tile(16, 64, 4, 2)
_MOST_PACKED_STAGES = 3


def _tile(tokens: int, context: LaunchContext) -> Tile:
    if context.is_precise:
        return _PRECISE
    return SMALL if tokens <= SMALL.tokens else MEDIUM if tokens <= 2 * MEDIUM.tokens else LARGE


@lower_op.register
def _matmul(op: ops.Matmul, context: LaunchContext) -> Iterator[Launch]:
    rows = context.most_rows(op.x)
    x = context.rows(op.x)
    matrix = context.matrices[op.weight]
    experts = op.weight.experts if op.routes else 1
    tile = _tile(rows // experts, context)
    # Each expert's last tile may be partly empty.
    token_tiles = min(rows, (rows + experts * (tile.tokens - 1)) // tile.tokens)
    stage_bytes = DEPTH * (tile.tokens * x.data.itemsize + tile.outputs * 2)
    most_stages = min(tile.most_stages, _MOST_PACKED_STAGES) if matrix.coding else tile.most_stages
    arguments = {
        "out": context.rows(op.out),
        "x": x,
        "weight": matrix.argument,
        "bias": context.vector(op.bias),
        "scale": float(op.scale),
        "starts": context.expert_starts if op.routes else None,
        "experts": experts,
        "ADDS": op.add,
        "IS_PRECISE": context.is_precise,
        "TOKENS": tile.tokens,
        "OUTPUTS": tile.outputs,
        "DEPTH": DEPTH,
        "EXPERTS": triton.next_power_of_2(experts),
    }
    grid = (token_tiles * triton.cdiv(op.weight.rows, tile.outputs),)
    stages = max(1, min(most_stages, context.target.shared_bytes // stage_bytes - 1))
    yield Launch(matmul, grid, arguments, tile.warps, stages, avoids_spills=True)


@triton.jit
def matmul(
    out: Rows,
    x: Rows,
    weight: Weight,
    bias: tl.tensor,
    scale: tl.tensor,
    starts: tl.tensor,
    experts: tl.tensor,
    ADDS: tl.constexpr,
    IS_PRECISE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    output_tiles = (weight.rows + OUTPUTS - 1) // OUTPUTS
    first_neighbour = tl.program_id(0) // (_NEIGHBOURS * output_tiles) * _NEIGHBOURS
    neighbours = tl.minimum(tl.num_programs(0) // output_tiles - first_neighbour, _NEIGHBOURS)
    within = tl.program_id(0) - first_neighbour * output_tiles
    token_tile = first_neighbour + within % neighbours
    if starts is None:
        expert = 0
        first = token_tile * TOKENS
        end = row_count(x)
    else:
        expert, first, end = _expert_of(token_tile, starts, experts, TOKENS, EXPERTS)
    if first < end:
        rows = first + tl.arange(0, TOKENS)
        outputs = within // neighbours * OUTPUTS + tl.arange(0, OUTPUTS)
        # Lanes past the end repeat the last, which saves masking the loads.
        input_rows = tl.minimum(rows, end - 1)[None, :]
        weight_rows = expert * weight.rows + tl.minimum(outputs, weight.rows - 1)
        total = tl.full((OUTPUTS, TOKENS), 0.0, tl.float32)
        for start in range(0, weight.columns, DEPTH):
            columns = start + tl.arange(0, DEPTH)[:, None]
            if weight.order is not None:
                columns = tl.load(weight.order + expert * weight.columns + columns)
            inputs = tl.load(cells(x, input_rows, columns), columns < x.width, other=0.0)
            total = multiply(
                weight_tile(weight, weight_rows, start, DEPTH), inputs, total, IS_PRECISE
            )
        if bias is not None:
            total += tl.load(bias + weight_rows)[:, None]
        total *= scale
        is_inside = (rows < end)[None, :] & (outputs < weight.rows)[:, None]
        if ADDS:
            total += read(out, rows[None, :], outputs[:, None], is_inside)
        tl.store(cells(out, rows[None, :], outputs[:, None]), total, is_inside)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, IS_PRECISE: tl.constexpr) -> tl.tensor:
    """total + a @ b, in float32 or else in bfloat16 on the tensor cores."""
    if IS_PRECISE:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    return total


@triton.jit
def _expert_of(
    tile: tl.tensor,
    starts: tl.tensor,
    experts: tl.tensor,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """A tile's expert, its first row, and the end of that expert's rows. All are 0 past the
    last."""
    each = tl.arange(0, EXPERTS)
    firsts = tl.load(starts + each, each < experts, other=0)
    ends = tl.load(starts + each + 1, each < experts, other=0)
    tiles = (ends - firsts + TOKENS - 1) // TOKENS
    own_tile = tile - (tl.cumsum(tiles, 0) - tiles)
    is_it = (own_tile >= 0) & (own_tile < tiles)
    expert = tl.sum(tl.where(is_it, each, 0), 0)
    first = tl.sum(tl.where(is_it, firsts + own_tile * TOKENS, 0), 0)
    return expert, first, tl.sum(tl.where(is_it, ends, 0), 0)


@lower_op.register
def _embed(op: ops.Embed, context: LaunchContext) -> Iterator[Launch]:
    arguments = {
        "out": context.rows(op.out),
        "table": context.matrices[op.table].argument,
        "step": context.step,
        "scale": float(op.scale),
        "first": op.first,
        "TOKENS": SMALL.tokens,
        "DEPTH": DEPTH,
    }
    columns = context.matrices[op.table].columns
    yield Launch(
        embed, (triton.cdiv(context.bucket.rows, SMALL.tokens), columns // DEPTH), arguments
    )


@triton.jit
def embed(
    out: Rows,
    table: Weight,
    step: StepMetadata,
    scale: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    start = tl.program_id(1) * DEPTH
    is_row = rows < row_count(out)
    entries = tl.load(step.tokens + rows, is_row, other=0) - first
    is_entry = (entries >= 0) & (entries < table.rows)
    values = weight_tile(table, tl.where(is_entry, entries, 0), start, DEPTH).to(tl.float32)
    values = tl.where(is_entry[:, None], values * scale, 0.0)
    columns = start + tl.arange(0, DEPTH)[None, :]
    if table.order is not None:
        columns = tl.load(table.order + columns)
    tl.store(cells(out, rows[:, None], columns), values, is_row[:, None] & (columns < out.width))
