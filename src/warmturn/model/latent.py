"""The latent attention mixer.

Only the latent is cached. What would expand it into a head's keys is applied to the query instead,
and what would expand it into values is applied to the result. With an indexer, a token attends only
to the latents that it chooses.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Matrix, View
from warmturn.model.attention import MAX_HEAD_DIM, Kv
from warmturn.model.graph import Entries, Graph
from warmturn.model.indexer import Indexer
from warmturn.model.parts import Out, RMSNorm, linear, project, whole
from warmturn.model.rope import Rope
from warmturn.model.stored import Form, Rows
from warmturn.model.weights import Precision

_MAX_HEADS = 128  # that share the latent
_NORM = RMSNorm(1e-6)  # whatever the config has for the others


@dataclass(frozen=True)
class LatentAttention:
    """A layer of multi-head latent attention (MLA), which caches one latent for all heads."""

    heads: int
    rank: int
    key_dim: int  # that each head makes of the latent
    shared_dim: int  # of the rest of a key, which is cached beside it
    value_dim: int
    query_rank: int = 0  # of a latent that the queries are made from, if they are
    rope: Rope | None = None  # of the shared part of a key, and of the same part of each query
    scale_factor: float = 1.0  # on the scores, beside the usual scale
    indexer: Indexer | None = None
    is_gated: bool = False  # The heads' values are multiplied by a sigmoid of the layer's input.
    first: int = 0  # the first position that later ones see

    def __post_init__(self) -> None:
        if self.heads > _MAX_HEADS or self.kv.head_dim > MAX_HEAD_DIM:
            raise SetupError(f"{self.heads} heads with kv_lora_rank={self.rank} are not supported")

    @property
    def kv(self) -> Kv:
        return Kv(1, self.rank + self.shared_dim, is_latent=True)

    @property
    def entries(self) -> tuple[Entries, ...]:
        """With an indexer, what it stores in the place of `kv`."""
        return (*self.indexer.entries, Entries(self.kv.head_dim)) if self.indexer else ()

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name, heads = f"{prefix}.self_attn.", self.heads
        dim, query_dim = self.kv.head_dim, self.key_dim + self.shared_dim
        q, query_latent, cached = self._project(graph, name, x)
        (latent,) = cached.split(self.rank)
        _NORM.record(graph, f"{name}kv_a_layernorm", latent, latent)
        if self.rope:
            self.rope.record(graph, q, query_dim, start=self.key_dim)
            self.rope.record(graph, cached, dim, start=self.rank)

        def expansion(head: int, start: int, count: int) -> Matrix:
            rows = self.key_dim + self.value_dim
            part = Rows(
                f"{name}kv_b_proj.weight", (heads * rows, self.rank), head * rows + start, count
            )
            if f"{name}v_b_proj.weight" in graph.weights:  # GGUF has a stack for each half
                half = f"{name}{'v' if start else 'k'}_b_proj.weight"
                form: Form = "plain" if start else "transposed"
                part = Rows(half, (count, self.rank), expert=head, stacked=heads, form=form)
            return graph.weights.matrix(part, precision=Precision.STORED)

        def by_head(view: View) -> list[View]:
            return view.split(*[view.width // heads] * heads)

        absorbed = x.like("absorbed", heads * dim)
        for head, (to, own) in enumerate(zip(by_head(absorbed), by_head(q), strict=True)):
            graph.add(ops.Matmul(to, own, self._onto_queries(expansion(head, 0, self.key_dim))))
        scale = query_dim**-0.5 * self.scale_factor
        if self.indexer:
            chosen = self.indexer.record(graph, f"{name}indexer.", x, query_latent, self.first)
            part = graph.store(cached, Entries(dim, first=self.first))
            mixed = x.like("mixed", heads * self.rank)
            graph.add(ops.SparseAttention(mixed, absorbed, scale, part, chosen=chosen))
        else:
            mixed = x.like("mixed", heads * dim)
            how = 1, dim, scale, 0, graph.kv_offset(0, dim)
            graph.add(
                ops.Attention(mixed, absorbed, cached, None, *how, latent=True, first=self.first)
            )
        values = x.like("values", heads * self.value_dim)
        for head, (to, own) in enumerate(zip(by_head(values), by_head(mixed), strict=True)):
            weight = expansion(head, self.key_dim, self.value_dim)
            graph.add(ops.Matmul(to, own.split(self.rank)[0], weight))
        if self.is_gated:
            gate = linear(graph, x, "gate", whole(name, x, g_proj=values.width))
            graph.add(ops.Gate(values, gate, Activation.SIGMOID))
        project(graph, values, f"{name}o_proj", out)

    def _project(self, graph: Graph, name: str, x: View) -> tuple[View, View, View]:
        """Returns the queries, what they are made from, and the latent with the shared part of the
        key beside it."""
        width = self.heads * (self.key_dim + self.shared_dim)
        widths = {"q_a_proj": self.query_rank} if self.query_rank else {"q_proj": width}
        widths["kv_a_proj_with_mqa"] = self.kv.head_dim
        projected = linear(graph, x, "qkv", whole(name, x, **widths), precision=Precision.BYTES)
        q, cached = projected.split(*widths.values())
        if not self.query_rank:
            return q, x, cached
        _NORM.record(graph, f"{name}q_a_layernorm", q, q)
        rows = whole(name, q, q_b_proj=width)
        return linear(graph, q, "queries", rows, precision=Precision.BYTES), q, cached

    def _onto_queries(self, keys: Matrix) -> Matrix:
        """The transpose of `keys`. If they are quantised by rows, it holds them decoded."""

        def read() -> Iterator[Tensor]:
            stored = torch.cat(list(keys.floats()))
            yield torch.block_diag(stored.T, torch.eye(self.shared_dim, dtype=stored.dtype))

        return Matrix(self.kv.head_dim, self.key_dim + self.shared_dim, read)
