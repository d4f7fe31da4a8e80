"""Adds the ops that read offloaded weights ahead to a model's program."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from warmturn.kernels.ops import Matmul, Op, Program, ReadAhead, Route
from warmturn.model.decoder import Layer

# With this many rows for each expert most are chosen, and the products take long enough to hide the
# reading of the rest. All are then read ahead of the router.
_ROWS_THAT_NEED_AN_EXPERT = 32


def with_read_ahead(program: Program, layers: Sequence[Layer], step: int) -> Program:
    """Each of those layers is read when the one that is `step` before it among them runs. Its
    chosen experts are read as soon as its router has run."""
    before: defaultdict[int, list[Op]] = defaultdict(list)  # By the index of the op they precede.
    starts = [0] * step  # Where the reading of each layer starts.
    for number, layer in enumerate(layers):
        start = layer.ops.start
        for index in layer.ops:
            op = program.ops[index]
            if isinstance(op, Route):
                start = index + 1
            elif isinstance(op, Matmul):
                experts = op.weight.experts
                least_rows = _ROWS_THAT_NEED_AN_EXPERT * experts if op.routes else 1
                before[starts[number]].append(ReadAhead(op.weight, experts, op.x, least_rows))
                if op.routes:
                    before[start].append(ReadAhead(op.weight, experts, op.x, 1, op.routes))
        starts.append(start)  # This layer's chosen experts are more urgent than a later layer.
    ops = [each for index, op in enumerate(program.ops) for each in (*before[index], op)]
    return replace(program, ops=tuple(ops))
