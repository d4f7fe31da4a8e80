"""The indexer of DeepSeek Sparse Attention, which chooses the tokens that each token attends to."""

from dataclasses import dataclass

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import View
from warmturn.model.attention import MAX_HEAD_DIM
from warmturn.model.graph import Entries, Graph
from warmturn.model.parts import linear, whole
from warmturn.model.rope import Rope
from warmturn.model.weights import Precision

MAX_SPARSE_HEADS = 128  # These two are as in csrc/sparse.h.
_MAX_TOP_K = 1 << 16
_KEY_EPS = 1e-6  # whatever the config has for the other norms


@dataclass(frozen=True)
class Scoring:
    """How an indexer scores its keys, and how many it chooses."""

    heads: int
    head_dim: int
    top_k: int

    def __post_init__(self) -> None:
        if self.heads > MAX_SPARSE_HEADS or self.head_dim > MAX_HEAD_DIM or self.top_k > _MAX_TOP_K:
            raise SetupError(
                f"index_n_heads={self.heads} with index_head_dim={self.head_dim} and "
                f"index_topk={self.top_k} is not supported"
            )

    def chosen(self, x: View) -> View:
        """The buffer that all of a model's indexers write their choices to."""
        return x.like("chosen", self.top_k)

    def queries(self, graph: Graph, name: str, query_latent: View) -> View:
        rows = whole("", query_latent, **{name: self.heads * self.head_dim})
        return linear(graph, query_latent, "index queries", rows, precision=Precision.BYTES)

    def head_weights(self, graph: Graph, name: str, x: View) -> View:
        """Records each head's weight in a score. The model also scales them all by one positive
        number, which changes no choice and is left out."""
        rows = whole("", x, **{name: self.heads})
        return linear(graph, x, "index weights", rows, precision=Precision.STORED)


@dataclass(frozen=True)
class Indexer:
    """One layer's indexer, which keeps a key for each token. If it `is_shared`, it keeps nothing,
    and the layer reuses the choice of the last layer that made one."""

    scoring: Scoring
    rope: Rope  # of the first columns of a key, and of each query
    is_shared: bool = False

    @property
    def entries(self) -> tuple[Entries, ...]:
        return () if self.is_shared else (Entries(self.scoring.head_dim),)

    def record(self, graph: Graph, name: str, x: View, query_latent: View, first: int) -> View:
        """Returns the chosen positions, counted from `first`, the first that later ones see."""
        scoring = self.scoring
        chosen = scoring.chosen(x)
        if self.is_shared:
            graph.weights.ignore(name)  # A checkpoint may still have its weights.
            return chosen
        dim = scoring.head_dim
        q = scoring.queries(graph, f"{name}wq_b", query_latent)
        key = linear(graph, x, "index key", whole(name, x, wk=dim), precision=Precision.BYTES)
        weight, bias = (graph.weights.vector(f"{name}k_norm.{n}", dim) for n in ("weight", "bias"))
        graph.add(ops.Norm(key, key, weight, dim, _KEY_EPS, bias=bias))
        for each in (q, key):
            self.rope.record(graph, each, dim)
        weights = scoring.head_weights(graph, f"{name}weights_proj", x)
        graph.add(ops.TopK(chosen, q, weights, graph.store(key, Entries(dim, first=first)), None))
        return chosen
