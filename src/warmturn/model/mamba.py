"""The Mamba-2 mixer, and the gated short convolution of LFM2."""

import math
from dataclasses import dataclass

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Out, convolve, linear, project, whole


@dataclass(frozen=True)
class Mamba2:
    """A Mamba-2 layer."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_taps: int
    conv_bias: bool
    bias: bool
    eps: float
    dt_limits: tuple[float, float]
    name: str = "mamba"

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise SetupError(f"Mamba's {self.groups} groups must divide its {self.heads} heads")

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name = f"{prefix}.{self.name}"
        heads = self.heads
        weights = graph.weights
        values, keys = heads * self.head_dim, self.groups * self.state_dim
        widths = (values, values + 2 * keys, heads)
        parts = whole(f"{name}.", x, in_proj=sum(widths))
        gate, vkq, dt = linear(graph, x, "mamba", parts, self.bias).split(*widths)
        convolve(graph, vkq, f"{name}.conv1d", self.conv_taps, self.conv_bias)
        v, k, q = vkq.split(values, keys, keys)  # x, B and C in Mamba's own terms

        decay, mixed = dt.like("decay"), v.like("mixed")
        rate, bias, skip = (weights.vector(f"{name}.{p}", heads) for p in ("A_log", "dt_bias", "D"))
        graph.add(ops.Decay(decay, dt, rate, bias, *self.dt_limits))
        columns = math.gcd(self.head_dim, ops.SCAN_COLUMNS)
        state = graph.state(self.state_dim, values, columns, noted=self.state_dim + 1)
        graph.add(ops.Scan(mixed, q, k, v, decay, dt, skip, delta=False, state=state))
        graph.add(ops.Gate(mixed, gate, Activation.SILU))
        norm = weights.vector(f"{name}.norm.weight", values)
        graph.add(ops.Norm(mixed, mixed, norm, values // self.groups, self.eps))
        project(graph, mixed, f"{name}.out_proj", out, self.bias)


@dataclass(frozen=True)
class ShortConv:
    """A short causal convolution between two gates. Its recurrent state is its last few inputs."""

    taps: int
    bias: bool

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name = f"{prefix}.conv."
        projected = linear(graph, x, "conv", whole(name, x, in_proj=3 * x.width), self.bias)
        input_gate, output_gate, values = projected.split(x.width, x.width, x.width)
        graph.add(ops.Gate(values, input_gate, Activation.IDENTITY))
        convolve(graph, values, f"{name}conv", self.taps, self.bias, silu=False)
        graph.add(ops.Gate(values, output_gate, Activation.IDENTITY))
        project(graph, values, f"{name}out_proj", out, self.bias)
