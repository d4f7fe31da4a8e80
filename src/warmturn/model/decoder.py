"""The decoder that every family describes, and its recording as a list of ops."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from warmturn.cache.kv_format import KvFormat
from warmturn.cache.layout import Heads, Layout
from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Program, View
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.model.attention import AttentionLayer, Kv
from warmturn.model.graph import Graph
from warmturn.model.latent import LatentAttention
from warmturn.model.parts import Block, Out, RMSNorm
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision, Weights

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_BLOCK_BYTES_WITHOUT_KV = 16 << 10


@dataclass(frozen=True)
class Norms:
    """The names of the norms before a block and after it, where it has them."""

    before: str | None
    after: str | None = None


@dataclass(frozen=True)
class Decoder:
    """A decoder-only transformer, described layer by layer. Each family builds one."""

    vocab_size: int
    hidden_size: int
    mixers: tuple[Block | None, ...]  # one for each layer, or None where a layer has none
    mlps: tuple[Block | None, ...] | Block  # the same, or one for all
    norm: RMSNorm
    mixer_norms: Norms = Norms("input_layernorm")
    mlp_norms: Norms = Norms("post_attention_layernorm")
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    after_embedding: Callable[[Graph, View], None] | None = None
    after_layer: Callable[[Graph, int, View], None] | None = None
    prefix: str = ""  # of the names of its layers and its last norm
    mtp: "Decoder | None" = None  # a head that foresees the token after the next
    unused_layers: int = 0  # MTP layers that a checkpoint may number on from the model's own

    def mlp(self, layer: int) -> Block | None:
        return self.mlps[layer] if isinstance(self.mlps, tuple) else self.mlps


@dataclass(frozen=True)
class Layer:
    """One layer's part of a program."""

    ops: range
    weight_bytes: int


@dataclass(frozen=True)
class Recording:
    """A model's program, with the sizes of the state that it keeps."""

    program: Program
    layout: Layout
    block_bytes: int
    recurrent_used: tuple[int, ...]  # bytes of each of its blocks
    heads: Heads
    replay_tokens: int | None  # that rebuild a window exactly, if any do
    layers: tuple[Layer, ...]


def record(
    decoder: Decoder, weights: Weights, tied: bool, kv_dtype: str, all_hidden: bool = False
) -> Recording:
    """With `all_hidden`, the program's `hidden` has a row for each token."""
    cached = [
        mixer.kv
        for mixer in decoder.mixers
        if isinstance(mixer, LatentAttention)
        or (isinstance(mixer, AttentionLayer) and not mixer.borrows_kv)
    ]
    full, window = ([kv for kv in cached if bool(kv.window) == slides] for slides in (False, True))
    kv_format = KvFormat.for_heads(kv_dtype, (kv.head_dim for kv in cached))
    block_bytes = PAGE_TOKENS * kv_format.size_bytes(_block_elements(full, window))
    graph = Graph(weights, block_bytes or _BLOCK_BYTES_WITHOUT_KV, kv_format)
    program, layers = _record_ops(decoder, graph, tied, all_hidden)
    layout = Layout(
        full_bytes_per_token=kv_format.size_bytes(sum(kv.elements for kv in full)),
        window_bytes_per_token=kv_format.size_bytes(sum(kv.elements for kv in window)),
        window=window[0].window if window else None,
        recurrent_bytes=graph.recurrent_bytes,
    )
    # Each sliding layer widens what the tail depends on. Recurrent state cannot go back at all.
    replay_tokens = 0 if layout.recurrent_bytes else sum(kv.window - 1 for kv in window)
    full_dim, window_dim = (
        (each or cached)[0].head_dim if cached else 0 for each in (full, window)
    )
    heads = Heads(full_dim, window_dim, is_latent=any(kv.is_latent for kv in full))
    used = tuple(graph.recurrent_used.values())
    return Recording(program, layout, graph.block_bytes, used, heads, replay_tokens or None, layers)


def _block_elements(*classes: list[Kv]) -> int:
    """For each token. A block holds whole K or V heads, and is one layer's if all are alike."""
    layers = [kv for each in classes for kv in each]
    size = math.lcm(math.gcd(*(kv.elements for kv in layers)), *(kv.head_dim for kv in layers))
    if any(
        len(set(each)) > 1 or sum(kv.elements for kv in each) % size for each in classes if each
    ):
        shapes = sorted({f"{kv.heads} heads of {kv.head_dim}" for kv in layers})
        raise SetupError(f"layers with {' and '.join(shapes)} cannot share one pool")
    return size


def _record_ops(
    decoder: Decoder, graph: Graph, tied: bool, all_hidden: bool
) -> tuple[Program, tuple[Layer, ...]]:
    def add_block(block: Block | None, norms: Norms, prefix: str, residual: View) -> None:
        if block is None:
            return
        x = residual.like("normed") if norms.before else residual
        if norms.before:
            decoder.norm.record(graph, f"{prefix}.{norms.before}", x, residual)
        if norms.after:
            block.record(graph, prefix, x, Out(result := residual.like("result")))
            decoder.norm.record(graph, f"{prefix}.{norms.after}", residual, result, add=True)
        else:
            block.record(graph, prefix, x, Out(residual, decoder.residual_scale, add=True))

    weights, shape = graph.weights, (decoder.vocab_size, decoder.hidden_size)
    embedding = weights.matrix(Rows(EMBEDDING, shape), precision=Precision.BYTES)
    x = Buffer("residual", decoder.hidden_size).view
    selected = Buffer("residual", decoder.hidden_size, per_output=True).view
    graph.add(ops.Embed(x, embedding, decoder.embedding_scale))
    if decoder.after_embedding:
        decoder.after_embedding(graph, x)
    layers = []
    for index, mixer in enumerate(decoder.mixers):
        first_op = len(graph.ops)
        bytes_before = weights.size_bytes
        prefix = f"{decoder.prefix}layers.{index}"
        add_block(mixer, decoder.mixer_norms, prefix, x)
        if index == len(decoder.mixers) - 1 and not all_hidden:  # no state depends on what follows
            graph.add(ops.Select(selected, x))
            x = selected
        add_block(decoder.mlp(index), decoder.mlp_norms, prefix, x)
        if decoder.after_layer:
            decoder.after_layer(graph, index, x)
        layers.append(Layer(range(first_op, len(graph.ops)), weights.size_bytes - bytes_before))
    for index in range(decoder.unused_layers):
        weights.ignore(f"layers.{len(decoder.mixers) + index}.")
    decoder.norm.record(graph, f"{decoder.prefix}norm", x, x)
    if all_hidden:
        graph.add(ops.Select(selected, x))

    # As in transformers, a stored head that differs from the embedding wins over tying.
    shared = tied and weights.drop_if_copy(HEAD, EMBEDDING)
    head = embedding if shared else weights.matrix(Rows(HEAD, shape), precision=Precision.BYTES)
    logits, summary = selected.like("logits", decoder.vocab_size), selected.like("summary", 2)
    graph.add(ops.Matmul(logits, selected, head, scale=decoder.logit_scale))
    graph.add(ops.LogSumExp(summary, logits, decoder.logit_softcap))
    program = Program(
        tuple(graph.ops), logits, summary, graph.ring_floats, x, graph.kv_format, graph.given
    )
    return program, tuple(layers)
