"""The decoder that every family describes, and its recording as a list of ops."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from warmturn.cache.layout import Heads, Layout
from warmturn.kernels import ops
from warmturn.kernels.ops import SCAN_COLUMNS, Buffer, Matrix, Program, View
from warmturn.model.graph import Graph
from warmturn.model.paging import lay_out_pages
from warmturn.model.parts import Block, Out, RMSNorm, select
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
class Names:
    """The names of a decoder's layers, its last norm and its output head."""

    layer: str = "layers.{}"  # with a place for its number
    norm: str = "norm"
    head: str = HEAD


class Hidden(Enum):
    """Which of a decoder's last hidden states is its program's `hidden`."""

    NORMED = auto()
    BEFORE_NORM = auto()
    ALL_STREAMS = auto()  # as the last layer leaves them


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
    names: Names = Names()
    hidden: Hidden = Hidden.NORMED
    mtp: "Decoder | None" = None  # a head that foresees the token after the next
    unused_layers: int = 0  # MTP layers that a checkpoint may number on from the model's own

    draft_vocab_size: int = 0  # A drafter's head may have logits for only so many tokens.

    def mlp(self, layer: int) -> Block | None:
        return self.mlps[layer] if isinstance(self.mlps, tuple) else self.mlps


@dataclass(frozen=True)
class Taps:
    """The hidden states that a model gives to a drafter's head, with a row for each token."""

    # The layers whose inputs it gives, side by side. The number after the last layer's stands for
    # the input of the last norm. With no layers, it gives its final hidden state.
    layers: tuple[int, ...] = ()
    # The head's state for a token is made from the hidden states of the token this far before it.
    shift: int = 1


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
    embedding: Matrix
    head: Matrix


def record(
    decoder: Decoder,
    weights: Weights,
    tied: bool,
    kv_dtype: str,
    taps: Taps | None = None,
    kept_floats: int = 0,
) -> Recording:
    """Records a model or a drafter's head. A head's recurrent state may begin with `kept_floats`
    floats that no op touches, which its drafter writes and reads."""
    pages = lay_out_pages(decoder.mixers, kv_dtype)
    graph = Graph(weights, pages.block_bytes, pages.kv_format)
    if kept_floats:
        graph.state(1, kept_floats, SCAN_COLUMNS)
    matrices = _embedding_and_head(decoder, weights, tied)
    program, layers = _record_ops(decoder, graph, *matrices, taps)
    layout = replace(pages.layout, recurrent_bytes=graph.recurrent_bytes)
    if taps and layout.window and not layout.recurrent_bytes:
        # The token before a resume point is run again for the head, and needs its own window.
        layout = replace(layout, window=layout.window + taps.shift)
    # Each sliding layer widens what the tail depends on. Recurrent state cannot go back at all.
    replay_tokens = 0 if layout.recurrent_bytes else pages.windows * ((layout.window or 1) - 1)
    used = tuple(graph.recurrent_used.values())
    sizes = (layout, pages.block_bytes, used, pages.heads, replay_tokens or None)
    return Recording(program, *sizes, layers, *matrices)


def _embedding_and_head(decoder: Decoder, weights: Weights, tied: bool) -> tuple[Matrix, Matrix]:
    def matrix(name: str, rows: int) -> Matrix:
        return weights.matrix(Rows(name, (rows, decoder.hidden_size)), precision=Precision.BYTES)

    embedding = matrix(EMBEDDING, decoder.vocab_size)
    # As in transformers, a stored head that differs from the embedding wins over tying.
    if tied and weights.drop_if_copy(decoder.names.head, EMBEDDING):
        return embedding, embedding
    return embedding, matrix(decoder.names.head, decoder.draft_vocab_size or decoder.vocab_size)


def _record_ops(
    decoder: Decoder, graph: Graph, embedding: Matrix, head: Matrix, taps: Taps | None
) -> tuple[Program, tuple[Layer, ...]]:
    def record_block(site: Site, source: View, out: Out) -> None:
        block = site.block
        norms = decoder.mixer_norms if site.is_mixer else decoder.mlp_norms
        x = source.like("normed") if norms.before else source
        if norms.before:
            decoder.norm.record(graph, f"{site.prefix}.{norms.before}", x, source)
        if norms.after:
            block.record(graph, site.prefix, x, Out(result := source.like("result")))
            decoder.norm.record(graph, f"{site.prefix}.{norms.after}", out.view, result, out.add)
        else:
            block.record(graph, site.prefix, x, out)

    def add_block(block: Block | None, layer: int, carried: View, is_mixer: bool) -> View:
        if block is None:
            return carried
        site = Site(decoder.names.layer.format(layer), layer, is_mixer, block)
        return decoder.residual.add_block(graph, site, carried, partial(record_block, site))

    def tap(layer: int, carried: View) -> None:
        if layer in tapped:
            streams = decoder.residual.hidden_streams(carried)
            start = tapped.index(layer) * decoder.hidden_size
            for index, stream in enumerate(streams):
                out = View(tapped_buffer, start, decoder.hidden_size)
                graph.add(ops.Copy(out, stream, 1 / len(streams), add=index > 0))

    weights = graph.weights
    depth = len(decoder.mixers)
    tapped = sorted(taps.layers) if taps else []
    tapped_buffer = Buffer("taps", len(tapped) * decoder.hidden_size)
    needs_all_rows = taps and (not tapped or depth in tapped)
    x = decoder.residual.start(graph, embedding, decoder.embedding_scale)
    if decoder.after_embedding:
        decoder.after_embedding(graph, x)
    layers = []
    for index, mixer in enumerate(decoder.mixers):
        first_op = len(graph.ops)
        bytes_before = weights.size_bytes
        tap(index, x)
        x = add_block(mixer, index, x, is_mixer=True)
        if index == depth - 1 and not needs_all_rows:  # no state depends on what follows
            x = select(graph, x)
        x = add_block(decoder.mlp(index), index, x, is_mixer=False)
        if decoder.after_layer:
            decoder.after_layer(graph, index, x)
        layers.append(Layer(range(first_op, len(graph.ops)), weights.size_bytes - bytes_before))
    for index in range(decoder.unused_layers):
        weights.ignore(f"layers.{depth + index}.")
    tap(depth, x)
    last = decoder.residual.end(graph, x)
    normed = last.like("last normed") if decoder.hidden is Hidden.BEFORE_NORM else last
    decoder.norm.record(graph, decoder.names.norm, normed, last)
    selected = select(graph, normed)

    logits, summary = selected.like("logits", head.rows), selected.like("summary", 2)
    graph.add(ops.Matmul(logits, selected, head, scale=decoder.logit_scale))
    graph.add(ops.LogSumExp(summary, logits, decoder.logit_softcap))
    final = x if decoder.hidden is Hidden.ALL_STREAMS else last
    hidden = tapped_buffer.view if tapped else final
    program = Program(
        tuple(graph.ops), logits, summary, graph.ring_floats, hidden, graph.kv_format, graph.given
    )
    return program, tuple(layers)
