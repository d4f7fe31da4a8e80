"""The Mamba-2 mixer."""

import math
from dataclasses import dataclass

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Projection, convolve, linear, project
from warmturn.model.weights import Rows


@dataclass(frozen=True)
class Mamba2:
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_taps: int
    conv_bias: bool
    bias: bool
    eps: float
    dt_limits: tuple[float, float]

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise SetupError("mamba_n_groups must divide mamba_n_heads")

    def record(self, graph: Graph, prefix: str, x: View) -> Projection:
        name, heads, weights = f"{prefix}.mamba", self.heads, graph.weights
        values, keys = heads * self.head_dim, self.groups * self.state_dim
        widths = (values, values + 2 * keys, heads)
        parts = [Rows(f"{name}.in_proj.weight", (sum(widths), x.width))]
        gate, vkq, dt = linear(graph, x, "mamba", parts, self.bias).split(*widths)
        convolve(graph, vkq, f"{name}.conv1d", self.conv_taps, self.conv_bias)
        v, k, q = vkq.split(values, keys, keys)  # x, B and C in Mamba's own terms

        decay, out = dt.like("decay"), v.like("mixed")
        rate, bias, skip = (weights.vector(f"{name}.{p}", heads) for p in ("A_log", "dt_bias", "D"))
        graph.add(ops.Decay(decay, dt, rate, bias, *self.dt_limits))
        state = graph.state(self.state_dim, values, math.gcd(self.head_dim, ops.SCAN_COLUMNS))
        graph.add(ops.Scan(out, q, k, v, decay, dt, skip, delta=False, state=state))
        graph.add(ops.Gate(out, gate, Activation.SILU))
        norm = weights.vector(f"{name}.norm.weight", values)
        graph.add(ops.Norm(out, out, norm, values // self.groups, self.eps))
        return project(graph, out, f"{name}.out_proj", x.width, self.bias)
