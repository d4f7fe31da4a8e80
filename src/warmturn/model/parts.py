"""The pieces that layers are made of."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch

from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Vector, View
from warmturn.model.graph import Graph
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision

_WIDE = 2048  # the hidden size from which an MLP's last matrix can do with four bits


@dataclass(frozen=True)
class Out:
    """Where a block's result goes. Its last op scales it and adds it to the residual, if it can."""

    view: View
    scale: float = 1.0
    add: bool = False


class Block(Protocol):
    """A mixer or an MLP."""

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None: ...


def project(
    graph: Graph,
    x: View,
    name: str,
    out: Out,
    bias: bool = False,
    precision: Precision = Precision.ANY,
) -> None:
    weight = graph.weights.matrix(
        Rows(f"{name}.weight", (out.view.width, x.width)), precision=precision
    )
    offset = graph.weights.vector(f"{name}.bias", out.view.width) if bias else None
    graph.add(ops.Matmul(out.view, x, weight, offset, out.scale, out.add))


def linear(
    graph: Graph,
    x: View,
    out: str,
    parts: list[Rows],
    bias: bool = False,
    precision: Precision = Precision.ANY,
) -> View:
    """Records one product with several stored matrices, and returns their outputs side by side."""
    weight = graph.weights.matrix(*parts, precision=precision)
    biases = [
        (graph.weights.vector(part.name.removesuffix("weight") + "bias", part.shape[0]), part.span)
        for part in (parts if bias else [])
    ]
    joined = Vector(lambda: torch.cat([b.read()[span.start : span.stop] for b, span in biases]))
    y = x.like(out, weight.rows)
    graph.add(ops.Matmul(y, x, weight, joined if bias else None))
    return y


def whole(prefix: str, x: View, **widths: int) -> list[Rows]:
    """The matrices of those names, which take x to those widths."""
    return [Rows(f"{prefix}{name}.weight", (width, x.width)) for name, width in widths.items()]


def convolve(graph: Graph, x: View, name: str, taps: int, bias: bool, silu: bool = True) -> None:
    weight = graph.weights.vector(f"{name}.weight", x.width, 1, taps)
    by_tap = Vector(lambda: weight.read()[:, 0].T.contiguous())
    offset = graph.weights.vector(f"{name}.bias", x.width) if bias else None
    graph.add(ops.Conv(x, by_tap, offset, graph.state(taps - 1, x.width, 256), silu))


def select(graph: Graph, x: View) -> View:
    """Records that only the rows that need logits go on, unless x has no others."""
    selected = replace(x, buffer=replace(x.buffer, per_output=True))
    if selected != x:
        graph.add(ops.Select(selected, x))
    return selected


def constant(value: float, width: int) -> Vector:
    return Vector(lambda: torch.full((width,), value, dtype=torch.float32))


@dataclass(frozen=True)
class RMSNorm:
    """Root-mean-square normalisation."""

    eps: float
    offset: float = 0.0  # added to the stored weights

    def record(self, graph: Graph, name: str, out: View, x: View, add: bool = False) -> None:
        graph.add(ops.Norm(out, x, self._weight(graph, name, x.width, 1), x.width, self.eps, add))

    def record_per_head(self, graph: Graph, name: str, x: View, head_dim: int) -> None:
        """In place, with one set of weights for all heads."""
        weight = self._weight(graph, name, head_dim, x.width // head_dim)
        graph.add(ops.Norm(x, x, weight, head_dim, self.eps))

    def _weight(self, graph: Graph, name: str, width: int, repeats: int) -> Vector:
        stored = graph.weights.vector(f"{name}.weight", width)
        return Vector(lambda: (stored.read() + self.offset).repeat(repeats))


@dataclass(frozen=True)
class Mlp:
    """An MLP. Without a gate, its inner values gate themselves: RELU then gives ReLU squared."""

    width: int
    activation: Activation
    bias: bool = False
    name: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # or one matrix that holds both
    output: str = "down_proj"
    switch: str | None = None  # a matrix of one row, whose sigmoid scales the result
    gated: bool = True
    slope: float = 1.0  # This and the limit are as in `ops.Gate`.
    limit: float = 0.0

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name = f"{prefix}.{self.name}."
        is_split = self.gated and f"{name}gate_proj.weight" in graph.weights  # as GGUF may have it
        inputs = ("gate_proj", "up_proj") if is_split else self.inputs
        rows = (1 + self.gated) * self.width // len(inputs)
        inner = linear(graph, x, "mlp", whole(name, x, **dict.fromkeys(inputs, rows)), self.bias)
        gate, up = inner.split(self.width, self.width) if self.gated else (inner, inner)
        graph.add(ops.Gate(up, gate, self.activation, self.slope, self.limit))
        if self.switch:
            row = whole(f"{prefix}.", x, **{self.switch: 1})
            switch = linear(graph, x, "switch", row, precision=Precision.STORED)
            graph.add(ops.Gate(up, switch, Activation.SIGMOID))
        precision = Precision.BYTES if x.width < _WIDE else Precision.ANY
        project(graph, up, name + self.output, out, self.bias, precision)
