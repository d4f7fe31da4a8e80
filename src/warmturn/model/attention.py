"""The attention mixer, full or within a window."""

from dataclasses import dataclass, replace

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, BlockMask, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Out, RMSNorm, constant, linear, project, select, whole
from warmturn.model.rope import Rope
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision

MAX_HEAD_DIM = 1024  # as in csrc/attention.h
_MAX_GROUP = 256  # query heads for each KV head


@dataclass(frozen=True)
class Kv:
    """What a layer caches."""

    heads: int
    head_dim: int
    window: int = 0
    is_latent: bool = False

    @property
    def elements(self) -> int:
        """For each token."""
        return self.heads * self.head_dim * (1 if self.is_latent else 2)


@dataclass(frozen=True)
class AttentionLayer:
    """A layer of grouped-query attention, full or with a sliding window."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int = 0  # counts the token itself; 0 is full attention
    qk_norm: RMSNorm | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # q_proj also holds, for each head, a gate on its output
    sinks: bool = False
    v_norm_eps: float | None = None  # of a norm without weights
    v_from_k: bool = False  # through that norm
    borrows_kv: bool = False  # from the last layer of its class that has its own
    first: int = 0  # the first position that later ones see
    reach: int = 0  # This and the next are for a drafter's head, and are as in `ops.Attention`.
    block: BlockMask = BlockMask.NONE
    name: str = "self_attn"
    fused_qkv: bool = False  # one stored matrix, qkv_proj, holds all three
    qk_norm_per_head: bool = True  # or else over all heads at once
    head_gates: bool = False  # g_proj holds one gate for each head's output
    query_growth: tuple[float, int] | None = None  # the growth and period of `ops.PositionScale`

    def __post_init__(self) -> None:
        group, rest = divmod(self.heads, self.kv_heads)
        if rest or group > _MAX_GROUP or self.head_dim > MAX_HEAD_DIM:
            raise SetupError(
                f"num_attention_heads={self.heads} with num_key_value_heads={self.kv_heads} "
                f"and head_dim={self.head_dim} is not supported"
            )

    @property
    def kv(self) -> Kv:
        return Kv(self.kv_heads, self.head_dim, self.window)

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name = f"{prefix}.{self.name}."
        dim = self.head_dim
        owns = not self.borrows_kv
        q_width, k_width = self.heads * dim, self.kv_heads * dim * owns
        v_width = 0 if self.v_from_k else k_width
        widths = {"q_proj": q_width * (1 + self.gated), "k_proj": k_width, "v_proj": v_width}
        if self.fused_qkv:
            widths = {"qkv_proj": sum(widths.values())}
        parts = [part for part in whole(name, x, **widths) if part.span]
        if self.gated:
            query = parts.pop(0)
            halves = [Rows(query.name, query.shape, start, dim) for start in query.span[::dim]]
            parts = halves[::2] + parts + halves[1::2]
        projected = linear(graph, x, "qkv", parts, self.qkv_bias, Precision.BYTES)
        q, k, v, gate = projected.split(q_width, k_width, v_width, q_width * self.gated)
        if not owns:  # checkpoints may hold them all the same
            graph.weights.ignore(f"{name}k_", f"{name}v_")
        elif self.v_norm_eps is not None:
            source, v = (k, k.like("values")) if self.v_from_k else (v, v)
            graph.add(ops.Norm(v, source, constant(1, k_width), dim, self.v_norm_eps))
        for norm, view in (("q_norm", q), ("k_norm", k)):
            if self.qk_norm and view.width:
                group = dim if self.qk_norm_per_head else view.width
                self.qk_norm.record_per_head(graph, name + norm, view, group)
        if self.rope:
            self.rope.record(graph, projected.split(q_width + k_width)[0], dim)
        if self.query_growth:
            graph.add(ops.PositionScale(q, *self.query_growth))

        mixed, offset = q.like("mixed"), graph.kv_offset(self.window, self.kv.elements, owns)
        sinks = graph.weights.vector(f"{name}sinks", self.heads) if self.sinks else None
        keys, values = (k, v) if owns else (None, None)
        how = self.kv_heads, dim, self.scale, self.window, offset
        op = ops.Attention(mixed, q, keys, values, *how, sinks=sinks)
        graph.add(replace(op, first=self.first, reach=self.reach, block=self.block))
        if self.block:
            mixed = select(graph, mixed)
        if self.head_gates:
            rows = whole(name, x, g_proj=self.heads)
            gate = linear(graph, x, "head gates", rows, precision=Precision.STORED)
        if self.gated or self.head_gates:
            graph.add(ops.Gate(mixed, gate, Activation.SIGMOID))
        project(graph, mixed, f"{name}o_proj", out, self.out_bias)
