"""The decoder that every family describes, and its recording as a list of ops."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from warmturn.cache.layout import Heads, Layout
from warmturn.kernels import ops
from warmturn.kernels.ops import Program, View
from warmturn.model.graph import Graph
from warmturn.model.paging import lay_out_pages
from warmturn.model.parts import Block, Out, RMSNorm
from warmturn.model.residual import PlainResidual, Residual, Site
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision, Weights

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_PLAIN = PlainResidual()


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
    residual: Residual = _PLAIN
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
    pages = lay_out_pages(decoder.mixers, kv_dtype)
    graph = Graph(weights, pages.block_bytes, pages.kv_format)
    program, layers = _record_ops(decoder, graph, tied, all_hidden)
    layout = replace(pages.layout, recurrent_bytes=graph.recurrent_bytes)
    # Each sliding layer widens what the tail depends on. Recurrent state cannot go back at all.
    replay_tokens = 0 if layout.recurrent_bytes else pages.windows * ((layout.window or 1) - 1)
    used = tuple(graph.recurrent_used.values())
    return Recording(
        program, layout, pages.block_bytes, used, pages.heads, replay_tokens or None, layers
    )


def _record_ops(
    decoder: Decoder, graph: Graph, tied: bool, all_hidden: bool
) -> tuple[Program, tuple[Layer, ...]]:
    def record_block(block: Block, site: Site, source: View, out: Out) -> None:
        norms = decoder.mixer_norms if site.is_mixer else decoder.mlp_norms
        x = source.like("normed") if norms.before else source
        if norms.before:
            decoder.norm.record(graph, f"{site.prefix}.{norms.before}", x, source)
        if norms.after:
            block.record(graph, site.prefix, x, Out(result := source.like("result")))
            decoder.norm.record(graph, f"{site.prefix}.{norms.after}", out.view, result, out.add)
        else:
            block.record(graph, site.prefix, x, out)

    def add_block(block: Block | None, site: Site, carried: View) -> View:
        if block is None:
            return carried
        return decoder.residual.add_block(graph, site, carried, partial(record_block, block, site))

    weights, shape = graph.weights, (decoder.vocab_size, decoder.hidden_size)
    embedding = weights.matrix(Rows(EMBEDDING, shape), precision=Precision.BYTES)
    x = decoder.residual.start(graph, embedding, decoder.embedding_scale)
    if decoder.after_embedding:
        decoder.after_embedding(graph, x)
    layers = []
    for index, mixer in enumerate(decoder.mixers):
        first_op = len(graph.ops)
        bytes_before = weights.size_bytes
        prefix = f"{decoder.prefix}layers.{index}"
        x = add_block(mixer, Site(prefix, index, is_mixer=True), x)
        if index == len(decoder.mixers) - 1 and not all_hidden:  # no state depends on what follows
            x = _select(graph, x)
        x = add_block(decoder.mlp(index), Site(prefix, index, is_mixer=False), x)
        if decoder.after_layer:
            decoder.after_layer(graph, index, x)
        layers.append(Layer(range(first_op, len(graph.ops)), weights.size_bytes - bytes_before))
    for index in range(decoder.unused_layers):
        weights.ignore(f"layers.{len(decoder.mixers) + index}.")
    x = decoder.residual.end(graph, x)
    decoder.norm.record(graph, f"{decoder.prefix}norm", x, x)
    selected = _select(graph, x) if all_hidden else x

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


def _select(graph: Graph, x: View) -> View:
    """Records that only the rows that need logits go on."""
    selected = replace(x, buffer=replace(x.buffer, per_output=True))
    graph.add(ops.Select(selected, x))
    return selected
