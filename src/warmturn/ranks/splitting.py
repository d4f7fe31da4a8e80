"""Cuts one op into the share of one rank.

A product is cut by its output rows, and a mixer by its heads. An op that treats groups of columns
apart is cut wherever its inputs already are. Every other op is run whole by all ranks.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.ops import Matrix, Op, Tiles, Vector, View
from warmturn.kernels.step import PAGE_TOKENS


class _Columnwise(NamedTuple):
    """How an op is cut into groups of columns."""

    groups: Callable[[Any], int]
    cut: tuple[str, ...]  # The operands that have an equal part for each group.
    whole: tuple[str, ...] = ()


_COLUMNWISE: dict[type, _Columnwise] = {
    ops.Norm: _Columnwise(lambda op: op.x.width // op.group, ("out", "x", "weight", "bias")),
    ops.Rotate: _Columnwise(lambda op: op.x.width // op.head_dim, ("x",), ("angles",)),
    ops.Gate: _Columnwise(lambda op: op.gate.width, ("x", "gate")),
    ops.Scale: _Columnwise(lambda op: op.x.width, ("x",), ("factor",)),
    ops.PositionScale: _Columnwise(lambda op: op.x.width, ("x",)),
    ops.Decay: _Columnwise(lambda op: op.dt.width, ("out", "dt", "rate", "bias")),
    ops.Conv: _Columnwise(lambda op: len(op.state.offsets), ("x", "weight", "bias", "state")),
    ops.Combine: _Columnwise(lambda op: op.x.width, ("out", "x"), ("routes",)),
    ops.Copy: _Columnwise(lambda op: op.x.width, ("out", "x")),
    ops.Select: _Columnwise(lambda op: op.x.width, ("out", "x")),
}


def share(count: int, rank: int, size: int) -> range:
    """A rank's share of so many things. If there are fewer than ranks, several have the same."""
    start = count * rank // size
    return range(start, max(start + 1, count * (rank + 1) // size))


def inputs(op: Op) -> dict[str, View]:
    """The views that an op reads, by their fields. It reads `out` only to add to it."""
    views = {name: value for name, value in vars(op).items() if isinstance(value, View)}
    return {name: view for name, view in views.items() if name != "out" or vars(op).get("add")}


def outputs(op: Op) -> list[View]:
    """The views that an op changes. One without an `out` works in place."""
    match op:
        case ops.Store():
            return []
        case ops.Decay():
            return [op.out, op.dt]
    return [vars(op).get("out") or vars(op)["x"]]


def column_groups(op: Op) -> tuple[int, tuple[str, ...]] | None:
    """The number of an op's independent groups of columns, and the operands to cut with them."""
    rule = _COLUMNWISE.get(type(op))
    given = {name for name, value in vars(op).items() if isinstance(value, View | Vector | Tiles)}
    if rule and given <= {*rule.cut, *rule.whole}:
        return rule.groups(op), rule.cut
    return None


def cut(op: Op, names: Iterable[str], own: range, count: int) -> Op:
    """The op with only the `own` of the `count` equal parts of those operands."""
    if len(own) == count:
        return op
    parts: dict[str, Any] = {name: _part_of(getattr(op, name), own, count) for name in names}
    return replace(op, **parts)


def own_heads(op: Op, rank: int, size: int, kv_format: KvFormat) -> Op | None:
    """A mixer with only a rank's heads. Its state is still where a single rank would have it."""
    match op:
        case ops.Attention():
            heads = op.q.width // op.head_dim
            own, own_kv = _grouped_heads(heads, op.kv_heads, rank, size)
            head_bytes = attention_bytes(op, kv_format) // op.kv_heads
            narrowed = replace(
                op, kv_heads=len(own_kv), offset=op.offset + own_kv.start * head_bytes
            )
            with_queries = cut(narrowed, ("out", "q", "sinks"), own, heads)
            return cut(with_queries, ("k", "v"), own_kv, op.kv_heads)
        case ops.Scan():
            heads = op.strength.width
            key_heads = op.k.width // op.state.rows
            own, own_keys = _grouped_heads(heads, key_heads, rank, size)
            with_values = cut(op, ("out", "v", "decay", "strength", "skip", "state"), own, heads)
            return cut(with_values, ("q", "k"), own_keys, key_heads)
        case (
            ops.SparseAttention(part=ops.Part() as part)
            | ops.SparseAttention(window=ops.Part() as part)
        ):
            heads = op.q.width // part.entry_width
            return cut(op, ("out", "q", "sinks"), share(heads, rank, size), heads)
    return None


def own_rows(op: ops.Matmul, weight: Matrix, rows: range) -> ops.Matmul:
    """A product that gives only those columns of `out`. `weight` has only those rows."""
    bias = op.bias and _vector_part(op.bias, rows, op.weight.rows, op.weight.experts)
    out = replace(op.out, start=op.out.start + rows.start, width=len(rows))
    return replace(op, out=out, weight=weight, bias=bias)


def attention_bytes(op: ops.Attention, kv_format: KvFormat) -> int:
    """What its keys and values take of a page."""
    return PAGE_TOKENS * kv_format.size_bytes(op.kv_heads * op.head_dim * (1 if op.latent else 2))


def _grouped_heads(heads: int, kv_heads: int, rank: int, size: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. Ranks that have the same KV head share out its queries."""
    group = heads // kv_heads
    own_kv = share(kv_heads, rank, size)
    peers = [each for each in range(size) if share(kv_heads, each, size) == own_kv]
    own = share(group * len(own_kv), peers.index(rank), len(peers))
    first = group * own_kv.start
    return range(first + own.start, first + own.stop), own_kv


def _part_of(operand: View | Vector | Tiles | None, own: range, count: int) -> object:
    match operand:
        case View(buffer, start, width):
            return View(buffer, start + own.start * width // count, len(own) * width // count)
        case Tiles(offsets):
            each = len(offsets) // count
            return replace(operand, offsets=offsets[own.start * each : own.stop * each])
        case Vector():
            return _vector_part(operand, own, count)
    return None


def _vector_part(vector: Vector, own: range, count: int, experts: int = 0) -> Vector:
    """Some equal parts of its last dimension, or of each expert's values."""

    def read() -> Any:
        values = vector.read().view(experts, -1) if experts else vector.read()
        return values.unflatten(-1, (count, -1))[..., own.start : own.stop, :].flatten(-2).clone()

    return Vector(read)
