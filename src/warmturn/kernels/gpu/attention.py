"""Full, sliding-window and latent attention, straight from the pool's pages.

The online softmax of each span of 256 absolute positions is computed from nothing, and the spans
are merged in order. So the result is the same whether one program takes all of a query's spans, as
in a prefill, or they are shared out and `merge_spans` merges them, as in a long decode (split-KV).
Both run the same compiled kernel, and merging adds nothing across lanes. A tile of keys that a
query cannot see leaves its sums exactly as they were, so its neighbours in a tile of queries do not
matter either.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import triton
import triton.language as tl

from warmturn.kernels import ops
from warmturn.kernels.gpu import metadata
from warmturn.kernels.gpu.buffers import Rows, cells
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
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
from warmturn.kernels.gpu.matmul import multiply
from warmturn.kernels.gpu.metadata import (
    ANCHOR,
    CHUNK_COUNT,
    FIRST_PARTIAL,
    FIRST_ROW,
    POSITION,
    ROWS,
    StepMetadata,
    header_of,
)
from warmturn.kernels.step import PAGE_TOKENS

SPAN = tl.constexpr(metadata.SPAN_TOKENS)
LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are scaled by this, for `exp2`.
NO_SCORE = tl.constexpr(-1.0e30)  # It is finite, so that two of them have the difference 0.
STATISTICS = tl.constexpr(16)  # Floats after a partial's values: its maximum, its sum, and padding.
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


def _tile(op: ops.Attention, context: LaunchContext) -> Tile:
    """A program holds two sums of values. These are the largest tiles that do not spill."""
    architecture = context.target.architecture
    if context.is_precise:
        return Tile(queries=16, warps=4)
    if context.target.is_amd:
        return Tile(warps=4)
    if architecture.startswith("sm_10"):
        return Tile(most_values=64)
    if architecture == "sm_90" and not context.kv_format.values_per_scale and op.head_dim <= 256:
        return Tile(keys=64 if op.head_dim <= 128 else PAGE_TOKENS, warps=4)
    return Tile()


def partial_floats(op: ops.Attention) -> int:
    """The size of one token's result for one span."""
    return int(op.q.width // op.head_dim * (op.head_dim + STATISTICS.value))


@lower_op.register
def _attention(op: ops.Attention, context: LaunchContext) -> Iterator[Launch]:
    yield from store_launches(op, context)
    bucket = context.bucket
    heads = op.q.width // op.head_dim
    group = heads // op.kv_heads
    dim = max(16, triton.next_power_of_2(op.head_dim))
    tile = _tile(op, context)
    values = min(dim, tile.most_values)
    splits = min(max(_LEAST_SPLITS, _SPLITS // bucket.chunks), metadata.spans_in(bucket.context))
    common = {
        "out": context.rows(op.out),
        "step": context.step,
        "partials": context.partials,
        "sinks": context.vector(op.sinks),
        "window": op.window or op.reach or _NO_WINDOW,
        "HEAD_DIM": op.head_dim,
        "HEADS": heads,
    }
    arguments = common | {
        "q": context.rows(op.q),
        **kv_arguments(op, context),
        "scale": op.scale * LOG2_E.value,
        "first_visible": op.first,
        "splits": splits,
        "split_programs": splits * bucket.chunks,
        "IS_PRECISE": context.is_precise,
        "ONLY_BLOCKS": bool(op.block),
        "SEES_AHEAD": op.block == ops.BlockMask.BIDIRECTIONAL,
        "GROUP": group,
        "BLOCK_Q": tile.queries,
        "BLOCK_K": tile.keys,
        "BLOCK_D": dim if dim <= _WIDEST_WHOLE_HEAD else 64,
        "BLOCK_DV": values,
    }
    programs = (splits + 1) * bucket.chunks + bucket.rows * group // tile.queries
    grid = (programs, op.kv_heads, triton.cdiv(op.head_dim, values))
    yield Launch(attend, grid, arguments, tile.warps, stages=2)
    merged_heads = max(1, _MERGED_CELLS // dim)
    grid_of_heads = (bucket.chunks, triton.cdiv(heads, merged_heads))
    yield Launch(merge_spans, grid_of_heads, common | {"BLOCK_HEADS": merged_heads, "BLOCK_D": dim})


@triton.jit(do_not_specialize=["first_piece", "splits", "split_programs"])
def attend(
    out: Rows,
    q: Rows,
    kv: LayerKv,
    first_piece: tl.tensor,
    step: StepMetadata,
    partials: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    first_visible: tl.tensor,
    splits: tl.tensor,
    split_programs: tl.tensor,
    IS_PRECISE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    ONLY_BLOCKS: tl.constexpr,
    SEES_AHEAD: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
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
        chunk, first_task = _find_tile(step, program - split_programs, GROUP, BLOCK_Q)
    if chunk >= tl.load(step.data + CHUNK_COUNT):
        return
    header = header_of(step, chunk)
    first_partial = tl.load(header + FIRST_PARTIAL)
    if is_split != (first_partial >= 0):
        return
    count = tl.load(header + ROWS)
    position = tl.load(header + POSITION)
    anchor = tl.load(header + ANCHOR)
    if ONLY_BLOCKS and anchor > position:
        return
    tiles = (count * GROUP + BLOCK_Q - 1) // BLOCK_Q
    first_span, spans = _spans_of(header, window)
    tasks = tl.where(is_split, tiles * spans, tl.minimum(tiles, first_task + 1))
    for task in range(first_task, tasks, splits):
        first_query = (tiles - 1 - task % tiles) * BLOCK_Q  # The longest goes first.
        queries = first_query + tl.arange(0, BLOCK_Q)
        last_token = tl.minimum((first_query + BLOCK_Q - 1) // GROUP, count - 1)
        tokens = tl.minimum(queries // GROUP, last_token)
        heads = tl.program_id(1) * GROUP + queries % GROUP
        rows = tl.load(header + FIRST_ROW) + tokens
        low = tl.maximum(tl.minimum(position + first_query // GROUP, anchor) - window + 1, 0)
        high = position + (count if SEES_AHEAD else last_token + 1)
        span = first_span + task // tiles
        if is_split:
            low = tl.maximum(low, span * SPAN)
            high = tl.minimum(high, span * SPAN + SPAN)
        newest = position + tokens
        oldest = tl.minimum(newest, anchor) - window + 1
        oldest = tl.minimum(newest, tl.maximum(oldest, first_visible))
        if SEES_AHEAD:
            newest = tl.maximum(newest, position + count - 1)
        dims = tl.program_id(2) * BLOCK_DV + tl.arange(0, BLOCK_DV)
        max_score, exp_sum, acc = _over_keys(
            cells(q, rows, heads * HEAD_DIM),
            kv,
            step.data + tl.load(header + kv.table),
            own_piece(kv, first_piece),
            (low, high, oldest, newest),
            dims,
            scale,
            IS_PRECISE,
            BLOCK_K,
            BLOCK_D,
        )
        is_query = queries < count * GROUP
        is_cell = is_query[:, None] & (dims < HEAD_DIM)[None, :]
        if is_split:
            slots = first_partial + tokens * spans + span - first_span
            own = partials + (slots.to(tl.int64) * HEADS + heads) * (HEAD_DIM + STATISTICS)
            tl.store(own[:, None] + dims[None, :], acc, is_cell)
            tl.store(own + HEAD_DIM, max_score, is_query & (tl.program_id(2) == 0))
            tl.store(own + HEAD_DIM + 1, exp_sum, is_query & (tl.program_id(2) == 0))
        else:
            result = normalised(max_score, exp_sum, acc, sinks, heads)
            tl.store(cells(out, rows, heads * HEAD_DIM)[:, None] + dims[None, :], result, is_cell)


@triton.jit
def _find_tile(
    step: StepMetadata, number: tl.tensor, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr
) -> tl.tensor:
    """Returns a chunk and one of its tiles. Tiles are numbered so that each chunk's first follows
    from its own header, which leaves some numbers unused."""
    low = 0
    high = tl.load(step.data + CHUNK_COUNT)
    low_number = 0
    while high - low > 1:
        middle = (low + high) // 2
        its_number = tl.load(header_of(step, middle) + FIRST_ROW) * GROUP // BLOCK_Q + middle
        if its_number <= number:
            low = middle
            low_number = its_number
        else:
            high = middle
    return low, number - low_number


@triton.jit
def _spans_of(header: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The first span that a chunk sees, and how many it sees."""
    position = tl.load(header + POSITION)
    first_span = tl.maximum(tl.minimum(position, tl.load(header + ANCHOR)) - window + 1, 0) // SPAN
    return first_span, (position + tl.load(header + ROWS) + SPAN - 1) // SPAN - first_span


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
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Attends to the keys from `low` up to `high`, of which each query sees those from its `oldest`
    to its `newest`. Returns each query's highest score, its total weight and its mixed values."""
    low, high, oldest, newest = bounds
    BLOCK_Q: tl.constexpr = queries.shape[0]
    dims = tl.arange(0, BLOCK_D)
    if kv.dim <= BLOCK_D:
        whole_q = tl.load(queries[:, None] + dims[None, :], (dims < kv.dim)[None, :], other=0.0)
        if not IS_PRECISE:
            whole_q = whole_q.to(tl.bfloat16)
    no_max = tl.full((BLOCK_Q,), NO_SCORE, tl.float32)
    no_sum = tl.full((BLOCK_Q,), 0.0, tl.float32)
    no_acc = tl.full((BLOCK_Q, value_dims.shape[0]), 0.0, tl.float32)
    max_score, exp_sum, acc = no_max, no_sum, no_acc
    span_max, span_sum, span_acc = no_max, no_sum, no_acc
    for tile in range(low // BLOCK_K, (high + BLOCK_K - 1) // BLOCK_K):
        keys = tile * BLOCK_K + tl.arange(0, BLOCK_K)
        # Other pages may be missing, and any other token's place may hold anything.
        pages = keys // PAGE if BLOCK_K > PAGE else tile  # One page needs only one address.
        is_there = (pages >= low // PAGE) & (pages <= (high - 1) // PAGE)
        has_page = tl.broadcast_to(is_there, keys.shape)
        has_token = (keys >= low) & (keys < high)
        pieces = pieces_at(kv, table, pages, piece, is_there)
        scores = tl.full((BLOCK_Q, BLOCK_K), 0.0, tl.float32)
        if kv.dim <= BLOCK_D:
            scores = multiply(whole_q, _keys(kv, pieces, keys, dims, has_page), scores, IS_PRECISE)
        else:
            for start in range(0, kv.dim, BLOCK_D):
                part = start + dims
                q = tl.load(queries[:, None] + part[None, :], (part < kv.dim)[None, :], other=0.0)
                scores = multiply(q, _keys(kv, pieces, keys, part, has_page), scores, IS_PRECISE)
        if kv.scales > 0:
            scores *= tl.load(scales_in(kv, pieces, keys), has_page).to(tl.float32)[None, :]
        is_seen = (keys[None, :] >= oldest[:, None]) & (keys[None, :] <= newest[:, None])
        scores = tl.where(is_seen, scores * scale, -float("inf"))
        new_max = tl.maximum(span_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        kept = tl.exp2(span_max - new_max)
        span_max = new_max
        span_sum = span_sum * kept + tl.sum(weights, 1)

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
        span_acc = multiply(weights, values, span_acc * kept[:, None], IS_PRECISE)
        if (tile + 1) % (SPAN // BLOCK_K) == 0:
            max_score, exp_sum, acc = merged(max_score, exp_sum, acc, span_max, span_sum, span_acc)
            span_max, span_sum, span_acc = no_max, no_sum, no_acc
    return merged(max_score, exp_sum, acc, span_max, span_sum, span_acc)


@triton.jit
def _keys(
    kv: LayerKv, pieces: tl.tensor, keys: tl.tensor, dims: tl.tensor, has_page: tl.tensor
) -> tl.tensor:
    """Returns [dimension, key]. It is masked by whole pages, so that it loads whole vectors."""
    places = (pieces + keys % PAGE)[None, :] + dims[:, None] * PAGE
    return widen(kv, tl.load(places, has_page[None, :] & (dims < kv.dim)[:, None], other=0))


@triton.jit
def merged(
    max_score: tl.tensor,
    exp_sum: tl.tensor,
    acc: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_acc: tl.tensor,
) -> tl.tensor:
    """If either side has seen no key, the result is exactly the other side."""
    new_max = tl.maximum(max_score, next_max)
    share = tl.exp2(max_score - new_max)
    next_share = tl.exp2(next_max - new_max)
    return (
        new_max,
        exp_sum * share + next_sum * next_share,
        acc * share[:, None] + next_acc * next_share[:, None],
    )


@triton.jit
def normalised(
    max_score: tl.tensor, exp_sum: tl.tensor, acc: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + heads) * LOG2_E - max_score)
    return acc * (1 / exp_sum)[:, None]


@triton.jit
def merge_spans(
    out: Rows,
    step: StepMetadata,
    partials: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Merges the spans of a split chunk, for some of its heads."""
    if tl.program_id(0) >= tl.load(step.data + CHUNK_COUNT):
        return
    header = header_of(step, tl.program_id(0))
    first_partial = tl.load(header + FIRST_PARTIAL)
    if first_partial >= 0:
        count = tl.load(header + ROWS)
        _, spans = _spans_of(header, window)
        heads = tl.minimum(tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), HEADS - 1)
        dims = tl.arange(0, BLOCK_D)[None, :]
        for token in range(count):
            max_score = tl.full((BLOCK_HEADS,), NO_SCORE, tl.float32)
            exp_sum = tl.full((BLOCK_HEADS,), 0.0, tl.float32)
            acc = tl.full((BLOCK_HEADS, BLOCK_D), 0.0, tl.float32)
            for span in tl.range(spans, num_stages=4):
                slot = first_partial + token * spans + span
                own = partials + (slot.to(tl.int64) * HEADS + heads) * (HEAD_DIM + STATISTICS)
                values = tl.load(own[:, None] + dims, dims < HEAD_DIM, other=0.0)
                statistics = (tl.load(own + HEAD_DIM), tl.load(own + HEAD_DIM + 1))
                max_score, exp_sum, acc = merged(max_score, exp_sum, acc, *statistics, values)
            places = cells(
                out, tl.load(header + FIRST_ROW) + token, heads[:, None] * HEAD_DIM + dims
            )
            tl.store(places, normalised(max_score, exp_sum, acc, sinks, heads), dims < HEAD_DIM)
