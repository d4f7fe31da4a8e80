"""The parts of a layer that only Gemma 4 has."""

from dataclasses import dataclass

from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Buffer, Vector, View
from warmturn.model.experts import Experts
from warmturn.model.graph import Graph
from warmturn.model.parts import Mlp, Out, RMSNorm, linear, project, whole
from warmturn.model.stored import Rows
from warmturn.model.weights import Precision


@dataclass(frozen=True)
class MlpAndExperts:
    """Their sum. It takes the residual itself: each of them and the router has its own norm."""

    mlp: Mlp
    experts: Experts
    norm: RMSNorm

    def record(self, graph: Graph, prefix: str, x: View, out: Out) -> None:
        before, after = (f"{prefix}.{side}_feedforward_layernorm" for side in ("pre", "post"))
        normed, routed_by, part = (x.like(name) for name in ("normed", "routed by", "part"))
        self.norm.record(graph, before, normed, x)
        self.mlp.record(graph, prefix, normed, Out(part))
        self.norm.record(graph, f"{after}_1", out.view, part)
        scale = graph.weights.vector(f"{prefix}.router.scale", x.width)
        weight = Vector(lambda: scale.read() * x.width**-0.5)
        graph.add(ops.Norm(routed_by, x, weight, x.width, self.norm.eps))
        self.norm.record(graph, f"{before}_2", normed, x)
        self.experts.record(graph, prefix, normed, Out(part), routed_by)
        self.norm.record(graph, f"{after}_2", out.view, part, add=True)


@dataclass(frozen=True)
class LayerInputs:
    """For each layer, a second embedding of the token mixed with a projection of the first."""

    vocab_size: int
    layers: int
    width: int
    activation: Activation
    norm: RMSNorm

    @property
    def _all(self) -> View:
        return Buffer("layer inputs", self.layers * self.width).view

    def make(self, graph: Graph, x: View) -> None:
        inputs, weights, half = self._all, graph.weights, 0.5**0.5
        rows = Rows("embed_tokens_per_layer.weight", (self.vocab_size, inputs.width))
        table = weights.matrix(rows, precision=Precision.BYTES)
        graph.add(ops.Embed(inputs, table, self.width**0.5 * half))
        projected = inputs.like("projected")
        project(graph, x, "per_layer_model_projection", Out(projected, x.width**-0.5))
        stored = weights.vector("per_layer_projection_norm.weight", self.width)
        weight = Vector(lambda: stored.read().repeat(self.layers) * half)
        graph.add(ops.Norm(inputs, projected, weight, self.width, self.norm.eps, add=True))

    def add(self, graph: Graph, layer: int, x: View) -> None:
        name, own = f"layers.{layer}.", View(self._all.buffer, layer * self.width, self.width)
        if x.buffer.per_output:
            graph.add(ops.Select(selected := x.like("layer input", self.width), own))
            own = selected
        gate = linear(graph, x, "gate", whole(name, x, per_layer_input_gate=self.width))
        graph.add(ops.Gate(own, gate, self.activation))
        project(graph, own, f"{name}per_layer_projection", Out(result := x.like("result")))
        self.norm.record(graph, f"{name}post_per_layer_input_norm", x, result, add=True)


def end_layer(inputs: LayerInputs | None, graph: Graph, layer: int, x: View) -> None:
    if inputs:
        inputs.add(graph, layer, x)
    graph.add(ops.Scale(x, graph.weights.vector(f"layers.{layer}.layer_scalar", 1)))
