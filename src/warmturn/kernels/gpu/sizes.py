"""How much of the device's memory a program will take, before any of it has been allocated."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from warmturn.kernels.coding import Coding
from warmturn.kernels.gpu.device import Device
from warmturn.kernels.gpu.lowering import make_context
from warmturn.kernels.gpu.weights import padded_columns
from warmturn.kernels.ops import Exchange, Matrix, Op, Program, Vector
from warmturn.kernels.step import Capacity

_ANY_POOL_BLOCKS = 1 << 30  # A step's description is shorter only if the pool is very small.


def packed_bytes(matrix: Matrix, is_precise: bool) -> int:
    """The size of what `weights.pack` makes. A code takes a whole nibble or a whole byte."""
    form = matrix.form
    if isinstance(form, Coding):
        bits = form.bits_per_weight - form.bits + (4 if form.bits <= 4 else 8)
    else:
        bits = 8 * form.itemsize if is_precise else 16
    columns = padded_columns(matrix.columns, form if isinstance(form, Coding) else None)
    return int(matrix.experts * matrix.rows * columns * bits / 8)


def context_bytes(program: Program, capacity: Capacity, device: Device) -> int:
    """The size of the activations, attention's partial results and a step's description. It makes
    a context whose tensors have no memory, and leaves out vectors and rings."""
    meta = copy(device)
    meta.torch_device = torch.device("meta")
    program = replace(program, ops=tuple(map(_without_vectors, program.ops)), ring_floats=0)
    pool = torch.empty((_ANY_POOL_BLOCKS, 0), device="meta")
    context = make_context(program, pool, capacity, meta, {})
    members = (*vars(context).values(), *context.step, *context.buffers.values())
    return sum(each.nbytes for each in members if isinstance(each, Tensor))


def _without_vectors(op: Op | Exchange) -> Op | Exchange:
    """A model's vectors cannot be read before it has been downloaded."""
    empty = Vector(lambda: torch.empty(0))
    names = [name for name, value in vars(op).items() if isinstance(value, Vector)]
    return replace(op, **dict.fromkeys(names, empty))  # type: ignore[arg-type]
