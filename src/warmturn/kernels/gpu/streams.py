"""Weighs and mixes each row's residual streams. A tile's shape follows only the op's widths."""

from collections.abc import Iterator

import triton
import triton.language as tl

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, cells, read, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.rowwise import sigmoid

_TILE_CELLS = 2048
_MOST_COLUMNS = 512
_SINKHORN_CELLS = 256


@lower_op.register
def _mix(op: ops.Mix, context: LaunchContext) -> Iterator[Launch]:
    outputs = triton.next_power_of_2(op.out.width // op.width)
    columns = min(triton.next_power_of_2(op.width), _MOST_COLUMNS, _TILE_CELLS // outputs)
    rows = _TILE_CELLS // (outputs * columns)
    arguments = {
        "out": context.rows(op.out),
        "x": context.rows(op.x),
        "weights": context.rows(op.weights),
        "WIDTH": op.width,
        "ROWS": rows,
        "OUTPUTS": outputs,
        "COLUMNS": columns,
    }
    grid = (triton.cdiv(context.most_rows(op.out), rows), triton.cdiv(op.width, columns))
    yield Launch(mix, grid, arguments)


@triton.jit
def mix(
    out: Rows,
    x: Rows,
    weights: Rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds the streams in their order. A program has every stream of its columns."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    outputs = tl.arange(0, OUTPUTS)[None, :, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    is_value = (rows < row_count(out)) & (columns < WIDTH)
    is_output = (rows < row_count(out)) & (outputs < out.width // WIDTH)
    inputs = x.width // WIDTH
    total = tl.full((ROWS, OUTPUTS, COLUMNS), 0.0, tl.float32)
    for stream in range(inputs):
        weight = read(weights, rows, outputs * inputs + stream, is_output)
        total += weight * read(x, rows, stream * WIDTH + columns, is_value)
    tl.debug_barrier()  # One thread may load a cell that another stores.
    tl.store(cells(out, rows, outputs * WIDTH + columns), total, is_value & is_output)


@lower_op.register
def _hyper_weights(op: ops.HyperWeights, context: LaunchContext) -> Iterator[Launch]:
    padded = triton.next_power_of_2(op.streams)
    rows = _SINKHORN_CELLS // padded**2
    arguments = {
        "out": context.rows(op.out),
        "x": context.rows(op.x),
        "scale": context.vector(op.scale),
        "bias": context.vector(op.bias),
        "eps": float(op.eps),
        "ITERATIONS": op.iterations if op.x.width > op.streams else 0,
        "STREAMS": op.streams,
        "ROWS": rows,
        "PADDED": padded,
    }
    yield Launch(hyper_weights, (triton.cdiv(context.most_rows(op.x), rows),), arguments)


@triton.jit
def hyper_weights(
    out: Rows,
    x: Rows,
    scale: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    ITERATIONS: tl.constexpr,
    STREAMS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """With no `ITERATIONS`, it gives only the weights of a block's input."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    old = tl.arange(0, PADDED)[None, :, None]
    new = tl.arange(0, PADDED)[None, None, :]
    is_old = (rows < row_count(x)) & (old < STREAMS)
    tl.store(
        cells(out, rows, old), sigmoid(_logits(x, scale, bias, rows, old, is_old)) + eps, is_old
    )
    if ITERATIONS > 0:
        is_new = (rows < row_count(x)) & (new < STREAMS)
        mask = is_old & is_new
        mixing = _logits(x, scale, bias, rows, (2 + old) * STREAMS + new, mask)
        mixing = tl.where(mask, mixing, -float("inf"))
        mixing = tl.exp(mixing - tl.max(mixing, 2)[:, :, None])
        mixing = tl.where(mask, mixing / tl.sum(mixing, 2)[:, :, None] + eps, 0.0)
        mixing /= tl.sum(mixing, 1)[:, None, :] + eps
        for _ in range(ITERATIONS - 1):
            mixing /= tl.sum(mixing, 2)[:, :, None] + eps
            mixing /= tl.sum(mixing, 1)[:, None, :] + eps
        starts = STREAMS + new * (STREAMS + 1)
        tl.store(cells(out, rows, starts + old), mixing, mask)
        of_result = 2 * sigmoid(_logits(x, scale, bias, rows, STREAMS + new, is_new))
        tl.store(cells(out, rows, starts + STREAMS), of_result, is_new)


@triton.jit
def _logits(
    x: Rows, scale: tl.tensor, bias: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    factors = tl.load(scale + columns, columns < x.width, other=0.0)
    offsets = tl.load(bias + columns, columns < x.width, other=0.0)
    return read(x, rows, columns, mask) * factors + offsets


@lower_op.register
def _stream_softmax(op: ops.StreamSoftmax, context: LaunchContext) -> Iterator[Launch]:
    width = op.x.width // op.out.width
    columns = triton.next_power_of_2(width)
    rows = max(1, _TILE_CELLS // columns)
    arguments = {
        "out": context.rows(op.out),
        "x": context.rows(op.x),
        "query": context.vector(op.query),
        "eps": float(op.eps),
        "WIDTH": width,
        "ROWS": rows,
        "STREAMS": triton.next_power_of_2(op.out.width),
        "COLUMNS": columns,
    }
    grid = (triton.cdiv(context.most_rows(op.x), rows),)
    yield Launch(stream_softmax, grid, arguments, warps=4 if columns <= _TILE_CELLS else 8)


@triton.jit
def stream_softmax(
    out: Rows,
    x: Rows,
    query: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    streams = tl.arange(0, STREAMS)[None, :]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_row = rows < row_count(x)
    factors = tl.load(query + columns, columns < WIDTH, other=0.0)
    scores = tl.full((ROWS, STREAMS), -float("inf"), tl.float32)
    for stream in range(out.width):
        values = read(x, rows, stream * WIDTH + columns, is_row & (columns < WIDTH))
        score = tl.sum(values * factors, 1) * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
        scores = tl.where(streams == stream, score[:, None], scores)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights /= tl.sum(weights, 1)[:, None]
    tl.store(cells(out, rows, streams), weights, is_row & (streams < out.width))
