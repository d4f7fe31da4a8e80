"""The ops. A model is recorded once as a list of them, and every step runs the whole list.

Arithmetic is float32, but for the native products with quantised weights. The order of each op's
fields is the order of its struct in `csrc/`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels.coding import Codes, Coding

T = TypeVar("T")

SCAN_COLUMNS = 32  # the widest tile of a scan, as in csrc/scan.c


@dataclass(frozen=True)
class Buffer:
    """Activations, with a row for each token of the step. Equal buffers are the same memory."""

    name: str
    width: int
    per_output: bool = False  # a row only for each token that needs logits
    copies: int = 1  # of each row: one for each expert that it goes to

    @property
    def view(self) -> "View":
        return View(self, 0, self.width)


@dataclass(frozen=True)
class View:
    """Some columns of a buffer."""

    buffer: Buffer
    start: int
    width: int

    def split(self, *widths: int) -> list["View"]:
        """The first columns, in groups of the given widths."""
        starts = accumulate(widths, initial=self.start)
        return [replace(self, start=s, width=w) for s, w in zip(starts, widths, strict=False)]

    def like(self, name: str, width: int | None = None) -> "View":
        """Another buffer with the same rows."""
        return replace(self.buffer, name=name, width=width or self.width).view


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights as [output, input], read some rows at a time, all of one dtype or coding. Experts
    come one after another, and no part has rows of two.

    If its rows are stored in several forms, `pieces` has a matrix for each run of one form, and
    `read` gives floats. `Graph` then records a product for each piece.
    """

    rows: int
    columns: int
    read: Callable[[], Iterator[Tensor | Codes]]
    experts: int = 1
    pieces: tuple["Matrix", ...] = ()
    form: Coding | torch.dtype = torch.float32  # of what `read` gives
    cut: "Callable[[range], Matrix] | None" = None  # Gives some rows of each expert, for a rank.

    @property
    def size_bytes(self) -> int:
        """Its size as it is read, without padding."""
        form = self.form
        bits = form.bits_per_weight if isinstance(form, Coding) else 8 * form.itemsize
        return int(self.experts * self.rows * self.columns * bits / 8)

    def floats(self) -> Iterator[Tensor]:
        """As `read`, but quantised rows are decoded."""
        for part in self.read():
            yield part.decode()[:, : self.columns] if isinstance(part, Codes) else part


@dataclass(frozen=True, eq=False)
class Vector:
    """A few float32 weights."""

    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Tiles:
    """Recurrent state of [rows, columns * len(offsets)] floats, cut into tiles of columns.

    An offset counts bytes from the start of a sequence's state. No tile crosses a pool block.
    """

    offsets: tuple[int, ...]
    rows: int
    columns: int
    ring_offset: int  # floats that earlier ops have in each slot of a ring
    note_floats: int  # that each tile has there


@dataclass(frozen=True)
class Part:
    """The range of each page that holds one layer's entries of one kind, for sparse attention.

    An entry is the vector of `entry_width` values that is read for each group of `rate` tokens. At
    a rate of 1, each token has its own. The part begins `offset` bytes into the page, and may cross
    from block to block. Each token stores a slice of `width` values there, as [token, value]. With
    quantised KV, a scale for each token follows those.

    A group's entry is known only at its last token, when its earlier pages may already be shared.
    So the entry is cut into `rate` slices, which that token and the next ones store. A token's
    newest entry may thus not be whole in the pool, and ops are given it in their operand `latest`.
    """

    offset: int
    entry_width: int
    width: int
    rate: int
    window: int  # It counts the token itself, and is 0 for a part of full KV.
    first: int = 0  # An entry before this one is seen only by its own token. It needs a rate of 1.


class Activation(IntEnum):
    """The activations that `Gate` can apply."""

    SILU = 0
    GELU_TANH = 1
    SIGMOID = 2
    CLAMPED = 3
    CAPPED_SILU = 4
    RELU = 5
    IDENTITY = 6
    CLAMPED_SILU = 7
    SITU = 8


class ExpertScore(IntEnum):
    """How `Route` turns logits into scores."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


class BlockMask(IntEnum):
    """Whether `Attention` fills a drafter's block of tokens, which is a chunk with an `anchor`. If
    so, other chunks only store their KV, and their rows of its output are undefined."""

    NONE = 0
    CAUSAL = 1
    BIDIRECTIONAL = 2  # Each token of a block sees all of it.


@dataclass(frozen=True)
class Embed:
    """out = table[token - first] * scale, or 0 for a token that the table lacks.

    A rank's table has only its share of the vocabulary, which begins at the token `first`.
    """

    out: View
    table: Matrix
    scale: float
    first: int = 0


@dataclass(frozen=True)
class Matmul:
    """out = (x @ weight.T + bias) * scale, or added to out.

    With `routes`, each row takes the weight and the bias of its expert.
    """

    out: View
    x: View
    weight: Matrix
    bias: Vector | None = None
    scale: float = 1.0
    add: bool = False
    routes: View | None = None


@dataclass(frozen=True)
class ReadAhead:
    """A hint that a mapped weight will soon multiply x, which counts if x has `least_rows` rows.

    With `routes` it is for the chosen experts, and otherwise for all. It changes no result.
    """

    weight: Matrix
    experts: int
    x: View
    least_rows: int
    routes: View | None = None


@dataclass(frozen=True)
class Route:
    """Chooses each row's experts, and copies it to `out` for each, ordered by expert.

    `score` says how logits become scores. The experts with the best score + bias win, unless a
    `table` of [token id, choice] names each token's experts. Their weights are the scores,
    normalised or not, times `scale` and their own `factors`. The columns of `routes` are the expert
    of each row of `out`, and each choice's row of `out` and its weight.

    The experts are in equal `groups`. Only those in the `chosen_groups` whose best two have the
    largest sum of score + bias can win.
    """

    out: View
    routes: View
    x: View
    logits: View
    bias: Vector | None
    factors: Vector | None
    score: ExpertScore
    normalise: bool
    scale: float
    groups: int = 1
    chosen_groups: int = 1
    table: Vector | None = None


@dataclass(frozen=True)
class Combine:
    """out = the weighted sum of each row's copies in x, times scale, or added to out"""

    out: View
    x: View
    routes: View
    scale: float
    add: bool


@dataclass(frozen=True)
class Norm:
    """out = x / sqrt(mean(x^2) + eps) * weight, or added to out; the mean is over each group.

    With a bias it is a layer norm, which cannot `add`: x first loses its mean, and the bias is
    added last.
    """

    out: View
    x: View
    weight: Vector
    group: int
    eps: float
    add: bool = False
    bias: Vector | None = None


@dataclass(frozen=True)
class Gate:
    """x *= activation(gate). A narrower gate has a column for each equal part of x.

    CLAMPED is x = (clamp(x, -limit, limit) + 1) * g * sigmoid(slope * g) for g = min(gate, limit).
    CAPPED_SILU is x = clamp(x, -limit, limit) * min(silu(gate), limit).
    CLAMPED_SILU is x = clamp(x, -limit, limit) * silu(min(gate, limit)).
    SITU is x = cap(x, limit) * cap(gate, slope) * sigmoid(gate) for cap(x, c) = c * tanh(x / c). A
    limit of 0 leaves x uncapped.
    """

    x: View
    gate: View
    activation: Activation
    slope: float = 1.0
    limit: float = 0.0


@dataclass(frozen=True)
class Mix:
    """Each stream of out is a weighted sum of the streams of x, which out may overwrite.

    A residual stream is `width` columns, and a row's `weights` are [stream of out, stream of x].
    """

    out: View
    x: View
    weights: View
    width: int


@dataclass(frozen=True)
class HyperWeights:
    """out = the weights of a hyper-connection of n `streams`, for the logits x * scale + bias.

    The first n weights mix the streams into a block's input. They are sigmoid(logit) + eps, for the
    first n logits. If x has no more columns, that is all.

    Otherwise out also has, for each new stream, the weights of the n old streams and then of the
    block's result. The result's weights are 2 * sigmoid(logit), for the next n logits. The streams'
    weights come from the last logits, which are [old stream, new stream]: Sinkhorn's `iterations`
    make their softmax + eps doubly stochastic.
    """

    out: View
    x: View
    scale: Vector
    bias: Vector
    streams: int
    iterations: int
    eps: float


@dataclass(frozen=True)
class StreamSoftmax:
    """out = the softmax, over the streams of x, of query . stream / sqrt(mean(stream^2) + eps)"""

    out: View
    x: View
    query: Vector
    eps: float


@dataclass(frozen=True)
class Scale:
    """x *= factor, which is one number"""

    x: View
    factor: Vector


@dataclass(frozen=True)
class PositionScale:
    """x *= 1 + growth * log(1 + floor(position / period))"""

    x: View
    growth: float
    period: int


@dataclass(frozen=True)
class Angles:
    """out = [cos(position * frequencies), sin(position * frequencies)] * scale

    At a `rate` of 1, the position is the token's own. At a higher rate, it is where the latest
    whole group of that many tokens begins, or 0 before there is one.
    """

    out: View
    frequencies: Vector
    scale: float
    rate: int = 1


@dataclass(frozen=True)
class Rotate:
    """Rotary embedding of `angles.width` columns of each head, from its column `start`, in place.

    A column turns with its neighbour if `interleaved`, and else with its like in the other half.
    """

    x: View
    angles: View
    head_dim: int
    start: int = 0
    interleaved: bool = False


@dataclass(frozen=True)
class Attention:
    """Stores k and v in the pool, then attends to what the pool holds.

    `window` counts the token itself, and is 0 for full attention. A `reach` is a window over KV
    that is nevertheless kept as full KV. The layer's part of a page begins `offset` bytes in.
    Without k it reads what another layer stored. A `latent` k is also v. A head's sink is one more
    score, which has no value. A position before `first` is seen only by itself.
    """

    out: View
    q: View
    k: View | None
    v: View | None
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    offset: int
    latent: bool = False
    sinks: Vector | None = None
    first: int = 0
    reach: int = 0
    block: BlockMask = BlockMask.NONE


@dataclass(frozen=True)
class Store:
    """Writes each token's slice to a part. A row of x is the newest entry that its token sees."""

    x: View
    part: Part


@dataclass(frozen=True)
class TopK:
    """out = the indexes of the part's entries that have the highest scores, in rising order.

    An entry's score is the sum over heads of weight * relu(q . entry). If scores are equal, the
    earlier entry wins. Indexes count from the first entry that the token sees. If it sees fewer
    than `out` has columns, the other columns are left undefined. `Part` explains `latest`.
    """

    out: View
    q: View
    weights: View
    part: Part
    latest: View | None


@dataclass(frozen=True)
class SparseAttention:
    """Attends, in one softmax, to the entries of a `part` of full KV and to those of a `window`.

    A token attends to those entries of `part` that `TopK` has `chosen`, or to all if that is None.
    All heads share an entry as their key, and its first columns as their value. `Part` explains
    `latest`, and `sinks` are as in `Attention`.
    """

    out: View
    q: View
    scale: float
    part: Part | None
    latest: View | None = None
    chosen: View | None = None
    window: Part | None = None
    sinks: Vector | None = None


@dataclass(frozen=True)
class Compress:
    """out = the pooled values of the latest whole group of `rate` tokens, or 0 before there is one.

    Each column is a weighted mean, by the softmax over the group of gates + bias[position % rate].
    If values are twice as wide as out, groups overlap: the second half of a token's columns goes to
    its own group, and the first half to the next.

    The state's first row is the latest `out`. The open group, which is the unfinished one, then has
    three rows for its running softmax: its largest gate, the sum of its weights, and the sum of its
    weighted values. If groups overlap, the next group has three more.
    """

    out: View
    values: View
    gates: View
    bias: Vector
    rate: int
    state: Tiles


@dataclass(frozen=True)
class Conv:
    """x = causal depthwise convolution of x + bias, then any SiLU. `weight` is [tap, channel]."""

    x: View
    weight: Vector
    bias: Vector | None
    state: Tiles
    silu: bool = True


@dataclass(frozen=True)
class Decay:
    """dt = clamp(softplus(dt + bias), low, high), then out = exp(-exp(rate) * dt)

    With a `bound`, which is negative, out = exp(bound * sigmoid(exp(rate) * (dt + bias))) instead.
    """

    out: View
    dt: View
    rate: Vector
    bias: Vector
    low: float = 0.0
    high: float = float("inf")
    bound: float = 0.0


@dataclass(frozen=True)
class Scan:
    """For each token and head: S = decay * S, S += outer(k, w), out = q @ S + skip * v.

    Mamba-2 writes w = strength * v. The delta rule writes w = sigmoid(strength) * (v - k @ S).
    The decay is one for each head, or for each row of its S.
    """

    out: View
    q: View
    k: View
    v: View
    decay: View
    strength: View
    skip: Vector | None
    delta: bool
    state: Tiles


@dataclass(frozen=True)
class Select:
    """out = the rows of x that need logits"""

    out: View
    x: View


@dataclass(frozen=True)
class Copy:
    """out = x * scale, or added to out. If x has only the rows that need logits and out has all,
    the other rows of out stay as they are."""

    out: View
    x: View
    scale: float = 1.0
    add: bool = False


@dataclass(frozen=True)
class LogSumExp:
    """x = softcap * tanh(x / softcap) unless softcap is 0, then
    out = [log(sum(exp(x))), argmax(x)]"""

    out: View
    x: View
    softcap: float


@dataclass(frozen=True, eq=False)
class Exchange:
    """A point at which ranks exchange values. It has no kernel: the runner calls the program's
    `exchange` with the op, and with the step's rows of x if there is an x. A runner's `flush` skips
    it. `ranks/exchanges.py` has the kinds of exchange."""

    x: View | None


Op = (
    Embed | Matmul | Route | Combine | Norm | Gate | Scale | Angles | Rotate | Attention | Conv
    | PositionScale | Decay | Scan | Select | LogSumExp | ReadAhead | Store | TopK
    | SparseAttention | Compress | Mix | HyperWeights | StreamSoftmax | Copy
)  # fmt: skip
RecurrentOp = Conv | Scan | Compress  # These keep recurrent state, so a runner's `flush` runs them.


@dataclass(frozen=True)
class Program:
    """A model's forward pass, as a list of ops that any back end can run."""

    ops: tuple[Op | Exchange, ...]
    logits: View
    summary: View  # of each row of logits, as `LogSumExp` gives it
    ring_floats: int  # in one slot
    hidden: View  # The hidden states that a drafter's head takes, or that a head gives itself.
    kv_format: KvFormat
    given: View | None = None  # that the chunks fill
    exchange: Callable[[Exchange, Tensor | None], None] | None = None

    @property
    def head(self) -> Matmul:
        """The last product, which gives the logits or some of them."""
        return next(op for op in reversed(self.ops) if isinstance(op, Matmul))

    def segments(self) -> list[tuple[list[Op], Exchange | None]]:
        """Cuts its ops at each `Exchange`, and pairs each piece with the exchange that follows it.
        The last piece has none."""
        segments: list[tuple[list[Op], Exchange | None]] = []
        run: list[Op] = []
        for op in self.ops:
            if isinstance(op, Exchange):
                segments.append((run, op))
                run = []
            else:
                run.append(op)
        return [*segments, (run, None)]

    def ops_for_kv(self, layers: int) -> list[Op]:
        """Its first ops, up to the last of that many layers that store KV. It has no exchange."""
        ((run, _),) = self.segments()
        ends = [at + 1 for at, op in enumerate(run) if isinstance(op, Attention) and op.k]
        return run[: ends[layers - 1]]

    def operands(self, kind: type[T]) -> list[T]:
        """Its distinct matrices, vectors, views or the like, in order."""
        values = (value for op in self.ops for value in vars(op).values())
        return list(dict.fromkeys(value for value in values if isinstance(value, kind)))
