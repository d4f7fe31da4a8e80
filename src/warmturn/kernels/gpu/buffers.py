"""A program's buffers on the device, as kernels see them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Program, View
from warmturn.kernels.step import Capacity

_STRIDE_MULTIPLE = 16  # Triton loads whole vectors only if it knows a stride to be a multiple.


class Rows(NamedTuple):
    """A view as a kernel's argument."""

    data: Tensor
    stride: int
    width: int
    step_rows: Tensor  # Points to the count of the step's rows, or of its outputs.
    copies: int


def buffer_shapes(program: Program, capacity: Capacity) -> dict[Buffer, Tensor]:
    """A tensor without memory for each buffer, with the shape and dtype that it needs.

    Unless the KV is float32, products take bfloat16, and a buffer that they read is kept so. The
    exceptions stay float32: sums over layers, whatever state is made from, and what the host sees.
    """
    views = program.operands(View)
    inputs = [op.x for op in program.ops if isinstance(op, ops.Matmul)]
    narrow = {view.buffer for view in inputs}
    narrow -= {view.buffer for view in (*inputs[-1:], program.hidden, program.given) if view}
    for op in program.ops:
        match op:
            case ops.Embed(out=view) | ops.Select(out=view) | ops.Conv(x=view):
                narrow.discard(view.buffer)
            case ops.Attention(k=View() as view) | ops.Store(x=view) | ops.Compress(values=view):
                narrow.discard(view.buffer)
    shapes = {}
    for buffer in dict.fromkeys(view.buffer for view in views):
        rows = (capacity.outputs if buffer.per_output else capacity.rows) * buffer.copies
        is_narrow = buffer in narrow and not is_precise(program)
        shapes[buffer] = torch.empty(
            (rows, buffer.width + -buffer.width % _STRIDE_MULTIPLE),
            dtype=torch.bfloat16 if is_narrow else torch.float32,
            device="meta",
        )
    return shapes


def is_precise(program: Program) -> bool:
    """Whether products are in float32, without tensor cores. It follows the KV, as on a CPU."""
    return program.kv_format.dtype == "float32"


@triton.jit
def row_count(x: Rows) -> tl.tensor:
    return tl.load(x.step_rows) * x.copies


@triton.jit
def cells(x: Rows, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers to those rows and columns, which broadcast against each other."""
    return x.data + rows.to(tl.int64) * x.stride + columns


@triton.jit
def read(x: Rows, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads as float32, with zeros outside the mask. `tl.store` rounds to a buffer's own dtype."""
    return tl.load(cells(x, rows, columns), mask, other=0.0).to(tl.float32)
