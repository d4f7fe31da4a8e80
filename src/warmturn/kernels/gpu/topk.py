"""An indexer's choice of entries: scores on the tensor cores, and then a radix select.

A score is kept as its rank: an int32, made from its bits, that sorts as the score does. Entries are
in one total order, by rank and then by position, so it does not matter how the search is split. In
a prefill, one program selects from all of a row's entries. In a decode, several select from a range
each, and `merge_ranges` selects from their results. Rows are taken in rounds, as many at a time as
fit in the scratch memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, cells, read, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.matmul import multiply
from warmturn.kernels.gpu.metadata import StepMetadata
from warmturn.kernels.gpu.parts import PartKv, entries_seen, part_kv, read_entries, source_of
from warmturn.kernels.step import Capacity

_SCORED_ENTRIES = 64  # in a tile
_SCORED_COLUMNS = 128
_SCORING_PROGRAMS = 1024  # These fill a device.
_SELECTED_ENTRIES = tl.constexpr(2048)  # in a tile
_SELECTING_PROGRAMS = 256
_MOST_RANGES = 16
_LEAST_RANGE = tl.constexpr(8)  # times k entries, since each range yields k of them
_LOWEST_RANK = tl.constexpr(-(1 << 31))
_HIGHEST_RANK = tl.constexpr((1 << 31) - 1)


class Scratch(NamedTuple):
    """Each row has three arrays: the ranks of each range's best entries, the numbers of those
    entries, and the ranks of all its entries."""

    data: Tensor
    stride: int
    numbers_at: tl.constexpr
    ranks_at: tl.constexpr


def _kept_words(op: ops.TopK) -> int:
    return _MOST_RANGES * op.out.width


def row_words(op: ops.TopK, capacity: Capacity) -> int:
    """The scratch memory that one row needs, in words of 4 bytes."""
    entries = capacity.context // op.part.rate + 1
    return 2 * _kept_words(op) + entries + -entries % 16


@lower_op.register
def _top_k(op: ops.TopK, context: LaunchContext) -> Iterator[Launch]:
    bucket = context.bucket
    k = op.out.width
    stride = row_words(op, bucket)
    places = map(tl.constexpr, (_kept_words(op), 2 * _kept_words(op)))
    scratch = Scratch(context.scratch.view(torch.int32), stride, *places)
    rows = min(bucket.rows, len(context.scratch) // stride)
    entries = bucket.context // op.part.rate
    ranges = min(_MOST_RANGES, _SELECTING_PROGRAMS // rows, entries // (_LEAST_RANGE.value * k) + 1)
    ranges = max(1, ranges)
    # A program takes a few tiles at least, since it first loads the queries.
    splits = max(1, min(_SCORING_PROGRAMS // rows, entries // (4 * _SCORED_ENTRIES)))
    dim = max(16, triton.next_power_of_2(op.part.entry_width))
    scoring = {
        "q": context.rows(op.q),
        "weights": context.rows(op.weights),
        "latest": context.rows(op.latest),
        "IS_PRECISE": context.is_precise,
        "BLOCK_E": _SCORED_ENTRIES,
        "BLOCK_H": max(16, triton.next_power_of_2(op.weights.width)),
        "BLOCK_D": min(dim, _SCORED_COLUMNS),
    }
    selecting = {"out": context.rows(op.out), "ranges": ranges}
    for first_row in range(0, bucket.rows, rows):
        count = min(rows, bucket.rows - first_row)
        common = {
            "part": part_kv(op.part, context),
            "step": context.step,
            "scratch": scratch,
            "first_row": first_row,
            "K": k,
        }
        yield Launch(score_entries, (count, splits), common | scoring, avoids_spills=True)
        yield Launch(select_entries, (count, ranges), common | selecting, warps=8)
        if ranges > 1:
            yield Launch(merge_ranges, (count,), common | selecting, warps=8)


@triton.jit
def _own_scratch(scratch: Scratch) -> tl.tensor:
    return scratch.data + tl.program_id(0).to(tl.int64) * scratch.stride


@triton.jit(do_not_specialize=["first_row"])
def score_entries(
    q: Rows,
    weights: Rows,
    part: PartKv,
    latest: Rows,
    step: StepMetadata,
    scratch: Scratch,
    first_row: tl.tensor,
    K: tl.constexpr,
    IS_PRECISE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """If a row has n programs, each scores every n-th tile of its entries, with all heads."""
    row = first_row + tl.program_id(0)
    if row >= row_count(q):
        return
    oldest, count = entries_seen(part, step, row)
    if count <= K:
        return
    source = source_of(part, step, row)
    heads = tl.arange(0, BLOCK_H)[None, :]
    is_head = heads < weights.width
    head_weights = read(weights, row, heads, is_head)
    dims = tl.arange(0, BLOCK_D)[:, None]
    queries = heads * part.entry_width + dims
    first_q = read(q, row, queries, is_head & (dims < part.entry_width))
    for first in range(tl.program_id(1) * BLOCK_E, count, tl.num_programs(1) * BLOCK_E):
        numbers = first + tl.arange(0, BLOCK_E)
        is_entry = numbers < count
        keys = read_entries(part, latest, source, oldest + numbers, is_entry, 0, BLOCK_D)
        products = multiply(keys, first_q, tl.full((BLOCK_E, BLOCK_H), 0.0, tl.float32), IS_PRECISE)
        for start in tl.static_range(BLOCK_D, part.entry_width, BLOCK_D):
            keys = read_entries(part, latest, source, oldest + numbers, is_entry, start, BLOCK_D)
            next_q = read(q, row, start + queries, is_head & (start + dims < part.entry_width))
            products = multiply(keys, next_q, products, IS_PRECISE)
        scores = tl.sum(tl.where(products < 0, 0.0, products) * head_weights, 1)
        tl.store(_own_scratch(scratch) + scratch.ranks_at + numbers, _rank_of(scores), is_entry)


@triton.jit
def _rank_of(scores: tl.tensor) -> tl.tensor:
    """Both zeros have one rank. NaN has the highest, as it has in PyTorch."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & _HIGHEST_RANK
    return tl.where(scores != scores, _HIGHEST_RANK, tl.where(bits < 0, -size, size))


@triton.jit
def _range_size(count: tl.tensor, ranges: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.maximum((count + 16 * ranges - 1) // (16 * ranges) * 16, _LEAST_RANGE * K)


@triton.jit(do_not_specialize=["first_row", "ranges"])
def select_entries(
    out: Rows,
    part: PartKv,
    step: StepMetadata,
    scratch: Scratch,
    first_row: tl.tensor,
    ranges: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Selects from one range of one row's entries. If it is the only range, that is the choice."""
    row = first_row + tl.program_id(0)
    if row >= row_count(out):
        return
    _, seen = entries_seen(part, step, row)
    size = _range_size(seen, ranges, K)
    first = tl.program_id(1) * size
    own = _own_scratch(scratch)
    ranks = own + scratch.ranks_at + first
    count = tl.minimum(size, seen - first)
    kept = own + tl.program_id(1) * K
    cut = _find_cut(ranks, count, K)
    length = 0
    for start in range(0, count, _SELECTED_ENTRIES):
        index = start + tl.arange(0, _SELECTED_ENTRIES)
        # A row that sees no more than k has no scores.
        found = tl.load(ranks + index, (index < count) & (seen > K), other=0)
        places, is_kept, cut, length = _keep(found, index < count, cut, length)
        if seen <= size:
            tl.store(cells(out, row, places), index.to(tl.float32), is_kept)
        else:
            tl.store(kept + places, found, is_kept)
            tl.store(kept + scratch.numbers_at + places, first + index, is_kept)


@triton.jit(do_not_specialize=["first_row", "ranges"])
def merge_ranges(
    out: Rows,
    part: PartKv,
    step: StepMetadata,
    scratch: Scratch,
    first_row: tl.tensor,
    ranges: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Selects from the ranges' best. All ranges but the last have k, so they lie end to end."""
    row = first_row + tl.program_id(0)
    if row >= row_count(out):
        return
    _, seen = entries_seen(part, step, row)
    size = _range_size(seen, ranges, K)
    if seen > size:
        kept = _own_scratch(scratch)
        count = seen // size * K + tl.minimum(seen % size, K)
        cut = _find_cut(kept, count, K)
        length = 0
        for start in range(0, count, _SELECTED_ENTRIES):
            index = start + tl.arange(0, _SELECTED_ENTRIES)
            found = tl.load(kept + index, index < count, other=0)
            numbers = tl.load(kept + scratch.numbers_at + index, index < count, other=0)
            places, is_kept, cut, length = _keep(found, index < count, cut, length)
            tl.store(cells(out, row, places), numbers.to(tl.float32), is_kept)


@triton.jit
def _find_cut(ranks: tl.tensor, count: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Returns the cut: the least rank among the best k, and how many of them have it. That rank is
    found a byte at a time, by counting. If there are at most k entries, it is below them all."""
    least = tl.full((), _LOWEST_RANK, tl.int32)
    ties = tl.full((), K, tl.int32)  # still wanted, of the ranks with the leading bytes of `least`
    if count > K:
        bins = tl.arange(0, 256)
        for shift in range(24, -8, -8):
            counts = tl.full((256,), 0, tl.int32)
            for start in range(0, count, _SELECTED_ENTRIES):
                index = start + tl.arange(0, _SELECTED_ENTRIES)
                digits = (tl.load(ranks + index, index < count) >> shift) - (least >> shift)
                is_counted = (index < count) & (digits >= 0) & (digits < 256)
                counts += tl.histogram(digits & 255, 256, is_counted)
            is_above = tl.cumsum(counts, 0, reverse=True) < ties
            ties -= tl.sum(tl.where(is_above, counts, 0), 0)
            least += tl.max(tl.where(is_above, 0, bins), 0) << shift
    return least, ties


@triton.jit
def _keep(ranks: tl.tensor, is_entry: tl.tensor, cut: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Takes the next tile, after `length` entries have been kept. Returns each entry's place among
    the kept, whether it is one of them, and the cut and the length for the tile after it."""
    least, ties = cut
    is_tie = (is_entry & (ranks == least)).to(tl.int32)
    is_kept = is_entry & ((ranks > least) | ((is_tie > 0) & (tl.cumsum(is_tie, 0) <= ties)))
    places = length + tl.cumsum(is_kept.to(tl.int32), 0) - 1
    cut = (least, ties - tl.sum(is_tie, 0))
    return places, is_kept, cut, length + tl.sum(is_kept.to(tl.int32), 0)
