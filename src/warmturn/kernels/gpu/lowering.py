"""Gives a program its memory on the device, and turns its ops into launches."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu import attention, experts, metadata, products, recurrent, rowwise
from warmturn.kernels.gpu.activations import buffer_shapes, is_precise
from warmturn.kernels.gpu.frame import Frame, launches
from warmturn.kernels.gpu.metadata import Step
from warmturn.kernels.gpu.streams import Device, Launch
from warmturn.kernels.gpu.weights import PackedMatrix
from warmturn.kernels.ops import Matrix, Program, Tiles, Vector
from warmturn.kernels.step import Capacity

T = TypeVar("T")

KERNEL_MODULES = (attention, experts, products, recurrent, rowwise)  # Each registers its ops.
_PARTIAL_BYTES = 256 << 20  # Enough to split about three million tokens of Qwen3-8B's decodes.
_EXPANDED_ROWS = 256


def operands(program: Program, kind: type[T]) -> list[T]:
    """The program's distinct matrices, vectors or the like, in order."""
    values = (value for op in program.ops for value in vars(op).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, kind)))


def make_frame(
    program: Program,
    pool: Tensor,
    capacity: Capacity,
    device: Device,
    matrices: Mapping[Matrix, PackedMatrix],
) -> Frame:
    """Allocates all that the program needs beside its matrices and the pool."""
    where = device.torch_device

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=where)

    attentions = [op for op in program.ops if isinstance(op, ops.Attention)]
    routes = [op for op in program.ops if isinstance(op, ops.Route)]
    slot_floats = max(map(attention.partial_floats, attentions), default=1)
    slots = min(
        _PARTIAL_BYTES // (4 * slot_floats), capacity.rows * metadata.spans_in(capacity.context)
    )
    step = Step(
        data=zeros(metadata.most_entries(capacity, len(pool))),
        tokens=zeros(capacity.rows),
        positions=zeros(capacity.rows),
        chunks=zeros(capacity.rows),
        output_rows=zeros(capacity.outputs),
    )
    ring_floats = program.ring_floats * capacity.ring_slots
    return Frame(
        target=device.target,
        bucket=capacity,
        step=step,
        sampled=zeros(capacity.outputs),
        buffers={
            buffer: zeros(*each.shape, dtype=each.dtype)
            for buffer, each in buffer_shapes(program, capacity).items()
        },
        matrices=matrices,
        vectors={
            each: each.read().flatten().to(where, copy=True) for each in operands(program, Vector)
        },
        tile_offsets={
            each: torch.tensor(each.offsets, dtype=torch.int32)
            .div(4, rounding_mode="floor")
            .to(where)
            for each in operands(program, Tiles)
        },
        pool=pool,
        kv_format=program.kv_format,
        is_precise=is_precise(program),
        rings=zeros(max(1, capacity.rings), ring_floats + -ring_floats % 16, dtype=torch.float32),
        partials=torch.empty((slots, slot_floats), dtype=torch.float32, device=where),
        choices=zeros(capacity.rows * max((op.routes.buffer.copies for op in routes), default=0)),
        expert_starts=zeros(1 + max((op.logits.width for op in routes), default=0)),
    )


def first_launch(frame: Frame) -> Launch:
    """The launch that begins each step, and derives its rows from its description."""
    arguments = {"step": frame.step, "sampled": frame.sampled, "TILE": _EXPANDED_ROWS}
    return Launch(metadata.expand, (frame.bucket.chunks,), arguments)


def lower(program_ops: Iterable[ops.Op], frame: Frame) -> list[tuple[ops.Op, list[Launch]]]:
    """Each op with its launches."""
    return [(op, list(launches(op, frame))) for op in program_ops]
