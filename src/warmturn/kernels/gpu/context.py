"""What an op's launches are made from: the device's tensors, and the size of the step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import singledispatch
from typing import overload

from torch import Tensor

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels.gpu.buffers import Rows
from warmturn.kernels.gpu.device import Launch, Target
from warmturn.kernels.gpu.metadata import OUTPUT_COUNT, ROW_COUNT, StepMetadata
from warmturn.kernels.gpu.weights import PackedMatrix
from warmturn.kernels.ops import Buffer, Matrix, ReadAhead, Tiles, Vector, View
from warmturn.kernels.step import Capacity


@dataclass(frozen=True)
class LaunchContext:
    """The device tensors that a model's kernels use. Their grids must cover a step of `bucket`."""

    target: Target
    bucket: Capacity
    step: StepMetadata
    sampled: Tensor  # The token that the last step chose for each of its outputs.
    buffers: Mapping[Buffer, Tensor]
    matrices: Mapping[Matrix, PackedMatrix]
    vectors: Mapping[Vector, Tensor]
    tile_offsets: Mapping[Tiles, Tensor]
    pool: Tensor  # [block, element], in the dtype of KV
    kv_format: KvFormat
    is_precise: bool
    rings: Tensor  # [ring, float]
    partials: Tensor  # [slot, float]: attention's results for single spans.
    scratch: Tensor  # Floats that an op of sparse attention may use until it ends.
    choices: Tensor  # The experts of each row, in the order of their rank.
    expert_starts: Tensor  # Where each expert's rows begin, and where the last one's end.

    @overload
    def rows(self, view: View) -> Rows: ...
    @overload
    def rows(self, view: None) -> None: ...
    def rows(self, view: View | None) -> Rows | None:
        if view is None:
            return None
        buffer = view.buffer
        tensor = self.buffers[buffer]
        count = self.step.data[OUTPUT_COUNT if buffer.per_output else ROW_COUNT :]
        return Rows(tensor[:, view.start :], tensor.stride(0), view.width, count, buffer.copies)

    def most_rows(self, view: View) -> int:
        buffer = view.buffer
        return (self.bucket.outputs if buffer.per_output else self.bucket.rows) * buffer.copies

    def vector(self, vector: Vector | None) -> Tensor | None:
        return self.vectors[vector] if vector else None


@singledispatch
def lower_op(op: object, context: LaunchContext) -> Iterator[Launch]:
    """The launches that compute an op. Each module of kernels registers its own ops."""
    raise TypeError(f"{op!r} is not an op")


@lower_op.register
def _read_ahead(op: ReadAhead, context: LaunchContext) -> Iterator[Launch]:
    """It is a hint about mapped files, which these kernels do not read."""
    return iter(())
