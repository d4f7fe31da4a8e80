"""The pieces that layers are made of."""

from dataclasses import dataclass

import torch

from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Matrix, Vector, View
from warmturn.model.graph import Graph
from warmturn.model.weights import Rows


@dataclass(frozen=True)
class Projection:
    """A block's last product. The decoder records it, fused with the residual where it can be."""

    x: View
    weight: Matrix
    bias: Vector | None


def project(graph: Graph, x: View, name: str, width: int, bias: bool = False) -> Projection:
    weight = graph.weights.matrix(Rows(f"{name}.weight", (width, x.width)))
    return Projection(x, weight, graph.weights.vector(f"{name}.bias", width) if bias else None)


def linear(graph: Graph, x: View, out: str, parts: list[Rows], bias: bool = False) -> View:
    """Records one product with several stored matrices, and returns their outputs side by side."""
    weight = graph.weights.matrix(*parts)
    biases = [
        (graph.weights.vector(part.name.removesuffix("weight") + "bias", part.shape[0]), part.span)
        for part in (parts if bias else [])
    ]
    joined = Vector(lambda: torch.cat([b.read()[span.start : span.stop] for b, span in biases]))
    y = x.like(out, weight.rows)
    graph.add(ops.Matmul(y, x, weight, joined if bias else None))
    return y


def convolve(graph: Graph, x: View, name: str, taps: int, bias: bool) -> None:
    weight = graph.weights.vector(f"{name}.weight", x.width, 1, taps)
    by_tap = Vector(lambda: weight.read()[:, 0].T.contiguous())
    offset = graph.weights.vector(f"{name}.bias", x.width) if bias else None
    graph.add(ops.Conv(x, by_tap, offset, graph.state(taps - 1, x.width, 256)))


@dataclass(frozen=True)
class RMSNorm:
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
    width: int
    activation: Activation
    bias: bool = False
    inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one matrix that holds both
    output: str = "mlp.down_proj"

    def record(self, graph: Graph, prefix: str, x: View) -> Projection:
        shape = (2 * self.width // len(self.inputs), x.width)
        parts = [Rows(f"{prefix}.{name}.weight", shape) for name in self.inputs]
        gate, up = linear(graph, x, "mlp", parts, self.bias).split(self.width, self.width)
        graph.add(ops.Gate(up, gate, self.activation))
        return project(graph, up, f"{prefix}.{self.output}", x.width, self.bias)
