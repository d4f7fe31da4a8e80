"""Chooses each row's experts, groups the rows by expert, and adds up the experts' results.

The columns of `routes` are as `ops.Route` describes. The products find each expert's rows in
`LaunchContext.expert_starts`.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, cells, read, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.metadata import StepMetadata
from warmturn.kernels.gpu.rowwise import own_tile, sigmoid, softplus, tiled

_TILE_CELLS = 1024
_EXPERT = tl.constexpr(0)
_PLACE = tl.constexpr(1)
_WEIGHT = tl.constexpr(2)
_SIGMOID = tl.constexpr(int(ops.ExpertScore.SIGMOID))
_SQRT_SOFTPLUS = tl.constexpr(int(ops.ExpertScore.SQRT_SOFTPLUS))


@lower_op.register
def _route(op: ops.Route, context: LaunchContext) -> Iterator[Launch]:
    experts = op.logits.width
    padded = triton.next_power_of_2(experts)
    chosen = op.routes.buffer.copies
    routes = context.rows(op.routes)
    tile_rows = max(1, min(32, _TILE_CELLS // padded))
    arguments = {
        "routes": routes,
        "choices": context.choices,
        "logits": context.rows(op.logits),
        "bias": context.vector(op.bias),
        "factors": context.vector(op.factors),
        "table": context.vector(op.table),
        "step": context.step,
        "scale": float(op.scale),
        "SCORE": int(op.score),
        "IS_SELECTED": bool(op.table) and op.logits.buffer.per_output,
        "NORMALISES": op.normalise,
        "CHOSEN": chosen,
        "GROUPS": op.groups,
        "CHOSEN_GROUPS": op.chosen_groups,
        "ROWS": tile_rows,
        "EXPERTS": padded,
        "RANKS": triton.next_power_of_2(chosen),
    }
    yield Launch(choose, (triton.cdiv(context.most_rows(op.logits), tile_rows),), arguments)
    arguments = {"routes": routes, "choices": context.choices, "starts": context.expert_starts}
    yield Launch(group_by_expert, (experts,), arguments | {"TILE": _TILE_CELLS})
    views = {"out": context.rows(op.out), "x": context.rows(op.x), "routes": routes}
    yield tiled(send, context.most_rows(op.out), op.x.width, **views)


@triton.jit
def choose(
    routes: Rows,
    choices: tl.tensor,
    logits: Rows,
    bias: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    step: StepMetadata,
    scale: tl.tensor,
    SCORE: tl.constexpr,
    IS_SELECTED: tl.constexpr,
    NORMALISES: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    rows, experts, mask = own_tile(logits, logits.width, ROWS, EXPERTS)
    is_expert = experts < logits.width
    scores = read(logits, rows, experts, mask)
    if SCORE == _SIGMOID:
        scores = sigmoid(scores)
    elif SCORE == _SQRT_SOFTPLUS:
        scores = tl.sqrt(softplus(scores))
    else:
        scores = tl.where(is_expert, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, is_expert)
    # A row that is not finite must still choose real experts. Its weights then spoil only itself.
    merits = tl.where(is_expert, tl.where(merits > -1.0e30, merits, -1.0e30), -float("inf"))
    if CHOSEN_GROUPS < GROUPS:
        merits = _in_best_groups(merits, experts, logits.width // GROUPS, GROUPS, CHOSEN_GROUPS)

    is_row = rows < row_count(logits)
    if table is not None:
        sources = tl.load(step.output_rows + rows, is_row, other=0) if IS_SELECTED else rows
        named = table + tl.load(step.tokens + sources, is_row, other=0) * CHOSEN
    ranks = tl.arange(0, RANKS)[None, :]
    chosen = tl.full((ROWS, RANKS), 0, tl.int32)
    weights = tl.full((ROWS, RANKS), 0.0, tl.float32)
    total = tl.full((ROWS, 1), 0.0, tl.float32)
    for rank in range(CHOSEN):
        if table is not None:
            best = tl.load(named + rank).to(tl.int32)
        else:
            best = _first_largest(merits, experts)
        weight = tl.sum(tl.where(experts == best, scores, 0.0), 1)[:, None]
        merits = tl.where(experts == best, -float("inf"), merits)
        chosen = tl.where(ranks == rank, best, chosen)
        weights = tl.where(ranks == rank, weight, weights)
        total += weight
    if NORMALISES:
        weights /= total + 1.0e-20
    weights *= scale
    if factors is not None:
        weights *= tl.load(factors + chosen)
    is_choice = is_row & (ranks < CHOSEN)
    tl.store(choices + rows * CHOSEN + ranks, chosen, is_choice)
    tl.store(cells(routes, rows * CHOSEN + ranks, _WEIGHT), weights, is_choice)


@triton.jit
def _first_largest(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    is_largest = values == tl.max(values, 1)[:, None]
    return tl.min(tl.where(is_largest, indices, values.shape[1]), 1)[:, None]


@triton.jit
def _in_best_groups(
    merits: tl.tensor,
    experts: tl.tensor,
    size: tl.tensor,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Closes all but the groups whose two best experts have the largest sum."""
    groups = experts // size
    sums = tl.full(merits.shape, -float("inf"), tl.float32)  # Each expert has its group's.
    for group in range(GROUPS):
        own = tl.where(groups == group, merits, -float("inf"))
        others = tl.where(experts == _first_largest(own, experts), -float("inf"), own)
        sums = tl.where(groups == group, (tl.max(own, 1) + tl.max(others, 1))[:, None], sums)
    kept = tl.full(merits.shape, -float("inf"), tl.float32)
    for _ in range(CHOSEN_GROUPS):
        is_best = groups == _first_largest(sums, experts) // size
        kept = tl.where(is_best, merits, kept)
        sums = tl.where(is_best, -float("inf"), sums)
    return kept


@triton.jit
def group_by_expert(
    routes: Rows, choices: tl.tensor, starts: tl.tensor, TILE: tl.constexpr
) -> None:
    """Gives each choice of this program's expert its place among the rows that are sent."""
    expert = tl.program_id(0)
    count = row_count(routes)
    earlier = tl.full((TILE,), 0, tl.int32)
    for start in range(0, count, TILE):
        index = start + tl.arange(0, TILE)
        earlier += (tl.load(choices + index, index < count, other=expert) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for start in range(0, count, TILE):
        index = start + tl.arange(0, TILE)
        is_own = tl.load(choices + index, index < count, other=-1) == expert
        places = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(cells(routes, index, _PLACE), places.to(tl.float32), is_own)
        tl.store(cells(routes, places, _EXPERT), expert.to(tl.float32), is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(starts + expert + 1, end)  # The first start is always 0.


@triton.jit
def send(out: Rows, x: Rows, routes: Rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    choices, columns, mask = own_tile(out, x.width, ROWS, COLUMNS)
    places = read(routes, choices, _PLACE, choices < row_count(out)).to(tl.int32)
    tl.store(cells(out, places, columns), read(x, choices // out.copies, columns, mask), mask)


@lower_op.register
def _combine(op: ops.Combine, context: LaunchContext) -> Iterator[Launch]:
    yield tiled(
        combine,
        context.most_rows(op.out),
        op.out.width,
        out=context.rows(op.out),
        x=context.rows(op.x),
        routes=context.rows(op.routes),
        scale=float(op.scale),
        ADDS=op.add,
        CHOSEN=op.routes.buffer.copies,
    )


@triton.jit
def combine(
    out: Rows,
    x: Rows,
    routes: Rows,
    scale: tl.tensor,
    ADDS: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds a row's experts in the order of their rank."""
    rows, columns, mask = own_tile(out, out.width, ROWS, COLUMNS)
    is_row = rows < row_count(out)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        places = read(routes, rows * CHOSEN + rank, _PLACE, is_row).to(tl.int32)
        total += read(x, places, columns, mask) * read(
            routes, rows * CHOSEN + rank, _WEIGHT, is_row
        )
    total *= scale
    if ADDS:
        total += read(out, rows, columns, mask)
    tl.store(cells(out, rows, columns), total, mask)
