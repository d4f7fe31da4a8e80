"""Where a program's matrices are kept."""

from collections.abc import Sequence
from typing import Self

from warmturn.kernels.gpu.activations import is_precise
from warmturn.kernels.gpu.lowering import operands
from warmturn.kernels.gpu.streams import Device, Launch, Stream
from warmturn.kernels.gpu.weights import PackedMatrix, pack
from warmturn.kernels.ops import Matrix, Op, Program


class DeviceWeights:
    """A program's matrices on the device. It shares those that `beside` has already."""

    def __init__(self, program: Program, device: Device, beside: Self | None = None):
        self.matrices: dict[Matrix, PackedMatrix] = dict(beside.matrices) if beside else {}
        for matrix in operands(program, Matrix):
            if matrix not in self.matrices:
                self.matrices[matrix] = pack(matrix, device.torch_device, is_precise(program))

    def enqueue(self, lowered: Sequence[tuple[Op, list[Launch]]], stream: Stream) -> None:
        """Queues each op's launches."""
        for _, launches in lowered:
            for launch in launches:
                stream.launch(launch)
