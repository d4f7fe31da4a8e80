"""The mixers that follow the delta rule: Gated DeltaNet, and Kimi Delta Attention."""

import math
from dataclasses import dataclass
from itertools import accumulate

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Vector, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Out, RMSNorm, constant, convolve, linear, project, whole
from warmturn.model.stored import Rows
from warmturn.model.weights import Weights

_L2_EPS = 1e-6


@dataclass(frozen=True)
class GatedDelta:
    """A Gated DeltaNet layer, as in Qwen3.5 and Qwen3-Next."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    norm: RMSNorm
    by_key_head: bool = False  # its inputs are two matrices, with each key head's rows together

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise SetupError("linear_num_key_heads must divide linear_num_value_heads")

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name, heads = f"{prefix}.linear_attn.", self.value_heads
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        parts = whole(f"{name}in_proj_", x, **widths)
        if self.by_key_head:
            parts = self._gathered(f"{name}in_proj_qkvz.weight", x, keys, keys, values, values)
            parts += self._gathered(f"{name}in_proj_ba.weight", x, heads, heads)
        qkv, gate, strength, dt = linear(graph, x, "delta", parts).split(*widths.values())
        convolve(graph, qkv, f"{name}conv1d", self.conv_taps, bias=False)
        rate, bias = (graph.weights.vector(name + p, heads) for p in ("A_log", "dt_bias"))
        graph.add(ops.Decay(decay := dt.like("decay"), dt, rate, bias))
        mixed = _scan(graph, qkv.split(keys, keys, values), decay, strength, self.key_dim)
        self.norm.record_per_head(graph, f"{name}norm", mixed, self.value_dim)
        graph.add(ops.Gate(mixed, gate, Activation.SILU))
        project(graph, mixed, f"{name}out_proj", out)

    def _gathered(self, name: str, x: View, *widths: int) -> list[Rows]:
        counts = [width // self.key_heads for width in widths]
        return [
            Rows(name, (sum(widths), x.width), head * sum(counts) + start, count)
            for start, count in zip(accumulate(counts, initial=0), counts, strict=False)
            for head in range(self.key_heads)
        ]


@dataclass(frozen=True)
class KimiDelta:
    """A Kimi Delta Attention layer, in which each row of a head's state has its own decay."""

    heads: int
    dim: int
    conv_taps: int
    norm: RMSNorm
    decay_bound: float = 0.0  # the least that a decay's logarithm can be, if it is bounded
    has_full_gate: bool = False  # The output's gate is one matrix, and not two of low rank.

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        name, dim, width = f"{prefix}.self_attn.", self.dim, self.heads * self.dim
        widths = dict.fromkeys(["q_proj", "k_proj", "v_proj"], width)
        widths |= {"b_proj": self.heads, "f_a_proj": dim}
        widths |= {"g_proj": width} if self.has_full_gate else {"g_a_proj": dim}
        projected = linear(graph, x, "delta", whole(name, x, **widths))
        *qkv, strength, forget, gate = projected.split(*widths.values())
        for letter, view in zip("qkv", qkv, strict=True):
            convolve(graph, view, f"{name}{letter}_conv1d", self.conv_taps, bias=False)
        dt = linear(graph, forget, "dt", whole(name, forget, f_b_proj=width))
        rate = self._rate(graph.weights, f"{name}A_log")
        bias = graph.weights.vector(f"{name}dt_bias", width)
        graph.add(ops.Decay(decay := dt.like("decay"), dt, rate, bias, bound=self.decay_bound))
        mixed = _scan(graph, qkv, decay, strength, dim)
        self.norm.record_per_head(graph, f"{name}o_norm", mixed, dim)
        if not self.has_full_gate:
            gate = linear(graph, gate, "gate", whole(name, gate, g_b_proj=width))
        graph.add(ops.Gate(mixed, gate, Activation.SIGMOID))
        project(graph, mixed, f"{name}o_proj", out)

    def _rate(self, weights: Weights, name: str) -> Vector:
        """Kimi Linear stores the heads' rates as [1, 1, heads, 1]. Kimi K3 stores them flat,
        and pads them to the size of a head."""
        flat = [(self.heads,), (max(self.heads, self.dim),)]
        shape = weights.shape_of(name)
        rates = weights.vector(name, *(shape if shape in flat else (1, 1, self.heads, 1)))
        return Vector(lambda: rates.read().flatten()[: self.heads].repeat_interleave(self.dim))


def _scan(graph: Graph, qkv: list[View], decay: View, strength: View, key_dim: int) -> View:
    (q, k, v), heads = qkv, strength.width
    # To scale each head to a Euclidean length is an RMS norm with constant weights.
    for x, length in ((q, key_dim**-0.5), (k, 1.0)):
        weight = constant(length * key_dim**-0.5, x.width)
        graph.add(ops.Norm(x, x, weight, key_dim, _L2_EPS / key_dim))
    columns, mixed = math.gcd(v.width // heads, ops.SCAN_COLUMNS), v.like("mixed")
    state = graph.state(key_dim, v.width, columns, noted=key_dim + decay.width // heads)
    graph.add(ops.Scan(mixed, q, k, v, decay, strength, skip=None, delta=True, state=state))
    return mixed
