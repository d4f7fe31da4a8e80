"""The attention mixer of DeepSeek V4: a short window, beside a compressed history.

One vector, an entry, is both the key and the value of all heads. The window has an entry for each
token. A compressor pools each group of `rate` tokens into one more entry, and an indexer may choose
among the compressed entries.
"""

from dataclasses import dataclass

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import View
from warmturn.model.attention import MAX_HEAD_DIM
from warmturn.model.graph import Entries, Graph
from warmturn.model.indexer import MAX_SPARSE_HEADS, Scoring
from warmturn.model.parts import Out, RMSNorm, constant, linear, project, whole
from warmturn.model.rope import Rope
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision

_MAX_RATE = 1024  # as in csrc/sparse.h
_TILE_COLUMNS = 128


@dataclass(frozen=True)
class CompressedAttention:
    """One layer of DeepSeek V4's attention. With a `rate` of 0, it has only the window."""

    heads: int
    head_dim: int
    query_rank: int
    out_groups: int  # of heads, each of which is projected to `out_rank` values by itself
    out_rank: int
    window: int
    rope: Rope  # of the last columns of each head
    norm: RMSNorm
    rate: int = 0
    scoring: Scoring | None = None  # A layer with an indexer also has groups that overlap.
    first: int = 0  # the first position that later ones see in the window

    def __post_init__(self) -> None:
        if (
            self.heads > MAX_SPARSE_HEADS
            or self.head_dim > MAX_HEAD_DIM
            or self.heads % self.out_groups
        ):
            raise SetupError(
                f"num_attention_heads={self.heads} with head_dim={self.head_dim} and "
                f"o_groups={self.out_groups} is not supported"
            )
        if self.rate == 1 or self.rate > _MAX_RATE:
            raise SetupError(f"a compression rate must be from 2 to {_MAX_RATE}, not {self.rate}")
        if self.scoring and self.scoring.head_dim < self.rope.angles.out.width:
            raise SetupError(f"index_head_dim={self.scoring.head_dim} is less than its rotary part")

    @property
    def entries(self) -> tuple[Entries, ...]:
        """What it stores: the window, any indexer's keys, and then any compressed KV."""
        widths = [self.scoring.head_dim] if self.scoring else []
        widths += [self.head_dim] if self.rate else []
        compressed = (Entries(width, self.rate) for width in widths)
        return (Entries(self.head_dim, window=self.window, first=self.first), *compressed)

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name = f"{prefix}.self_attn."
        dim = self.head_dim
        rows = whole(name, x, q_a_proj=self.query_rank, kv_proj=dim)
        projected = linear(graph, x, "qkv", rows, precision=Precision.BYTES)
        query_latent, kv = projected.split(self.query_rank, dim)
        self.norm.record(graph, f"{name}q_a_norm", query_latent, query_latent)
        self.norm.record(graph, f"{name}kv_norm", kv, kv)
        rows = whole(name, query_latent, q_b_proj=self.heads * dim)
        q = linear(graph, query_latent, "queries", rows, precision=Precision.BYTES)
        graph.add(ops.Norm(q, q, constant(1, q.width), dim, self.norm.eps))
        for each in (q, kv):
            _rotate(graph, self.rope, each, dim)

        window = graph.store(kv, self.entries[0])
        chosen = self._choose(graph, f"{name}compressor.indexer.", x, query_latent)
        part = latest = None
        if self.rate:
            latest = self._compress(graph, f"{name}compressor.", x, dim)
            part = graph.store(latest, Entries(dim, self.rate))
        mixed = q.like("mixed")
        sinks = graph.weights.vector(f"{name}sinks", self.heads)
        graph.add(ops.SparseAttention(mixed, q, dim**-0.5, part, latest, chosen, window, sinks))
        # The values are also keys, so they have rope. Undoing the query's rotation makes that
        # relative to the query's position.
        _rotate(graph, self.rope.inverse, mixed, dim)
        project(graph, self._project_groups(graph, name, mixed), f"{name}o_b_proj", out)

    def _choose(self, graph: Graph, name: str, x: View, query_latent: View) -> View | None:
        """Records the indexer, if there is one, and returns the numbers of the chosen groups."""
        if not (scoring := self.scoring):
            return None
        dim = scoring.head_dim
        q = scoring.queries(graph, f"{name}q_b_proj", query_latent)
        _rotate(graph, self.rope, q, dim)
        weights = scoring.head_weights(graph, f"{name}scorer.weights_proj", x)
        latest = self._compress(graph, name, x, dim)
        part = graph.store(latest, Entries(dim, self.rate))
        graph.add(ops.TopK(chosen := scoring.chosen(x), q, weights, part, latest))
        return chosen

    def _compress(self, graph: Graph, name: str, x: View, dim: int) -> View:
        """Records a compressor, and returns each token's latest entry."""
        groups = 2 if self.scoring else 1  # that a token goes to
        width = groups * dim
        rows = whole(name, x, kv_proj=width, gate_proj=width)
        inputs = linear(graph, x, "to compress", rows, precision=Precision.BYTES)
        values, gates = inputs.split(width, width)
        bias = graph.weights.vector(f"{name}position_bias", self.rate, width)
        state = graph.state(1 + 3 * groups, dim, _TILE_COLUMNS, noted_rows=2 * groups)
        latest = x.like("latest entry", dim)
        graph.add(ops.Compress(latest, values, gates, bias, self.rate, state))
        self.norm.record(graph, f"{name}kv_norm", latest, latest)
        _rotate(graph, self.rope.of_groups(self.rate), latest, dim)
        return latest

    def _project_groups(self, graph: Graph, name: str, mixed: View) -> View:
        count = self.out_groups
        shape = (count * self.out_rank, mixed.width // count)
        projected = mixed.like("values", shape[0])
        inputs = mixed.split(*[shape[1]] * count)
        for x, out in zip(inputs, projected.split(*[self.out_rank] * count), strict=True):
            rows = Rows(f"{name}o_a_proj.weight", shape, out.start, self.out_rank)
            graph.add(ops.Matmul(out, x, graph.weights.matrix(rows, precision=Precision.BYTES)))
        return projected


def _rotate(graph: Graph, rope: Rope, x: View, head_dim: int) -> None:
    rope.record(graph, x, head_dim, start=head_dim - rope.angles.out.width)
