"""The decoder that every family describes, and its recording as a list of ops."""

from dataclasses import dataclass
from typing import Protocol

from warmturn.cache.layout import Layout
from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Program, View
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.model.attention import Attention
from warmturn.model.graph import Graph
from warmturn.model.parts import Projection, RMSNorm
from warmturn.model.weights import Rows, Weights

EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_BLOCK_BYTES_WITHOUT_KV = 16 << 10


class Block(Protocol):
    """A mixer or an MLP."""

    def record(self, graph: Graph, prefix: str, x: View) -> Projection: ...


@dataclass(frozen=True)
class Norms:
    """The names of the norms before a block and, in some families, after it."""

    before: str
    after: str | None = None


@dataclass(frozen=True)
class Decoder:
    vocab_size: int
    hidden_size: int
    mixers: tuple[Block, ...]  # one for each layer
    mlp: Block
    norm: RMSNorm
    mixer_norms: Norms = Norms("input_layernorm")
    mlp_norms: Norms = Norms("post_attention_layernorm")
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0


@dataclass(frozen=True)
class Recording:
    program: Program
    layout: Layout
    block_bytes: int  # one page of one attention layer
    recurrent_used: tuple[int, ...]  # bytes of each of its blocks
    head_dim: int
    replay_tokens: int | None  # that rebuild a window exactly, if any do


def record(decoder: Decoder, weights: Weights, tied: bool, kv_element_bytes: int) -> Recording:
    attention = [mixer for mixer in decoder.mixers if isinstance(mixer, Attention)]
    layer_bytes = max((2 * a.kv_width * kv_element_bytes for a in attention), default=0)
    windows = [a.window for a in attention]
    graph = Graph(weights, layer_bytes * PAGE_TOKENS or _BLOCK_BYTES_WITHOUT_KV, windows)
    program = _record_ops(decoder, graph, tied)
    layout = Layout(
        full_bytes_per_token=layer_bytes * windows.count(0),
        window_bytes_per_token=layer_bytes * (len(windows) - windows.count(0)),
        window=max(windows, default=0) or None,
        recurrent_bytes=graph.recurrent_bytes,
    )
    # Each sliding layer widens what the tail depends on. Recurrent state cannot go back at all.
    replay_tokens = 0 if layout.recurrent_bytes else sum(window - 1 for window in windows if window)
    used, head_dim = tuple(graph.recurrent_used.values()), attention[0].head_dim if attention else 0
    return Recording(program, layout, graph.block_bytes, used, head_dim, replay_tokens or None)


def _record_ops(decoder: Decoder, graph: Graph, tied: bool) -> Program:
    def add_block(block: Block, norms: Norms, prefix: str, residual: View) -> None:
        x = residual.like("normed")
        decoder.norm.record(graph, f"{prefix}.{norms.before}", x, residual)
        last = block.record(graph, prefix, x)
        if norms.after:
            graph.add(ops.Matmul(x, last.x, last.weight, last.bias))
            decoder.norm.record(graph, f"{prefix}.{norms.after}", residual, x, add=True)
        else:
            scale = decoder.residual_scale
            graph.add(ops.Matmul(residual, last.x, last.weight, last.bias, scale, add=True))

    weights, shape = graph.weights, (decoder.vocab_size, decoder.hidden_size)
    embedding = weights.matrix(Rows(EMBEDDING, shape))
    x = Buffer("residual", decoder.hidden_size).view
    graph.add(ops.Embed(x, embedding, decoder.embedding_scale))
    for index, mixer in enumerate(decoder.mixers):
        add_block(mixer, decoder.mixer_norms, f"layers.{index}", x)
        if index == len(decoder.mixers) - 1:  # no state depends on what follows
            selected = Buffer("residual", decoder.hidden_size, per_output=True).view
            graph.add(ops.Select(selected, x))
            x = selected
        add_block(decoder.mlp, decoder.mlp_norms, f"layers.{index}", x)
    decoder.norm.record(graph, "norm", x, x)

    # As in transformers, a stored head that differs from the embedding wins over tying.
    shared = tied and weights.drop_if_copy(_HEAD, EMBEDDING)
    head = embedding if shared else weights.matrix(Rows(_HEAD, shape))
    logits, log_total = x.like("logits", decoder.vocab_size), x.like("log total", 1)
    graph.add(ops.Matmul(logits, x, head, scale=decoder.logit_scale))
    graph.add(ops.LogSumExp(log_total, logits, decoder.logit_softcap))
    return Program(tuple(graph.ops), logits, log_total)
