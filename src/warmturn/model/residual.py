"""The residual stream: what a decoder carries from block to block, and how each block joins it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Matrix, Vector, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Block, Out, constant, linear
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision

_MAX_STREAMS = 16  # as in csrc/streams.c
_MAX_ITERATIONS = 1000

RecordBlock = Callable[[View, Out], None]  # Records a block with its norms, given its input.


@dataclass(frozen=True)
class Site:
    """Where a block is in the decoder."""

    prefix: str  # of the names of its layer's weights
    layer: int
    is_mixer: bool
    block: Block  # without its norms


class Residual(Protocol):
    """A kind of residual stream. All that it carries must be in one view, because between any two
    calls the decoder may keep only the rows that need logits."""

    def start(self, graph: Graph, embedding: Matrix, scale: float) -> View:
        """Records the embedding, and returns what is carried to the first block."""

    def add_block(self, graph: Graph, site: Site, carried: View, block: RecordBlock) -> View:
        """Records a block, and returns what is carried to the next."""

    def end(self, graph: Graph, carried: View) -> View:
        """Returns the input of the last norm."""

    def hidden_streams(self, carried: View) -> list[View]:
        """The streams whose mean is the hidden state between two layers, as vLLM gives it to a
        drafter's head."""


@dataclass(frozen=True)
class PlainResidual:
    """One stream, to which each block adds its result times `scale`."""

    scale: float = 1.0

    def start(self, graph: Graph, embedding: Matrix, scale: float) -> View:
        stream = Buffer("residual", embedding.columns).view
        graph.add(ops.Embed(stream, embedding, scale))
        return stream

    def add_block(self, graph: Graph, site: Site, carried: View, block: RecordBlock) -> View:
        block(carried, Out(carried, self.scale, add=True))
        return carried

    def end(self, graph: Graph, carried: View) -> View:
        return carried

    def hidden_streams(self, carried: View) -> list[View]:
        return [carried]


@dataclass(frozen=True)
class HyperConnections:
    """DeepSeek V4's hyper-connections, which carry several streams. A block reads a weighted sum of
    them. Each new stream is then a weighted sum of the old ones and the block's result. Each token
    computes all these weights from its own streams."""

    width: int
    streams: int
    iterations: int  # of Sinkhorn's normalisation
    eps: float
    norm_eps: float
    last_mix: str = (
        "hc_head.hc_"  # begins the names of the weights that join the streams at the end
    )

    def __post_init__(self) -> None:
        if self.streams > _MAX_STREAMS or self.iterations > _MAX_ITERATIONS:
            raise SetupError(
                f"hc_mult={self.streams} with hc_sinkhorn_iters={self.iterations} is not supported"
            )

    def start(self, graph: Graph, embedding: Matrix, scale: float) -> View:
        """The buffer has room for a block's result after the streams."""
        room = Buffer("streams", (self.streams + 1) * self.width).view
        for stream in room.split(*[self.width] * self.streams):
            graph.add(ops.Embed(stream, embedding, scale))
        return replace(room, width=self.streams * self.width)

    def add_block(self, graph: Graph, site: Site, carried: View, block: RecordBlock) -> View:
        n = self.streams
        name = f"{site.prefix}.{'attn_hc' if site.is_mixer else 'ffn_hc'}."
        before, after = self._weigh(graph, name, carried, n, n, n * n).split(n, n * (n + 1))
        with_result = carried.buffer.view
        _, result = with_result.split(carried.width, self.width)
        block(_mix(graph, carried, before), Out(result))
        graph.add(ops.Mix(carried, with_result, after, self.width))
        return carried

    def end(self, graph: Graph, carried: View) -> View:
        return _mix(graph, carried, self._weigh(graph, self.last_mix, carried, self.streams))

    def hidden_streams(self, carried: View) -> list[View]:
        return carried.split(*[self.width] * self.streams)

    @cached_property
    def _ones(self) -> Vector:
        return constant(1, self.streams * self.width)

    def _weigh(self, graph: Graph, name: str, streams: View, *counts: int) -> View:
        """Records the mixing weights. The logits come in sections, whose sizes are `counts`, and
        each section has a scale of its own."""
        normed = streams.like("normed streams")
        graph.add(ops.Norm(normed, streams, self._ones, streams.width, self.norm_eps))
        rows = Rows(f"{name}fn", (sum(counts), streams.width))
        logits = linear(graph, normed, "stream logits", [rows], precision=Precision.STORED)
        scales = graph.weights.vector(f"{name}scale", len(counts))
        scale = Vector(lambda: scales.read().repeat_interleave(torch.tensor(counts)))
        bias = graph.weights.vector(f"{name}base", logits.width)
        weights = logits.like("stream weights")
        graph.add(
            ops.HyperWeights(weights, logits, scale, bias, self.streams, self.iterations, self.eps)
        )
        return weights


@dataclass(frozen=True)
class AttentionResiduals:
    """Kimi K3's attention residuals. The embedding is one stream, and every `run_layers` layers add
    their results to a new one. A block reads a weighted mean of the streams so far. The weights are
    a softmax over the streams, with a learnt query for each block."""

    width: int
    layers: int
    run_layers: int
    eps: float

    @property
    def _most_streams(self) -> int:
        return 1 + -(-self.layers // self.run_layers)

    def start(self, graph: Graph, embedding: Matrix, scale: float) -> View:
        (first,) = Buffer("streams", self._most_streams * self.width).view.split(self.width)
        graph.add(ops.Embed(first, embedding, scale))
        return first

    def add_block(self, graph: Graph, site: Site, carried: View, block: RecordBlock) -> View:
        name = f"{site.prefix}.{'self_attention' if site.is_mixer else 'mlp'}_res_"
        x = self._attend(graph, name, carried)
        starts_run = site.is_mixer and site.layer % self.run_layers == 0
        if starts_run:
            carried = replace(carried, width=carried.width + self.width)
        _, latest = carried.split(carried.width - self.width, self.width)
        block(x, Out(latest, add=not starts_run))
        return carried

    def end(self, graph: Graph, carried: View) -> View:
        return self._attend(graph, "output_attn_res_", carried)

    def hidden_streams(self, carried: View) -> list[View]:
        return carried.split(carried.width - self.width, self.width)[1:]

    def _attend(self, graph: Graph, name: str, streams: View) -> View:
        norm = graph.weights.vector(f"{name}norm.weight", self.width)
        projection = graph.weights.vector(f"{name}proj.weight", 1, self.width)
        query = Vector(lambda: norm.read() * projection.read()[0])
        (weights,) = streams.like("stream weights", self._most_streams).split(
            streams.width // self.width
        )
        graph.add(ops.StreamSoftmax(weights, streams, query, self.eps))
        return _mix(graph, streams, weights)


def _mix(graph: Graph, streams: View, weights: View) -> View:
    """Records the weighted sum of the streams."""
    total = streams.like("residual", streams.width // weights.width)
    graph.add(ops.Mix(total, streams, weights, total.width))
    return total
