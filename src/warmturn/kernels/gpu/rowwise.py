"""The ops that take each row by itself. A tile's shape follows only the width of the op's views."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, cells, read, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.metadata import StepMetadata
from warmturn.kernels.ops import Activation

_TILE_CELLS = 2048
_MOST_COLUMNS = 512
_VOCABULARY_TILE = 4096

_SILU = tl.constexpr(int(Activation.SILU))
_GELU_TANH = tl.constexpr(int(Activation.GELU_TANH))
_SIGMOID = tl.constexpr(int(Activation.SIGMOID))
_CLAMPED = tl.constexpr(int(Activation.CLAMPED))
_CAPPED_SILU = tl.constexpr(int(Activation.CAPPED_SILU))
_RELU = tl.constexpr(int(Activation.RELU))
_CLAMPED_SILU = tl.constexpr(int(Activation.CLAMPED_SILU))
_SITU = tl.constexpr(int(Activation.SITU))


def tiled(kernel: Any, rows: int, width: int, **arguments: Any) -> Launch:
    """Launches a kernel that calls `own_tile`, over so many rows and columns."""
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    tile_rows = _TILE_CELLS // columns
    grid = (triton.cdiv(rows, tile_rows), triton.cdiv(width, columns))
    return Launch(kernel, grid, arguments | {"ROWS": tile_rows, "COLUMNS": columns})


@triton.jit
def own_tile(x: Rows, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's rows and columns, and the mask of those that exist."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < row_count(x)) & (columns < width)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + e), with a factor that makes up for the rounding of 1 + e.
    e = tl.exp(-tl.abs(x))
    rounded = 1 + e
    return tl.maximum(x, 0.0) + tl.where(rounded == 1, e, tl.log(rounded) * e / (rounded - 1))


@triton.jit
def _soft_cap(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """bound * tanh(x / bound)"""
    return (2 * sigmoid(2 * x / bound) - 1) * bound


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """It keeps a NaN, which a GPU's minimum and maximum would hide."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@lower_op.register
def _norm(op: ops.Norm, context: LaunchContext) -> Iterator[Launch]:
    columns = triton.next_power_of_2(op.group)
    groups = max(1, _TILE_CELLS // columns)
    arguments = {
        "out": context.rows(op.out),
        "x": context.rows(op.x),
        "weight": context.vector(op.weight),
        "bias": context.vector(op.bias),
        "eps": float(op.eps),
        "ADDS": op.add,
        "GROUP": op.group,
        "GROUPS": groups,
        "COLUMNS": columns,
    }
    grid = (triton.cdiv(context.most_rows(op.x) * (op.x.width // op.group), groups),)
    yield Launch(norm, grid, arguments, warps=4 if columns <= _TILE_CELLS else 8)


@triton.jit
def norm(
    out: Rows,
    x: Rows,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    ADDS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    within = tl.arange(0, COLUMNS)[None, :]
    rows = groups // (x.width // GROUP)
    columns = groups % (x.width // GROUP) * GROUP + within
    mask = (rows < row_count(x)) & (within < GROUP)
    values = read(x, rows, columns, mask)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / GROUP, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / GROUP + eps)
    values *= tl.load(weight + columns, mask)
    if bias is not None:
        values += tl.load(bias + columns, mask)
    if ADDS:
        values += read(out, rows, columns, mask)
    tl.store(cells(out, rows, columns), values, mask)


@lower_op.register
def _gate(op: ops.Gate, context: LaunchContext) -> Iterator[Launch]:
    yield tiled(
        gate,
        context.most_rows(op.x),
        op.x.width,
        x=context.rows(op.x),
        gates=context.rows(op.gate),
        slope=float(op.slope),
        limit=float(op.limit),
        ACTIVATION=int(op.activation),
        PART=op.x.width // op.gate.width,
    )


@triton.jit
def gate(
    x: Rows,
    gates: Rows,
    slope: tl.tensor,
    limit: tl.tensor,
    ACTIVATION: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = own_tile(x, x.width, ROWS, COLUMNS)
    values = read(x, rows, columns, mask)
    g = read(gates, rows, columns // PART, mask)
    if ACTIVATION == _SILU:
        g *= sigmoid(g)
    elif ACTIVATION == _GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 u).
        g *= sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    elif ACTIVATION == _SIGMOID:
        g = sigmoid(g)
    elif ACTIVATION == _CLAMPED:
        g = tl.where(g > limit, limit, g)
        g *= sigmoid(slope * g)
        values = _clamp(values, -limit, limit) + 1
    elif ACTIVATION == _CAPPED_SILU:
        g *= sigmoid(g)
        g = tl.where(g > limit, limit, g)
        values = _clamp(values, -limit, limit)
    elif ACTIVATION == _CLAMPED_SILU:
        g = tl.where(g > limit, limit, g)
        g *= sigmoid(g)
        values = _clamp(values, -limit, limit)
    elif ACTIVATION == _SITU:
        g = _soft_cap(g, slope) * sigmoid(g)
        if limit != 0:
            values = _soft_cap(values, limit)
    elif ACTIVATION == _RELU:
        g = tl.where(g < 0, 0.0, g)
    tl.store(cells(x, rows, columns), values * g, mask)


@lower_op.register
def _scale(op: ops.Scale, context: LaunchContext) -> Iterator[Launch]:
    rows = context.most_rows(op.x)
    yield tiled(scale_by, rows, op.x.width, x=context.rows(op.x), factor=context.vector(op.factor))


@triton.jit
def scale_by(x: Rows, factor: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    rows, columns, mask = own_tile(x, x.width, ROWS, COLUMNS)
    tl.store(cells(x, rows, columns), read(x, rows, columns, mask) * tl.load(factor), mask)


@lower_op.register
def _position_scale(op: ops.PositionScale, context: LaunchContext) -> Iterator[Launch]:
    yield tiled(
        position_scale,
        context.most_rows(op.x),
        op.x.width,
        x=context.rows(op.x),
        step=context.step,
        growth=float(op.growth),
        period=op.period,
    )


@triton.jit
def position_scale(
    x: Rows,
    step: StepMetadata,
    growth: tl.tensor,
    period: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = own_tile(x, x.width, ROWS, COLUMNS)
    positions = tl.load(step.positions + rows, rows < row_count(x), other=0)
    factors = 1 + growth * tl.log((1 + positions // period).to(tl.float32))
    tl.store(cells(x, rows, columns), read(x, rows, columns, mask) * factors, mask)


@lower_op.register
def _angles(op: ops.Angles, context: LaunchContext) -> Iterator[Launch]:
    launch = tiled(
        angles,
        context.most_rows(op.out),
        op.out.width // 2,
        out=context.rows(op.out),
        step=context.step,
        frequencies=context.vector(op.frequencies),
        scale=float(op.scale),
        RATE=op.rate,
    )
    # A sine of a large angle is a long routine, which is compiled once for each cell of a thread.
    rows = max(1, 128 // launch.arguments["COLUMNS"])
    grid = (triton.cdiv(context.most_rows(op.out), rows), launch.grid[1])
    yield Launch(angles, grid, {**launch.arguments, "ROWS": rows})


@triton.jit
def angles(
    out: Rows,
    step: StepMetadata,
    frequencies: tl.tensor,
    scale: tl.tensor,
    RATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    half = out.width // 2
    rows, columns, mask = own_tile(out, half, ROWS, COLUMNS)
    positions = tl.load(step.positions + rows, rows < row_count(out), other=0)
    positions = tl.maximum((positions + 1) // RATE - 1, 0) * RATE
    turned = positions.to(tl.float32) * tl.load(frequencies + columns, columns < half, other=0.0)
    tl.store(cells(out, rows, columns), tl.cos(turned) * scale, mask)
    tl.store(cells(out, rows, half + columns), tl.sin(turned) * scale, mask)


@lower_op.register
def _rotate(op: ops.Rotate, context: LaunchContext) -> Iterator[Launch]:
    pairs = op.angles.width // 2
    yield tiled(
        rotate,
        context.most_rows(op.x),
        op.x.width // op.head_dim * pairs,
        x=context.rows(op.x),
        turns=context.rows(op.angles),
        HEADS=op.x.width // op.head_dim,
        HEAD_DIM=op.head_dim,
        START=op.start,
        PAIRS=pairs,
        IS_INTERLEAVED=op.interleaved,
    )


@triton.jit
def rotate(
    x: Rows,
    turns: Rows,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, lanes, mask = own_tile(x, HEADS * PAIRS, ROWS, COLUMNS)
    pair = lanes % PAIRS
    first = lanes // PAIRS * HEAD_DIM + START + (2 * pair if IS_INTERLEAVED else pair)
    second = first + (1 if IS_INTERLEAVED else PAIRS)
    a = read(x, rows, first, mask)
    b = read(x, rows, second, mask)
    cos = read(turns, rows, pair, mask)
    sin = read(turns, rows, PAIRS + pair, mask)
    tl.debug_barrier()  # One thread may load a cell that another stores.
    tl.store(cells(x, rows, first), a * cos - b * sin, mask)
    tl.store(cells(x, rows, second), b * cos + a * sin, mask)


@lower_op.register
def _decay(op: ops.Decay, context: LaunchContext) -> Iterator[Launch]:
    yield tiled(
        decay,
        context.most_rows(op.dt),
        op.dt.width,
        out=context.rows(op.out),
        dt=context.rows(op.dt),
        rate=context.vector(op.rate),
        bias=context.vector(op.bias),
        low=float(op.low),
        high=float(op.high),
        BOUND=float(op.bound),
    )


@triton.jit
def decay(
    out: Rows,
    dt: Rows,
    rate: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BOUND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = own_tile(dt, dt.width, ROWS, COLUMNS)
    x = read(dt, rows, columns, mask) + tl.load(bias + columns, columns < dt.width)
    rates = tl.exp(tl.load(rate + columns, columns < dt.width))
    if BOUND != 0:
        tl.store(cells(out, rows, columns), tl.exp(BOUND * sigmoid(rates * x)), mask)
    else:
        steps = _clamp(softplus(x), low, high)
        tl.debug_barrier()  # One thread may load a cell that another stores.
        tl.store(cells(dt, rows, columns), steps, mask)
        tl.store(cells(out, rows, columns), tl.exp(-rates * steps), mask)


@lower_op.register
def _select(op: ops.Select, context: LaunchContext) -> Iterator[Launch]:
    views = {"out": context.rows(op.out), "x": context.rows(op.x)}
    yield tiled(select, context.most_rows(op.out), op.x.width, step=context.step, **views)


@triton.jit
def select(
    out: Rows, x: Rows, step: StepMetadata, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    rows, columns, mask = own_tile(out, out.width, ROWS, COLUMNS)
    sources = tl.load(step.output_rows + rows, rows < row_count(out), other=0)
    tl.store(cells(out, rows, columns), read(x, sources, columns, mask), mask)


@lower_op.register
def _copy(op: ops.Copy, context: LaunchContext) -> Iterator[Launch]:
    arguments = {
        "out": context.rows(op.out),
        "x": context.rows(op.x),
        "step": context.step,
        "scale": op.scale,
        "ADD": op.add,
        "SCATTERS": op.x.buffer.per_output and not op.out.buffer.per_output,
    }
    yield tiled(copy, context.most_rows(op.x), op.x.width, **arguments)


@triton.jit
def copy(
    out: Rows,
    x: Rows,
    step: StepMetadata,
    scale: tl.tensor,
    ADD: tl.constexpr,
    SCATTERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = own_tile(x, x.width, ROWS, COLUMNS)
    y = read(x, rows, columns, mask) * scale
    if SCATTERS:
        rows = tl.load(step.output_rows + rows, rows < row_count(x), other=0)
    if ADD:
        y += read(out, rows, columns, mask)
    tl.store(cells(out, rows, columns), y, mask)


@lower_op.register
def _log_sum_exp(op: ops.LogSumExp, context: LaunchContext) -> Iterator[Launch]:
    arguments = {
        "out": context.rows(op.out),
        "x": context.rows(op.x),
        "SOFTCAP": float(op.softcap),
        "COLUMNS": min(triton.next_power_of_2(op.x.width), _VOCABULARY_TILE),
    }
    yield Launch(log_sum_exp, (context.most_rows(op.x),), arguments, warps=8)


@triton.jit
def log_sum_exp(out: Rows, x: Rows, SOFTCAP: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Each lane keeps its own largest value, that value's column, and its own sum."""
    row = tl.program_id(0)
    if row < row_count(x):
        largest = tl.full((COLUMNS,), -3.0e38, tl.float32)
        best = tl.full((COLUMNS,), 0, tl.int32)
        totals = tl.full((COLUMNS,), 0.0, tl.float32)
        for start in range(0, x.width, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            values = read(x, row, columns, columns < x.width)
            if SOFTCAP != 0:
                values = _soft_cap(values, SOFTCAP)
                tl.store(cells(x, row, columns), values, columns < x.width)
            values = tl.where(columns < x.width, values, -float("inf"))
            is_larger = values > largest
            smaller = tl.exp(-tl.abs(values - largest))
            totals = tl.where(is_larger, totals * smaller + 1, totals + smaller)
            best = tl.where(is_larger, columns, best)
            largest = tl.where(is_larger, values, largest)
        peak = tl.max(largest, 0)
        first_best = tl.min(tl.where(largest == peak, best, x.width - 1), 0)
        total = tl.sum(totals * tl.exp(largest - peak), 0)
        tl.store(cells(out, row, 0), peak + tl.log(total))
        tl.store(cells(out, row, 1), first_best.to(tl.float32))
