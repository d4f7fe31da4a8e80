"""Attention to the entries that each token has chosen, and to those of its window.

Different tokens read different entries, so a tile of queries is some heads of one token. The tile
is the same for any number of heads, and no sum crosses from one head to another, so the heads can
be split among ranks. The token's list of entries is cut into spans of 256, and so is its window. As
in `attention.py`, each span's softmax is computed by itself, and the spans are merged in order,
either by one program or, in a small step, by `merge_entry_spans`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu.attention import LOG2_E, NO_SCORE, SPAN, STATISTICS, merged, normalised
from warmturn.kernels.gpu.buffers import Rows, cells, read, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.matmul import multiply
from warmturn.kernels.gpu.metadata import StepMetadata, spans_in
from warmturn.kernels.gpu.parts import PartKv, entries_seen, part_kv, read_entries, source_of
from warmturn.kernels.step import Capacity

_HEADS = tl.constexpr(16)  # in a tile
_ENTRIES = tl.constexpr(32)
_KEY_COLUMNS = 64
_MOST_VALUES = 512  # of 16 bits, in a tile. A wider entry's values are shared among programs.
_MERGED_VALUES = 128
_MOST_SPLIT_ROWS = 64  # A larger step has enough tokens to fill the device.
_MOST_SPLITS = 16


class Partials(NamedTuple):
    """Room for the results of single spans, as [row, span, head, value and then statistic]."""

    data: Tensor
    spans: tl.constexpr
    value_dim: tl.constexpr


def _shape(op: ops.SparseAttention) -> tuple[int, int]:
    """The number of heads, and the values of each."""
    part = op.part or op.window
    assert part
    heads = op.q.width // part.entry_width
    return heads, op.out.width // heads


def _most_spans(op: ops.SparseAttention, capacity: Capacity) -> int:
    entries = capacity.context // op.part.rate + 1 if op.part else 0
    entries = min(entries, op.chosen.width) if op.chosen else entries
    return spans_in(entries) + spans_in(op.window.window if op.window else 0)


def partial_floats(op: ops.SparseAttention, capacity: Capacity) -> int:
    """The scratch memory for the spans' results, in the largest step whose spans are split."""
    heads, values = _shape(op)
    slots = min(capacity.rows, _MOST_SPLIT_ROWS) * _most_spans(op, capacity)
    return int(slots * heads * (values + STATISTICS.value))


@lower_op.register
def _sparse_attention(op: ops.SparseAttention, context: LaunchContext) -> Iterator[Launch]:
    bucket = context.bucket
    heads, values = _shape(op)
    spans = _most_spans(op, bucket)
    fits = partial_floats(op, bucket) <= len(context.scratch)
    splits = min(spans, _MOST_SPLITS) if fits and bucket.rows <= _MOST_SPLIT_ROWS else 1
    columns = max(16, triton.next_power_of_2(values))
    common = {
        "out": context.rows(op.out),
        "part": part_kv(op.part, context),
        "chosen": context.rows(op.chosen),
        "window": part_kv(op.window, context),
        "step": context.step,
        "partials": Partials(context.scratch, tl.constexpr(spans), tl.constexpr(values)),
        "sinks": context.vector(op.sinks),
        "head_count": heads,
    }
    tile = min(columns, _MOST_VALUES // 2 if context.is_precise else _MOST_VALUES)
    arguments = common | {
        "q": context.rows(op.q),
        "latest": context.rows(op.latest),
        "scale": op.scale * LOG2_E.value,
        "IS_PRECISE": context.is_precise,
        "BLOCK_D": _KEY_COLUMNS,
        "BLOCK_DV": tile,
    }
    # A token's tiles of heads are neighbours, so that they share its entries in the L2.
    programs = bucket.rows * triton.cdiv(heads, _HEADS.value)
    grid = (programs, triton.cdiv(values, tile), splits)
    yield Launch(attend_to_entries, grid, arguments, warps=8, avoids_spills=True)
    if splits > 1:
        tile = min(columns, _MERGED_VALUES)
        arguments = common | {"BLOCK_DV": tile}
        yield Launch(merge_entry_spans, (programs, triton.cdiv(values, tile)), arguments)


@triton.jit
def _own_tile(head_count: tl.tensor, BLOCK_DV: tl.constexpr) -> tl.tensor:
    """This program's row, heads and columns of values. Lanes past the last head repeat it."""
    tiles = (head_count + _HEADS - 1) // _HEADS
    heads = tl.minimum(tl.program_id(0) % tiles * _HEADS + tl.arange(0, _HEADS), head_count - 1)
    return tl.program_id(0) // tiles, heads, tl.program_id(1) * BLOCK_DV + tl.arange(0, BLOCK_DV)


@triton.jit
def _attended(part: PartKv, chosen: Rows, step: StepMetadata, row: tl.tensor) -> tl.tensor:
    """How many of a part's entries a row attends to."""
    count = 0
    if part is not None:
        _, count = entries_seen(part, step, row)
        if chosen is not None:
            count = tl.minimum(count, chosen.width)
    return count


@triton.jit
def _no_sums(BLOCK_DV: tl.constexpr) -> tl.tensor:
    return (
        tl.full((_HEADS,), NO_SCORE, tl.float32),
        tl.full((_HEADS,), 0.0, tl.float32),
        tl.full((_HEADS, BLOCK_DV), 0.0, tl.float32),
    )


@triton.jit
def _partial(
    partials: Partials, row: tl.tensor, span: tl.tensor, heads: tl.tensor, head_count: tl.tensor
) -> tl.tensor:
    slot = (row * partials.spans + span).to(tl.int64)
    return partials.data + (slot * head_count + heads) * (partials.value_dim + STATISTICS)


@triton.jit
def _write(
    out: Rows, tile: tl.tensor, sums: tl.tensor, sinks: tl.tensor, VALUES: tl.constexpr
) -> None:
    row, heads, dims = tile
    places = cells(out, row, heads[:, None] * VALUES + dims[None, :])
    tl.store(places, normalised(*sums, sinks, heads), (dims < VALUES)[None, :])


@triton.jit(do_not_specialize=["head_count"])
def attend_to_entries(
    out: Rows,
    q: Rows,
    part: PartKv,
    latest: Rows,
    chosen: Rows,
    window: PartKv,
    step: StepMetadata,
    partials: Partials,
    sinks: tl.tensor,
    scale: tl.tensor,
    head_count: tl.tensor,
    IS_PRECISE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:
    """If the grid's last axis has n programs, each takes every n-th span."""
    row, heads, dims = _own_tile(head_count, BLOCK_DV)
    if row >= row_count(out):
        return
    splits = tl.num_programs(2)
    first_of_window = (_attended(part, chosen, step, row) + SPAN - 1) // SPAN
    spans = first_of_window + (_attended(window, None, step, row) + SPAN - 1) // SPAN
    max_score, exp_sum, acc = _no_sums(BLOCK_DV)
    for span in range(tl.program_id(2), spans, splits):
        query = (q, row, heads, scale)
        sums = _no_sums(BLOCK_DV)
        if part is not None:
            sums = _over_span(sums, query, part, latest, chosen, step, span, IS_PRECISE, BLOCK_D)
        if window is not None:
            own = span - first_of_window
            sums = _over_span(sums, query, window, None, None, step, own, IS_PRECISE, BLOCK_D)
        span_max, span_sum, span_acc = sums
        if splits > 1:
            kept = _partial(partials, row, span, heads, head_count)
            tl.store(kept[:, None] + dims[None, :], span_acc, (dims < partials.value_dim)[None, :])
            tl.store(kept + partials.value_dim, span_max, tl.program_id(1) == 0)
            tl.store(kept + partials.value_dim + 1, span_sum, tl.program_id(1) == 0)
        max_score, exp_sum, acc = merged(max_score, exp_sum, acc, span_max, span_sum, span_acc)
    if splits == 1:
        _write(out, (row, heads, dims), (max_score, exp_sum, acc), sinks, partials.value_dim)


@triton.jit
def _over_span(
    sums: tl.tensor,
    query: tl.tensor,
    part: PartKv,
    latest: Rows,
    chosen: Rows,
    step: StepMetadata,
    span: tl.tensor,
    IS_PRECISE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Adds a span of a part's entries to the sums, if the row's list has such a span."""
    max_score, exp_sum, acc = sums
    q, row, heads, scale = query
    BLOCK_DV: tl.constexpr = acc.shape[1]
    source = source_of(part, step, row)
    oldest, _ = entries_seen(part, step, row)
    end = tl.minimum(_attended(part, chosen, step, row), span * SPAN + SPAN)
    for first in range(tl.maximum(span, 0) * SPAN, end, _ENTRIES):
        index = first + tl.arange(0, _ENTRIES)
        is_entry = index < end
        if chosen is None:
            numbers = oldest + index
        else:
            numbers = oldest + read(chosen, row, index, is_entry).to(tl.int32)
        scores = tl.full((_HEADS, _ENTRIES), 0.0, tl.float32)
        for start in range(0, part.entry_width, BLOCK_D):
            dims = start + tl.arange(0, BLOCK_D)[None, :]
            some_q = read(q, row, heads[:, None] * part.entry_width + dims, dims < part.entry_width)
            keys = read_entries(part, latest, source, numbers, is_entry, start, BLOCK_D)
            scores = multiply(some_q, tl.trans(keys), scores, IS_PRECISE)
        scores = tl.where(is_entry[None, :], scores * scale, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        kept = tl.exp2(max_score - new_max)
        max_score = new_max
        exp_sum = exp_sum * kept + tl.sum(weights, 1)
        first_value = tl.program_id(1) * BLOCK_DV
        values = read_entries(part, latest, source, numbers, is_entry, first_value, BLOCK_DV)
        acc = multiply(weights, values, acc * kept[:, None], IS_PRECISE)
    return max_score, exp_sum, acc


@triton.jit(do_not_specialize=["head_count"])
def merge_entry_spans(
    out: Rows,
    part: PartKv,
    chosen: Rows,
    window: PartKv,
    step: StepMetadata,
    partials: Partials,
    sinks: tl.tensor,
    head_count: tl.tensor,
    BLOCK_DV: tl.constexpr,
) -> None:
    row, heads, dims = _own_tile(head_count, BLOCK_DV)
    if row < row_count(out):
        spans = (_attended(part, chosen, step, row) + SPAN - 1) // SPAN
        spans += (_attended(window, None, step, row) + SPAN - 1) // SPAN
        max_score, exp_sum, acc = _no_sums(BLOCK_DV)
        for span in range(spans):
            kept = _partial(partials, row, span, heads, head_count)
            is_value = (dims < partials.value_dim)[None, :]
            values = tl.load(kept[:, None] + dims[None, :], is_value, other=0.0)
            statistics = (
                tl.load(kept + partials.value_dim),
                tl.load(kept + partials.value_dim + 1),
            )
            max_score, exp_sum, acc = merged(max_score, exp_sum, acc, *statistics, values)
        _write(out, (row, heads, dims), (max_score, exp_sum, acc), sinks, partials.value_dim)
