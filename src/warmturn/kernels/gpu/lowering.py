"""Gives a program its memory on the device, and turns its ops into launches."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu import (
    attention,
    compress,
    experts,
    matmul,
    metadata,
    parts,
    recurrent,
    rowwise,
    sparse_attention,
    streams,
    topk,
)
from warmturn.kernels.gpu.buffers import buffer_shapes, is_precise
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Device, Launch
from warmturn.kernels.gpu.metadata import StepMetadata
from warmturn.kernels.gpu.weights import PackedMatrix
from warmturn.kernels.ops import Matrix, Program, Tiles, Vector
from warmturn.kernels.step import Capacity

# These are imported so that each registers its ops with `lower_op`.
KERNEL_MODULES = (
    attention,
    compress,
    experts,
    matmul,
    parts,
    recurrent,
    rowwise,
    sparse_attention,
    streams,
    topk,
)
_PARTIAL_BYTES = 256 << 20  # Enough to split about three million tokens of Qwen3-8B's decodes.
_SCRATCH_BYTES = 256 << 20  # Enough for an indexer to score 256 rows of 196,000 tokens at once.
_EXPANDED_ROWS = 256


def make_context(
    program: Program,
    pool: Tensor,
    capacity: Capacity,
    device: Device,
    matrices: Mapping[Matrix, PackedMatrix],
) -> LaunchContext:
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
    step = StepMetadata(
        data=zeros(metadata.most_entries(capacity, len(pool))),
        tokens=zeros(capacity.rows),
        positions=zeros(capacity.rows),
        chunks=zeros(capacity.rows),
        output_rows=zeros(capacity.outputs),
    )
    ring_floats = program.ring_floats * capacity.ring_slots
    return LaunchContext(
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
            each: each.read().flatten().to(where, copy=True) for each in program.operands(Vector)
        },
        tile_offsets={
            each: torch.tensor(each.offsets, dtype=torch.int32)
            .div(4, rounding_mode="floor")
            .to(where)
            for each in program.operands(Tiles)
        },
        pool=pool,
        kv_format=program.kv_format,
        is_precise=is_precise(program),
        rings=zeros(max(1, capacity.rings), ring_floats + -ring_floats % 16, dtype=torch.float32),
        partials=torch.empty(
            (slots if attentions else 0, slot_floats), dtype=torch.float32, device=where
        ),
        scratch=torch.empty(_scratch_floats(program, capacity), dtype=torch.float32, device=where),
        choices=zeros(capacity.rows * max((op.routes.buffer.copies for op in routes), default=0)),
        expert_starts=zeros(1 + max((op.logits.width for op in routes), default=0)),
    )


def _scratch_floats(program: Program, capacity: Capacity) -> int:
    """As much as sparse attention can use, up to a bound, but enough to score one token."""
    rows = [topk.row_words(op, capacity) for op in program.ops if isinstance(op, ops.TopK)]
    wanted = [capacity.rows * each for each in rows] + [
        sparse_attention.partial_floats(op, capacity)
        for op in program.ops
        if isinstance(op, ops.SparseAttention)
    ]
    return max([min(max(wanted, default=0), _SCRATCH_BYTES // 4), *rows])


def first_launch(context: LaunchContext) -> Launch:
    """The launch that begins each step, and derives its rows from its description."""
    arguments = {"step": context.step, "sampled": context.sampled, "TILE": _EXPANDED_ROWS}
    return Launch(metadata.expand, (context.bucket.chunks,), arguments)


def lower(
    program_ops: Iterable[ops.Op], context: LaunchContext
) -> list[tuple[ops.Op, list[Launch]]]:
    """Each op with its launches."""
    return [(op, list(lower_op(op, context))) for op in program_ops]
