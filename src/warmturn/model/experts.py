"""The mixture of experts. Each product runs all the chosen experts, with rows grouped by expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, Vector, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Mlp, Out, linear, whole
from warmturn.model.stored import Form, Rows
from warmturn.model.weights import Precision

_MAX_EXPERTS = 1 << 14  # what the native kernels' scratch holds
_SILU = partial(ops.Gate, activation=Activation.SILU)


@dataclass(frozen=True)
class ExpertRouter:
    """Chooses each token's experts, as `ops.Route` describes. The names are those of its
    weights."""

    chosen: int
    name: str = "mlp.gate"
    logit_bias: bool = False
    bias: str | None = None
    factors: str | None = None
    sigmoid: bool = False
    normalise: bool = True
    scale: float = 1.0


@dataclass(frozen=True)
class Experts:
    """A mixture-of-experts layer, with any shared expert."""

    count: int
    width: int
    router: ExpertRouter
    gate: Callable[[View, View], ops.Gate] = _SILU
    shared: Mlp | None = None
    name: str = "mlp.experts"
    form: Form = "plain"  # the others have biases, and their gate and up rows alternate

    def __post_init__(self) -> None:
        if not self.router.chosen <= self.count <= _MAX_EXPERTS:
            raise SetupError(f"choosing {self.router.chosen} of {self.count} experts is not served")

    def record(
        self, graph: Graph, prefix: str, x: View, out: Out, routed_by: View | None = None
    ) -> None:
        sent, routes = self._route(graph, prefix, x, routed_by or x)
        (up, up_bias), (down, down_bias) = self._weights(graph, f"{prefix}.{self.name}", x.width)
        both = sent.like("expert mlp", 2 * self.width)
        graph.add(ops.Matmul(both, sent, up, up_bias, routes=routes))
        gate, inner = both.split(self.width, self.width)
        graph.add(self.gate(inner, gate))
        graph.add(ops.Matmul(sent, inner, down, down_bias, routes=routes))
        graph.add(ops.Combine(out.view, sent, routes, out.scale, out.add))
        if self.shared:
            self.shared.record(graph, prefix, x, replace(out, add=True))

    def _route(self, graph: Graph, prefix: str, x: View, routed_by: View) -> tuple[View, View]:
        router = self.router
        rows = whole(f"{prefix}.", routed_by, **{router.name: self.count})
        logits = linear(graph, routed_by, "router", rows, router.logit_bias, Precision.STORED)
        bias, factors = (
            graph.weights.vector(f"{prefix}.{name}", self.count) if name else None
            for name in (router.bias, router.factors)
        )
        sent = replace(x.buffer, name="sent", width=x.width, copies=router.chosen).view
        routes, weighing = sent.like("routes", 3), (router.sigmoid, router.normalise, router.scale)
        graph.add(ops.Route(sent, routes, x, logits, bias, factors, *weighing))
        return sent, routes

    def _weights(
        self, graph: Graph, name: str, hidden: int
    ) -> list[tuple[ops.Matrix, Vector | None]]:
        """Checkpoints have a tensor for each expert, or one for all."""
        weights, count, width = graph.weights, self.count, self.width
        up = Rows(f"{name}.gate_up_proj", (2 * width, hidden), stacked=count, form=self.form)
        down = replace(up, name=f"{name}.down_proj", shape=(hidden, width))
        stacks = [[up], [down]]
        biases: list[Vector | None] = [None, None]
        if self.form != "plain":
            stacks[0] = [replace(up, start=start, step=2) for start in (0, 1)]
            mixed, last = (weights.vector(f"{r.name}_bias", count, r.shape[0]) for r in (up, down))
            biases = [Vector(lambda: mixed.read().view(count, width, 2).mT.flatten()), last]
        parts = [[replace(r, expert=e) for e in range(count) for r in rows] for rows in stacks]
        if f"{name}.0.down_proj.weight" in weights:
            each = [f"{name}.{expert}." for expert in range(count)]
            parts = [
                [
                    Rows(f"{e}{p}_proj.weight", (width, hidden))
                    for e in each
                    for p in ("gate", "up")
                ],
                [Rows(f"{e}down_proj.weight", down.shape) for e in each],
            ]
        return [(weights.matrix(*p, experts=count), b) for p, b in zip(parts, biases, strict=True)]
