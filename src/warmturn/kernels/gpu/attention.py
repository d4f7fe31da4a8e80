"""Full, sliding-window and latent attention, straight from the pool's pages.

The softmax of each span of 256 absolute positions is computed from nothing, and the spans are
merged in order. So the result is the same whether one program takes all of a query's spans, as in a
prefill, or they are shared out and `merge_spans` merges them, as in a long decode. Both run the
same compiled kernel, and merging adds nothing across lanes. A tile of keys that a query cannot see
leaves its sums exactly as they were, so its neighbours in a tile of queries do not matter either.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import triton
import triton.language as tl

from warmturn.kernels import ops
from warmturn.kernels.gpu import metadata
from warmturn.kernels.gpu.activations import Rows, cells
from warmturn.kernels.gpu.frame import Frame, launches
from warmturn.kernels.gpu.kv import (
    PAGE,
    LayerKv,
    is_finite,
    kv_arguments,
    own_piece,
    pieces_at,
    scales_in,
    store_launches,
    widen,
)
from warmturn.kernels.gpu.metadata import (
    CHUNK_COUNT,
    FIRST_PARTIAL,
    FIRST_ROW,
    POSITION,
    ROWS,
    Step,
    record_of,
)
from warmturn.kernels.gpu.products import multiply
from warmturn.kernels.gpu.streams import Launch
from warmturn.kernels.step import PAGE_TOKENS

_SPAN = tl.constexpr(metadata.SPAN_TOKENS)
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are kept as powers of two.
_NO_SCORE = tl.constexpr(-1.0e30)  # It is finite, so that two of them have the difference 0.
_STATISTICS = tl.constexpr(16)  # Floats after a partial's values: its peak, its total, and padding.
_NO_WINDOW = 1 << 30

_WIDEST_WHOLE_HEAD = 256  # A wider one, such as a latent, is multiplied a part at a time.
_SPLITS = 64  # Programs that share one KV head's spans, for a lone decode.
_LEAST_SPLITS = 8
_MERGED_CELLS = 512


@dataclass(frozen=True)
class Tile:
    """The work of one program. It is the same for every size of step."""

    queries: int = 64
    keys: int = PAGE_TOKENS
    most_values: int = 128  # A wider head's values are shared among programs.
    warps: int = 8


def _tile(op: ops.Attention, frame: Frame) -> Tile:
    """A program holds two sums of values. These are the largest tiles that do not spill."""
    architecture = frame.target.architecture
    if frame.is_precise:
        return Tile(queries=16, warps=4)
    if frame.target.is_amd:
        return Tile(warps=4)
    if architecture.startswith("sm_10"):
        return Tile(most_values=64)
    if architecture == "sm_90" and not frame.kv_format.values_per_scale and op.head_dim <= 256:
        return Tile(keys=64 if op.head_dim <= 128 else PAGE_TOKENS, warps=4)
    return Tile()


def partial_floats(op: ops.Attention) -> int:
    """The size of one token's result for one span."""
    return int(op.q.width // op.head_dim * (op.head_dim + _STATISTICS.value))


@launches.register
def _attention(op: ops.Attention, frame: Frame) -> Iterator[Launch]:
    yield from store_launches(op, frame)
    bucket = frame.bucket
    heads = op.q.width // op.head_dim
    group = heads // op.kv_heads
    dim = max(16, triton.next_power_of_2(op.head_dim))
    tile = _tile(op, frame)
    values = min(dim, tile.most_values)
    splits = min(max(_LEAST_SPLITS, _SPLITS // bucket.chunks), metadata.spans_in(bucket.context))
    common = {
        "out": frame.rows(op.out),
        "step": frame.step,
        "partials": frame.partials,
        "sinks": frame.vector(op.sinks),
        "window": op.window or _NO_WINDOW,
        "DIM": op.head_dim,
        "HEADS": heads,
    }
    arguments = common | {
        "q": frame.rows(op.q),
        **kv_arguments(op, frame),
        "scale": op.scale * _LOG2_E.value,
        "first": 0 if op.window else op.first,
        "splits": splits,
        "split_programs": splits * bucket.chunks,
        "IS_PRECISE": frame.is_precise,
        "GROUP": group,
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "DIMS": dim if dim <= _WIDEST_WHOLE_HEAD else 64,
        "VALUES": values,
    }
    programs = (splits + 1) * bucket.chunks + bucket.rows * group // tile.queries
    grid = (programs, op.kv_heads, triton.cdiv(op.head_dim, values))
    yield Launch(attend, grid, arguments, tile.warps, stages=2)
    merged = max(1, _MERGED_CELLS // dim)
    grid_of_heads = (bucket.chunks, triton.cdiv(heads, merged))
    yield Launch(merge_spans, grid_of_heads, common | {"MERGED": merged, "DIMS": dim})


@triton.jit(do_not_specialize=["first_piece", "splits", "split_programs"])
def attend(
    out: Rows,
    q: Rows,
    kv: LayerKv,
    first_piece: tl.tensor,
    step: Step,
    partials: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    split_programs: tl.tensor,
    IS_PRECISE: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A query is one head of one token, and a tile has consecutive queries of one KV head. Each of
    the first `split_programs` takes every few spans of a split chunk. Each of the rest takes one
    tile of another chunk, through all of its spans."""
    program = tl.program_id(0)
    is_split = program < split_programs
    if is_split:
        chunk = program // splits
        first_task = program % splits
    else:
        chunk, first_task = _find_tile(step, program - split_programs, GROUP, QUERIES)
    if chunk >= tl.load(step.data + CHUNK_COUNT):
        return
    record = record_of(step, chunk)
    first_partial = tl.load(record + FIRST_PARTIAL)
    if is_split != (first_partial >= 0):
        return
    count = tl.load(record + ROWS)
    position = tl.load(record + POSITION)
    tiles = (count * GROUP + QUERIES - 1) // QUERIES
    first_span, spans = _spans_of(position, count, window)
    tasks = tl.where(is_split, tiles * spans, tl.minimum(tiles, first_task + 1))
    for task in range(first_task, tasks, splits):
        first_query = (tiles - 1 - task % tiles) * QUERIES  # The longest goes first.
        queries = first_query + tl.arange(0, QUERIES)
        last_token = tl.minimum((first_query + QUERIES - 1) // GROUP, count - 1)
        tokens = tl.minimum(queries // GROUP, last_token)
        heads = tl.program_id(1) * GROUP + queries % GROUP
        rows = tl.load(record + FIRST_ROW) + tokens
        low = tl.maximum(position + first_query // GROUP - window + 1, 0)
        high = position + last_token + 1
        span = first_span + task // tiles
        if is_split:
            low = tl.maximum(low, span * _SPAN)
            high = tl.minimum(high, span * _SPAN + _SPAN)
        newest = position + tokens
        oldest = tl.minimum(newest, tl.maximum(newest - window + 1, first))
        dims = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
        peak, total, mixed = _over_keys(
            cells(q, rows, heads * DIM),
            kv,
            step.data + tl.load(record + kv.table),
            own_piece(kv, first_piece),
            (low, high, oldest, newest),
            dims,
            scale,
            IS_PRECISE,
            KEYS,
            DIMS,
        )
        is_query = queries < count * GROUP
        is_cell = is_query[:, None] & (dims < DIM)[None, :]
        if is_split:
            slots = first_partial + tokens * spans + span - first_span
            own = partials + (slots.to(tl.int64) * HEADS + heads) * (DIM + _STATISTICS)
            tl.store(own[:, None] + dims[None, :], mixed, is_cell)
            tl.store(own + DIM, peak, is_query & (tl.program_id(2) == 0))
            tl.store(own + DIM + 1, total, is_query & (tl.program_id(2) == 0))
        else:
            result = _normalised(peak, total, mixed, sinks, heads)
            tl.store(cells(out, rows, heads * DIM)[:, None] + dims[None, :], result, is_cell)


@triton.jit
def _find_tile(
    step: Step, number: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tensor:
    """Returns a chunk and one of its tiles. Tiles are numbered so that each chunk's first follows
    from its own record, which leaves some numbers unused."""
    low = 0
    high = tl.load(step.data + CHUNK_COUNT)
    low_number = 0
    while high - low > 1:
        middle = (low + high) // 2
        its_number = tl.load(record_of(step, middle) + FIRST_ROW) * GROUP // QUERIES + middle
        if its_number <= number:
            low = middle
            low_number = its_number
        else:
            high = middle
    return low, number - low_number


@triton.jit
def _spans_of(position: tl.tensor, count: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The first span that a chunk sees, and how many it sees."""
    first_span = tl.maximum(position - window + 1, 0) // _SPAN
    return first_span, (position + count + _SPAN - 1) // _SPAN - first_span


@triton.jit
def _over_keys(
    queries: tl.tensor,
    kv: LayerKv,
    table: tl.tensor,
    piece: tl.tensor,
    bounds: tl.tensor,
    value_dims: tl.tensor,
    scale: tl.tensor,
    IS_PRECISE: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Attends to the keys from `low` up to `high`, of which each query sees those from its `oldest`
    to its `newest`. Returns each query's highest score, its total weight and its mixed values."""
    low, high, oldest, newest = bounds
    QUERIES: tl.constexpr = queries.shape[0]
    dims = tl.arange(0, DIMS)
    if kv.dim <= DIMS:
        whole_q = tl.load(queries[:, None] + dims[None, :], (dims < kv.dim)[None, :], other=0.0)
        if not IS_PRECISE:
            whole_q = whole_q.to(tl.bfloat16)
    no_peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
    no_total = tl.full((QUERIES,), 0.0, tl.float32)
    no_values = tl.full((QUERIES, value_dims.shape[0]), 0.0, tl.float32)
    peak, total, mixed = no_peak, no_total, no_values
    span_peak, span_total, span_mixed = no_peak, no_total, no_values
    for tile in range(low // KEYS, (high + KEYS - 1) // KEYS):
        keys = tile * KEYS + tl.arange(0, KEYS)
        # Other pages may be missing, and any other token's place may hold anything.
        pages = keys // PAGE if KEYS > PAGE else tile  # One page needs only one address.
        is_there = (pages >= low // PAGE) & (pages <= (high - 1) // PAGE)
        has_page = tl.broadcast_to(is_there, keys.shape)
        has_token = (keys >= low) & (keys < high)
        pieces = pieces_at(kv, table, pages, piece, is_there)
        scores = tl.full((QUERIES, KEYS), 0.0, tl.float32)
        if kv.dim <= DIMS:
            scores = multiply(whole_q, _keys(kv, pieces, keys, dims, has_page), scores, IS_PRECISE)
        else:
            for start in range(0, kv.dim, DIMS):
                part = start + dims
                q = tl.load(queries[:, None] + part[None, :], (part < kv.dim)[None, :], other=0.0)
                scores = multiply(q, _keys(kv, pieces, keys, part, has_page), scores, IS_PRECISE)
        if kv.scales > 0:
            scores *= tl.load(scales_in(kv, pieces, keys), has_page).to(tl.float32)[None, :]
        is_seen = (keys[None, :] >= oldest[:, None]) & (keys[None, :] <= newest[:, None])
        scores = tl.where(is_seen, scores * scale, -float("inf"))
        new_peak = tl.maximum(span_peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        kept = tl.exp2(span_peak - new_peak)
        span_peak = new_peak
        span_total = span_total * kept + tl.sum(weights, 1)

        if kv.is_latent:
            values = _keys(kv, pieces, keys, value_dims, has_page)
            is_kept = has_token[None, :] & is_finite(values)  # See `store_kv` for why.
            values = tl.trans(tl.where(is_kept, values, tl.zeros_like(values)))
        else:
            pieces = pieces_at(kv, table, pages, piece + 1, is_there)
            places = (pieces + keys % PAGE * kv.dim)[:, None] + value_dims[None, :]
            is_value = has_token[:, None] & (value_dims < kv.dim)[None, :]
            values = widen(kv, tl.load(places, is_value, other=0))
        if kv.scales > 0:
            scales = tl.load(scales_in(kv, pieces, keys), has_page).to(tl.float32)
            weights = tl.where(is_seen, weights * scales[None, :], 0.0)
        span_mixed = multiply(weights, values, span_mixed * kept[:, None], IS_PRECISE)
        if (tile + 1) % (_SPAN // KEYS) == 0:
            peak, total, mixed = _merged(peak, total, mixed, span_peak, span_total, span_mixed)
            span_peak, span_total, span_mixed = no_peak, no_total, no_values
    return _merged(peak, total, mixed, span_peak, span_total, span_mixed)


@triton.jit
def _keys(
    kv: LayerKv, pieces: tl.tensor, keys: tl.tensor, dims: tl.tensor, has_page: tl.tensor
) -> tl.tensor:
    """Returns [dimension, key]. It is masked by whole pages, so that it loads whole vectors."""
    places = (pieces + keys % PAGE)[None, :] + dims[:, None] * PAGE
    return widen(kv, tl.load(places, has_page[None, :] & (dims < kv.dim)[:, None], other=0))


@triton.jit
def _merged(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_mixed: tl.tensor,
) -> tl.tensor:
    """If either side has seen no key, the result is exactly the other side."""
    new_peak = tl.maximum(peak, next_peak)
    share = tl.exp2(peak - new_peak)
    next_share = tl.exp2(next_peak - new_peak)
    return (
        new_peak,
        total * share + next_total * next_share,
        mixed * share[:, None] + next_mixed * next_share[:, None],
    )


@triton.jit
def _normalised(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return mixed * (1 / total)[:, None]


@triton.jit
def merge_spans(
    out: Rows,
    step: Step,
    partials: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    MERGED: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Merges the spans of a split chunk, for some of its heads."""
    if tl.program_id(0) >= tl.load(step.data + CHUNK_COUNT):
        return
    record = record_of(step, tl.program_id(0))
    first_partial = tl.load(record + FIRST_PARTIAL)
    if first_partial >= 0:
        count = tl.load(record + ROWS)
        _, spans = _spans_of(tl.load(record + POSITION), count, window)
        heads = tl.minimum(tl.program_id(1) * MERGED + tl.arange(0, MERGED), HEADS - 1)
        dims = tl.arange(0, DIMS)[None, :]
        for token in range(count):
            peak = tl.full((MERGED,), _NO_SCORE, tl.float32)
            total = tl.full((MERGED,), 0.0, tl.float32)
            mixed = tl.full((MERGED, DIMS), 0.0, tl.float32)
            for span in tl.range(spans, num_stages=4):
                slot = first_partial + token * spans + span
                own = partials + (slot.to(tl.int64) * HEADS + heads) * (DIM + _STATISTICS)
                values = tl.load(own[:, None] + dims, dims < DIM, other=0.0)
                statistics = (tl.load(own + DIM), tl.load(own + DIM + 1))
                peak, total, mixed = _merged(peak, total, mixed, *statistics, values)
            places = cells(out, tl.load(record + FIRST_ROW) + token, heads[:, None] * DIM + dims)
            tl.store(places, _normalised(peak, total, mixed, sinks, heads), dims < DIM)
