"""Where a program's matrices are kept: on the device, or offloaded to pinned host memory.

With `uva`, the kernels read an offloaded matrix where it is. With `prefetch`, the offloaded layers
take turns in a few buffers on the device, which a side stream fills while earlier layers run. The
kernels and the bytes are the same either way, and so are the results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from warmturn.kernels.gpu.buffers import is_precise
from warmturn.kernels.gpu.device import Device, Event, Launch, Stream
from warmturn.kernels.gpu.weights import PackedMatrix, pack
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.ops import Matmul, Matrix, Op, Program

_ALIGNMENT = 512  # As PyTorch aligns its own tensors, so that Triton compiles the same kernels.


class DeviceWeights:
    """A program's matrices, as its kernels see them. It shares those that `beside` has on the
    device already."""

    def __init__(
        self,
        program: Program,
        device: Device,
        beside: Self | None = None,
        offloaded: MappedWeights | None = None,
    ):
        precise = is_precise(program)
        layers = [
            _PinnedLayer(each, device, precise) for each in (offloaded.layers if offloaded else ())
        ]
        self._prefetcher = None
        if offloaded and offloaded.prefetch_step and layers:
            self._prefetcher = _Prefetcher(layers, offloaded.prefetch_step, device)
        self.matrices: dict[Matrix, PackedMatrix] = {}
        for number, layer in enumerate(layers):
            memory = self._prefetcher.buffer(number) if self._prefetcher else layer.memory
            self.matrices |= layer.matrices_in(memory)
        self._resident: dict[Matrix, PackedMatrix] = dict(beside._resident) if beside else {}
        for matrix in program.operands(Matrix):
            if matrix not in self.matrices and matrix not in self._resident:
                self._resident[matrix] = pack(matrix, device.torch_device, precise)
        self.matrices |= self._resident

    def enqueue(self, lowered: Sequence[tuple[Op, list[Launch]]], stream: Stream) -> None:
        """Queues each op's launches, and any copies of the weights that they need."""
        if self._prefetcher:
            self._prefetcher.enqueue(lowered, stream)
            return
        for _, launches in lowered:
            for launch in launches:
                stream.launch(launch)


class _PinnedLayer:
    """One layer's packed matrices, end to end in pinned memory, so that one copy moves them all.
    They are packed on the host, and take none of the device's memory."""

    def __init__(self, matrices: Sequence[Matrix], device: Device, precise: bool):
        packed = {each: pack(each, torch.device("cpu"), precise) for each in matrices}
        self.memory = device.pinned(_offsets(packed)[-1])
        self.matrices = _lay_out(packed, self.memory)
        for matrix, source in packed.items():
            for name, tensor in source.tensors.items():
                self.matrices[matrix].tensors[name].copy_(tensor)

    def matrices_in(self, memory: Tensor) -> dict[Matrix, PackedMatrix]:
        """The matrices as they lie in this layer's memory, or in a copy of it."""
        return _lay_out(self.matrices, memory)


def _offsets(matrices: Mapping[Matrix, PackedMatrix]) -> list[int]:
    """Where each of their tensors begins, and where the last one ends."""
    sizes = (each.nbytes for matrix in matrices.values() for each in matrix.tensors.values())
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _lay_out(matrices: Mapping[Matrix, PackedMatrix], memory: Tensor) -> dict[Matrix, PackedMatrix]:
    """Matrices of the same shapes, whose tensors are views of those bytes."""
    offsets = iter(_offsets(matrices))

    def view_like(tensor: Tensor) -> Tensor:
        return memory.narrow(0, next(offsets), tensor.nbytes).view(tensor.dtype).view(tensor.shape)

    return {
        matrix: replace(each, tensors={name: view_like(t) for name, t in each.tensors.items()})
        for matrix, each in matrices.items()
    }


class _Prefetcher:
    """Copies each offloaded layer to the device when the one `step` before it begins to run."""

    def __init__(self, layers: Sequence[_PinnedLayer], step: int, device: Device):
        self._layers = layers
        self._step = step
        self._stream = device.new_stream()
        self._layer_of = {each: n for n, layer in enumerate(layers) for each in layer.matrices}
        size_bytes = max(len(layer.memory) for layer in layers)
        self._buffers = [
            torch.empty(size_bytes, dtype=torch.uint8, device=device.torch_device)
            for _ in layers[: step + 1]
        ]

    def buffer(self, number: int) -> Tensor:
        """Where the kernels read that layer."""
        return self._buffers[number % len(self._buffers)][: len(self._layers[number].memory)]

    def enqueue(self, lowered: Sequence[tuple[Op, list[Launch]]], stream: Stream) -> None:
        """`stream` waits for every copy, so the side stream has joined a graph by its end."""
        numbers = [
            self._layer_of.get(op.weight) if isinstance(op, Matmul) else None for op, _ in lowered
        ]
        needed = sorted({number for number in numbers if number is not None})
        copies = {number: self._copy(number, stream) for number in needed[: self._step]}
        later = iter(needed[self._step :])
        for number, (_, launches) in zip(numbers, lowered, strict=True):
            if number is not None and number in copies:
                stream.wait(copies.pop(number))
                if (ahead := next(later, None)) is not None:
                    copies[ahead] = self._copy(ahead, stream)
            for launch in launches:
                stream.launch(launch)

    def _copy(self, number: int, stream: Stream) -> Event:
        self._stream.wait(stream.record())  # By then, the buffer's last layer has run.
        self._stream.copy(self.buffer(number), self._layers[number].memory)
        return self._stream.record()
