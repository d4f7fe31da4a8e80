"""The attention mixer, full or within a window."""

from dataclasses import dataclass

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Projection, RMSNorm, linear, project
from warmturn.model.rope import Rope
from warmturn.model.weights import Rows

_MAX_HEAD_DIM, _MAX_GROUP = 1024, 256  # what the native kernel's scratch holds


@dataclass(frozen=True)
class Attention:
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

    def __post_init__(self) -> None:
        group, rest = divmod(self.heads, self.kv_heads)
        if rest or group > _MAX_GROUP or self.head_dim > _MAX_HEAD_DIM:
            raise SetupError(
                f"num_attention_heads={self.heads} with num_key_value_heads={self.kv_heads} "
                f"and head_dim={self.head_dim} is not supported"
            )

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    def record(self, graph: Graph, prefix: str, x: View) -> Projection:
        name, dim = f"{prefix}.self_attn", self.head_dim
        q_width, kv_width = self.heads * dim, self.kv_width
        parts = [Rows(f"{name}.{p}_proj.weight", (kv_width, x.width)) for p in "kv"]
        if self.gated:
            query = (f"{name}.q_proj.weight", (2 * q_width, x.width))
            halves = [Rows(*query, start, dim) for start in range(0, 2 * q_width, dim)]
            parts = halves[::2] + parts + halves[1::2]
        else:
            parts.insert(0, Rows(f"{name}.q_proj.weight", (q_width, x.width)))
        projected = linear(graph, x, "qkv", parts, self.qkv_bias)
        q, k, v, gate = projected.split(q_width, kv_width, kv_width, q_width * self.gated)
        if self.qk_norm:
            self.qk_norm.record_per_head(graph, f"{name}.q_norm", q, dim)
            self.qk_norm.record_per_head(graph, f"{name}.k_norm", k, dim)
        if self.rope:
            self.rope.record(graph, projected.split(q_width + kv_width)[0], dim)
        out = q.like("mixed")
        layer, layers = graph.kv_layer(self.window)
        graph.add(ops.Attention(out, q, k, v, dim, self.scale, self.window, layer, layers))
        if self.gated:
            graph.add(ops.Gate(out, gate, Activation.SIGMOID))
        return project(graph, out, f"{name}.o_proj", x.width, self.out_bias)
