"""The Gated DeltaNet mixer."""

import math
from dataclasses import dataclass

import torch

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Vector, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Projection, RMSNorm, convolve, linear, project
from warmturn.model.weights import Rows

_L2_EPS = 1e-6


@dataclass(frozen=True)
class GatedDelta:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    norm: RMSNorm

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise SetupError("linear_num_key_heads must divide linear_num_value_heads")

    def record(self, graph: Graph, prefix: str, x: View) -> Projection:
        name, heads = f"{prefix}.linear_attn", self.value_heads
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        parts = [Rows(f"{name}.in_proj_{p}.weight", (w, x.width)) for p, w in widths.items()]
        qkv, gate, strength, dt = linear(graph, x, "delta", parts).split(*widths.values())
        convolve(graph, qkv, f"{name}.conv1d", self.conv_taps, bias=False)
        q, k, v = qkv.split(keys, keys, values)
        graph.add(self._to_length(q, self.key_dim**-0.5))
        graph.add(self._to_length(k, 1.0))

        decay, out = dt.like("decay"), v.like("mixed")
        rate, bias = (graph.weights.vector(f"{name}.{p}", heads) for p in ("A_log", "dt_bias"))
        graph.add(ops.Decay(decay, dt, rate, bias))
        state = graph.state(self.key_dim, values, math.gcd(self.value_dim, ops.SCAN_COLUMNS))
        graph.add(ops.Scan(out, q, k, v, decay, strength, skip=None, delta=True, state=state))
        self.norm.record_per_head(graph, f"{name}.norm", out, self.value_dim)
        graph.add(ops.Gate(out, gate, Activation.SILU))
        return project(graph, out, f"{name}.out_proj", x.width)

    def _to_length(self, x: View, length: float) -> ops.Norm:
        """Scales each head to a Euclidean length, which is an RMS norm with constant weights."""
        weight = torch.full((x.width,), length * self.key_dim**-0.5, dtype=torch.float32)
        return ops.Norm(x, x, Vector(lambda: weight), self.key_dim, _L2_EPS / self.key_dim)
