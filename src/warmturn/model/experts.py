"""The mixture of experts. Each product runs all the chosen experts, with rows grouped by expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, ExpertScore, Vector, View
from warmturn.model.graph import Graph
from warmturn.model.parts import Mlp, Out, RMSNorm, linear, project, whole
from warmturn.model.stored import Form, Rows
from warmturn.model.weights import Precision, Weights

_MAX_EXPERTS = 1 << 14  # The native kernels keep a few arrays of this length on a thread's stack.
_MAX_GROUPS = 64  # as in csrc/experts.c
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
    score: ExpertScore = ExpertScore.SOFTMAX
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    table: str | None = None  # that names each token id's experts, if the scores do not choose them
    vocab_size: int = 0  # the rows of the table


@dataclass(frozen=True)
class ExpertLatent:
    """A narrower space in which the routed experts work. The names are those of the matrices that
    lead into it and out of it."""

    width: int
    down: str
    up: str
    norm: tuple[str, RMSNorm] | None = None  # of the experts' sum, with its name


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
    gated: bool = True  # as in `Mlp`
    latent: ExpertLatent | None = None

    def __post_init__(self) -> None:
        router = self.router
        if not router.chosen <= self.count <= _MAX_EXPERTS:
            raise SetupError(f"choosing {router.chosen} of {self.count} experts is not served")
        size, rest = divmod(self.count, router.groups)
        if (
            rest
            or not router.chosen_groups <= router.groups <= _MAX_GROUPS
            or router.chosen > size * router.chosen_groups
            or (size < 2 and router.chosen_groups < router.groups)
        ):
            raise SetupError(
                f"choosing {router.chosen} of {self.count} experts with n_group={router.groups} "
                f"and topk_group={router.chosen_groups} is not served"
            )

    def record(
        self, graph: Graph, prefix: str, x: View, out: Out, routed_by: View | None = None
    ) -> None:
        if latent := self.latent:
            inner = x.like("expert latent", latent.width)
            project(graph, x, f"{prefix}.{latent.down}", Out(inner), precision=Precision.BYTES)
            self._record_routed(graph, prefix, inner, Out(inner), routed_by or x)
            if latent.norm:
                name, norm = latent.norm
                norm.record(graph, f"{prefix}.{name}", inner, inner)
            project(graph, inner, f"{prefix}.{latent.up}", out, precision=Precision.BYTES)
        else:
            self._record_routed(graph, prefix, x, out, routed_by or x)
        if self.shared:
            self.shared.record(graph, prefix, x, replace(out, add=True))

    def _record_routed(self, graph: Graph, prefix: str, x: View, out: Out, routed_by: View) -> None:
        sent, routes = self._route(graph, prefix, x, routed_by)
        name = f"{prefix}.{self.name}"
        up, down = (
            graph.weights.matrix(*parts, experts=self.count)
            for parts in self._rows(graph.weights, name, x.width)
        )
        up_bias, down_bias = self._biases(graph.weights, name, x.width)
        both = sent.like("expert mlp", up.rows)
        graph.add(ops.Matmul(both, sent, up, up_bias, routes=routes))
        gate, inner = both.split(self.width, self.width) if self.gated else (both, both)
        graph.add(self.gate(inner, gate))
        graph.add(ops.Matmul(sent, inner, down, down_bias, routes=routes))
        graph.add(ops.Combine(out.view, sent, routes, out.scale, out.add))

    def _route(self, graph: Graph, prefix: str, x: View, routed_by: View) -> tuple[View, View]:
        router = self.router
        rows = whole(f"{prefix}.", routed_by, **{router.name: self.count})
        logits = linear(graph, routed_by, "router", rows, router.logit_bias, Precision.STORED)
        bias, factors = (
            graph.weights.vector(f"{prefix}.{name}", self.count) if name else None
            for name in (router.bias, router.factors)
        )
        sent = replace(x.buffer, name="sent", width=x.width, copies=router.chosen).view
        routes = sent.like("routes", 3)
        weighing = (router.score, router.normalise, router.scale)
        grouping = (router.groups, router.chosen_groups)
        table = self._table(graph.weights, f"{prefix}.{router.table}") if router.table else None
        graph.add(ops.Route(sent, routes, x, logits, bias, factors, *weighing, *grouping, table))
        return sent, routes

    def _table(self, weights: Weights, name: str) -> Vector:
        """Each token's experts. The kernels index memory by them, so they are checked here."""
        stored = weights.vector(name, self.router.vocab_size, self.router.chosen)

        def read() -> Tensor:
            table = stored.read()
            if not table.equal(table.round().clamp(0, self.count - 1)):
                raise SetupError(f"{name} must name experts from 0 to {self.count - 1}")
            return table

        return Vector(read)

    def _rows(self, weights: Weights, name: str, hidden: int) -> list[list[Rows]]:
        """The rows of both products. Checkpoints have a tensor for each expert, or one for all."""
        experts = range(self.count)
        inputs = ("gate_proj", "up_proj") if self.gated else ("up_proj",)
        ups = [Rows(each, (self.width, hidden)) for each in inputs]
        down = Rows("down_proj", (hidden, self.width))
        if f"{name}.0.down_proj.weight" in weights:
            return [
                [replace(r, name=f"{name}.{e}.{r.name}.weight") for e in experts for r in rows]
                for rows in (ups, [down])
            ]
        if self.gated and f"{name}.up_proj" not in weights:
            ups = [Rows("gate_up_proj", (2 * self.width, hidden))]
        form = self.form
        if form != "plain":
            ups = [replace(ups[0], start=start, step=2) for start in (0, 1)]
        elif any(_is_transposed(weights, name, rows) for rows in (*ups, down)):
            form = "transposed"  # as Qwen3-VL was published
        return [
            [
                replace(r, name=f"{name}.{r.name}", expert=e, stacked=self.count, form=form)
                for e in experts
                for r in rows
            ]
            for rows in (ups, [down])
        ]

    def _biases(
        self, weights: Weights, name: str, hidden: int
    ) -> tuple[Vector, Vector] | tuple[None, None]:
        if self.form == "plain":
            return None, None
        mixed = weights.vector(f"{name}.gate_up_proj_bias", self.count, 2 * self.width)
        up = Vector(lambda: mixed.read().view(self.count, self.width, 2).mT.flatten())
        return up, weights.vector(f"{name}.down_proj_bias", self.count, hidden)


def _is_transposed(weights: Weights, name: str, rows: Rows) -> bool:
    """A square matrix cannot tell, but a gated expert always has one that is not square."""
    stored = weights.shape_of(f"{name}.{rows.name}") or ()
    return stored[1:] == rows.shape[::-1] != rows.shape
