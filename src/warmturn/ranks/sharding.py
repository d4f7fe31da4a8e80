"""Turns a model's program into one for each rank.

Every rank has each buffer of activations at its full width, but computes only some of its columns.
The pass here follows which ranks hold each column, and adds an all-gather wherever an op would read
one that its rank lacks. So how an op is cut decides what is sent, and never what is computed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Matrix, Op, Program, View
from warmturn.model.decoder import Recording
from warmturn.pool.pages import Geometry
from warmturn.ranks import splitting
from warmturn.ranks.exchanges import Gather, Merge
from warmturn.ranks.placement import Extents, Section, place_state
from warmturn.ranks.splitting import share

# A product that is this many times narrower than the hidden state, such as a router's, costs less
# to repeat on every rank than to gather.
_THIN = 16

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Sharding:
    """A model that is cut into ranks. The tuples have an entry for each."""

    programs: tuple[Program, ...]
    geometry: Geometry  # Of each rank's pool. A page has the same blocks on all of them.
    extents: tuple[Extents, ...]

    @property
    def size(self) -> int:
        return len(self.programs)

    @cached_property
    def matrix_bytes(self) -> list[int]:
        return [sum(each.size_bytes for each in own.operands(Matrix)) for own in self.programs]


def shard(recording: Recording, whole: Geometry, size: int, layer_split: bool) -> Sharding:
    """Reads no weights, and gives the same result in every process."""
    program = recording.program
    sharder = _Sharder(program, size)
    edges = sorted({0, *(layer.ops.start for layer in recording.layers), len(program.ops)})
    sections = [sharder.section(range(*each)) for each in pairwise(edges)]
    placed = place_state(sections, whole, program.kv_format, layer_split)
    programs = tuple(
        replace(program, ops=tuple(own), ring_floats=placed.ring_floats) for own in placed.ops
    )
    return Sharding(programs, placed.geometry, placed.extents)


@dataclass
class _OpenGather:
    """A buffer's latest gather, which can still take any column that has not been written since."""

    places: list[int]  # Its index among each rank's ops.
    senders: NDArray[np.intp]  # A rank that held each column at that point.
    columns: Mask
    written: Mask


class _Sharder:
    """Goes through a program's ops in order, and gives each rank its share of each."""

    def __init__(self, program: Program, size: int):
        self._program = program
        self._ops = program.segments()[0][0]
        self._ranks = range(size)
        self._seams = _seams(self._ops)
        self._masks: dict[Buffer, Mask] = {}
        self._section: Section = []
        self._open: dict[Buffer, _OpenGather] = {}
        self._cut_matrix = cache(_cut_matrix)  # So that a tied head shares the embedding's rows.

    def section(self, indexes: range) -> Section:
        """The next ops, for each rank."""
        self._section = [[] for _ in self._ranks]
        self._open.clear()
        for index in indexes:
            op = self._ops[index]
            if isinstance(op, ops.Embed) and op.table.cut:
                self._embed(op)
            else:
                self._add(self._shares(op, index))
        if indexes.stop == len(self._ops):
            self._gather([[self._program.logits, self._program.hidden]] * len(self._ranks))
        return self._section

    def _held(self, view: View) -> Mask:
        """Which ranks have the current value of each column, as [rank, column]."""
        if view.buffer not in self._masks:
            self._masks[view.buffer] = np.ones((len(self._ranks), view.buffer.width), np.bool_)
        return self._masks[view.buffer][:, view.start : view.start + view.width]

    def _shares(self, op: Op, index: int) -> Sequence[Sequence[Op]]:
        if isinstance(op, ops.Matmul):
            return self._by_rows(op, self._seams[index])
        if found := splitting.column_groups(op):
            return self._by_columns(op, *found)
        size = len(self._ranks)
        kv_format = self._program.kv_format
        return [[splitting.own_heads(op, rank, size, kv_format) or op] for rank in self._ranks]

    def _embed(self, op: ops.Embed) -> None:
        """Each rank has some of the vocabulary, and gives zeros for the rest."""
        shares = [share(op.table.rows, rank, len(self._ranks)) for rank in self._ranks]
        tables = [self._cut_matrix(op.table, rows) for rows in shares]
        self._add(
            [[replace(op, table=t, first=r.start)] for t, r in zip(tables, shares, strict=True)]
        )
        for own in self._section:
            own.append(Merge(op.out))

    def _by_rows(self, op: ops.Matmul, seams: list[int]) -> list[list[Op]]:
        """A seam is an output column at which a later op's view begins or ends. The ranks that hold
        the input, or else all, share out the rows between each two seams.

        So a rank gets the same heads of q, k and v, and the same columns of an MLP's two halves.
        """
        weight = op.weight
        ranks = np.flatnonzero(self._held(op.x).all(1)).tolist() or list(self._ranks)
        is_thin = weight.experts == 1 and _THIN * weight.rows <= self._program.head.x.width
        if len(ranks) == 1 or is_thin or not weight.cut:
            return [[op] if rank in ranks else [] for rank in self._ranks]
        own = np.zeros((len(self._ranks), weight.rows), np.bool_)
        for start, end in pairwise([0, *seams, weight.rows]):
            for number, rank in enumerate(ranks):
                rows = share(end - start, number, len(ranks))
                own[rank, start + rows.start : start + rows.stop] = True
        return [
            [splitting.own_rows(op, self._cut_matrix(weight, rows), rows) for rows in _runs(mask)]
            for mask in own
        ]

    def _by_columns(self, op: Op, groups: int, names: tuple[str, ...]) -> list[list[Op]]:
        """A rank takes the groups whose inputs it holds. All take a group that none holds."""
        own = np.ones((len(self._ranks), groups), np.bool_)
        for name, view in splitting.inputs(op).items():
            if name in names:
                own &= self._held(view).reshape(len(self._ranks), groups, -1).all(2)
        own |= ~own.any(0)
        return [[splitting.cut(op, names, run, groups) for run in _runs(mask)] for mask in own]

    def _add(self, shares: Sequence[Sequence[Op]]) -> None:
        self._gather([[v for op in own for v in splitting.inputs(op).values()] for own in shares])
        written = [[view for op in own for view in splitting.outputs(op)] for own in shares]
        for view in {view for views in written for view in views}:
            self._held(view)[:] = False
            if gather := self._open.get(view.buffer):
                gather.written[view.start : view.start + view.width] = True
        for rank, views in enumerate(written):
            self._section[rank] += shares[rank]
            for view in views:
                self._held(view)[rank] = True

    def _gather(self, needed: list[list[View]]) -> None:
        """Gives all ranks the columns that any of them lacks, in one collective for each buffer."""
        lacking: dict[Buffer, Mask] = {}
        for rank, views in enumerate(needed):
            for view in views:
                if not (held := self._held(view)[rank]).all():
                    columns = lacking.setdefault(view.buffer, np.zeros(view.buffer.width, np.bool_))
                    columns[view.start : view.start + view.width] |= ~held
        for buffer, columns in lacking.items():
            self._gather_columns(buffer, columns)

    def _gather_columns(self, buffer: Buffer, columns: Mask) -> None:
        held = self._held(buffer.view)
        gather = self._open.get(buffer)
        if not gather or (gather.written & columns).any():
            places = list(map(len, self._section))
            gather = _OpenGather(places, held.argmax(0), columns, np.zeros_like(columns))
            self._open[buffer] = gather
        gather.columns |= columns
        runs = (_runs(gather.columns & (gather.senders == rank)) for rank in self._ranks)
        op = Gather(buffer.view, tuple(map(tuple, runs)))
        for own, place in zip(self._section, gather.places, strict=True):
            own[place : place + 1] = [op]
        held[:, columns] = True


def _seams(program_ops: list[Op]) -> dict[int, list[int]]:
    """For each product, by its index, the places in its output where a later op's view begins or
    ends. Those of other products do not count, since they may take the heads one by one."""
    seams = {}
    edges: defaultdict[Buffer, set[int]] = defaultdict(set)
    for index, op in reversed(list(enumerate(program_ops))):
        if isinstance(op, ops.Matmul):
            out = op.out
            inside = {at for at in edges[out.buffer] if 0 < at - out.start < out.width}
            edges[out.buffer] -= inside
            seams[index] = sorted(at - out.start for at in inside)
        else:
            for view in splitting.inputs(op).values():
                edges[view.buffer] |= {view.start, view.start + view.width}
    return seams


def _cut_matrix(matrix: Matrix, rows: range) -> Matrix:
    assert matrix.cut
    return matrix.cut(rows)


def _runs(mask: Mask) -> Iterator[range]:
    """Each run of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return map(range, edges[::2], edges[1::2])
