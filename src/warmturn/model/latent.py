"""The latent attention mixer, without positions.

Only the latent is cached. What would expand it into a head's keys is applied to the query instead,
and what would expand it into values is applied to the result.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Matrix, View
from warmturn.model.attention import MAX_HEAD_DIM, Kv
from warmturn.model.graph import Graph
from warmturn.model.parts import Out, RMSNorm, linear, project, whole
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision

_MAX_HEADS = 128  # what the native kernel's scratch holds
_NORM = RMSNorm(1e-6)  # whatever the config has for the others


@dataclass(frozen=True)
class LatentAttention:
    """A layer of multi-head latent attention (MLA), which caches one latent for all heads."""

    heads: int
    rank: int
    key_dim: int  # that each head makes of the latent
    shared_dim: int  # of the rest of a key, which is cached beside it
    value_dim: int

    def __post_init__(self) -> None:
        if self.heads > _MAX_HEADS or self.kv.head_dim > MAX_HEAD_DIM:
            raise SetupError(f"{self.heads} heads with kv_lora_rank={self.rank} are not supported")

    @property
    def kv(self) -> Kv:
        return Kv(1, self.rank + self.shared_dim, is_latent=True)

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name, heads = f"{prefix}.self_attn.", self.heads
        dim, query_dim = self.kv.head_dim, self.key_dim + self.shared_dim
        parts = whole(name, x, q_proj=heads * query_dim, kv_a_proj_with_mqa=dim)
        q, cached = linear(graph, x, "qkv", parts, precision=Precision.BYTES).split(
            heads * query_dim, dim
        )
        (latent,) = cached.split(self.rank)
        _NORM.record(graph, f"{name}kv_a_layernorm", latent, latent)

        def expansion(head: int, start: int, count: int) -> Matrix:
            rows = self.key_dim + self.value_dim
            part = Rows(
                f"{name}kv_b_proj.weight", (heads * rows, self.rank), head * rows + start, count
            )
            return graph.weights.matrix(part, precision=Precision.STORED)

        def by_head(view: View) -> list[View]:
            return view.split(*[view.width // heads] * heads)

        absorbed, mixed = (x.like(each, heads * dim) for each in ("absorbed", "mixed"))
        for head, (to, own) in enumerate(zip(by_head(absorbed), by_head(q), strict=True)):
            graph.add(ops.Matmul(to, own, self._onto_queries(expansion(head, 0, self.key_dim))))
        offset, scale = graph.kv_offset(0, dim), query_dim**-0.5
        graph.add(
            ops.Attention(mixed, absorbed, cached, None, 1, dim, scale, 0, offset, latent=True)
        )
        values = x.like("values", heads * self.value_dim)
        for head, (to, own) in enumerate(zip(by_head(values), by_head(mixed), strict=True)):
            weight = expansion(head, self.key_dim, self.value_dim)
            graph.add(ops.Matmul(to, own.split(self.rank)[0], weight))
        project(graph, values, f"{name}o_proj", out)

    def _onto_queries(self, keys: Matrix) -> Matrix:
        def read() -> Iterator[Tensor]:
            stored = torch.cat([part for part in keys.read() if isinstance(part, Tensor)])
            yield torch.block_diag(stored.T, torch.eye(self.shared_dim, dtype=stored.dtype))

        return Matrix(self.kv.head_dim, self.key_dim + self.shared_dim, read)
