"""The memory behind the pool, as blocks of bytes. Each back end chooses its own kind."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from warmturn.kernels.memory import reserve
from warmturn.kernels.step import Bytes, Ints

_OVERREAD_BYTES = 128  # The native kernels load whole vectors, which may pass the last block.


class HostCopy(NamedTuple):
    """Some of the pool's blocks, and ordinary host memory for their bytes."""

    blocks: Ints
    data: Bytes  # [block, byte]


class BlockMemory(Protocol):
    """An array of equal blocks on a device, and every copy within it or between it and the host."""

    tensor: Tensor  # [block, byte]

    @property
    def array(self) -> Bytes | None:
        """The same memory, if the host may use it directly whenever no step is running."""

    def copy(self, sources: Ints, targets: Ints) -> None:
        """Copies blocks, after the steps that have been submitted and before any later one."""

    def zero(self, blocks: Ints) -> None:
        """Clears blocks, in the same order as `copy`."""

    def fence(self) -> Any:
        """Marks the device's work so far, for `gather` and `scatter` to wait for."""

    # Any thread may call these two, on blocks that no work after the fence writes to. They return
    # when the bytes have arrived.

    def gather(self, copies: Sequence[HostCopy], fence: Any) -> None:
        """Copies blocks to the host."""

    def scatter(self, copies: Sequence[HostCopy], fence: Any) -> None:
        """Copies blocks from the host."""


class HostBlocks:
    """A `BlockMemory` on the CPU. It copies with numpy, so that torch's threads never wake beside
    the kernels'."""

    def __init__(self, count: int, block_bytes: int):
        size_bytes = count * block_bytes
        self.array = reserve(size_bytes + _OVERREAD_BYTES)[:size_bytes].reshape(count, block_bytes)
        self.tensor = torch.from_numpy(self.array)

    def copy(self, sources: Ints, targets: Ints) -> None:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self.array[target] = self.array[source]

    def zero(self, blocks: Ints) -> None:
        self.array[blocks] = 0

    def fence(self) -> None:
        """A step has ended by the time that it returns."""

    def gather(self, copies: Sequence[HostCopy], fence: None) -> None:
        for blocks, data in copies:
            np.take(self.array, blocks, axis=0, out=data, mode="clip")

    def scatter(self, copies: Sequence[HostCopy], fence: None) -> None:
        for blocks, data in copies:
            self.array[blocks] = data


class TorchBlocks:
    """A `BlockMemory` on any of PyTorch's devices. Its copies take turns with the model."""

    array = None

    def __init__(self, count: int, block_bytes: int, device: torch.device):
        self.tensor = torch.empty((count, block_bytes), dtype=torch.uint8, device=device)

    def copy(self, sources: Ints, targets: Ints) -> None:
        self.tensor[targets.tolist()] = self.tensor[sources.tolist()]

    def zero(self, blocks: Ints) -> None:
        self.tensor[blocks.tolist()] = 0

    def fence(self) -> None:
        """All threads use the device's default stream, which keeps their work in order."""

    def gather(self, copies: Sequence[HostCopy], fence: None) -> None:
        for blocks, data in copies:
            torch.from_numpy(data).copy_(self.tensor[blocks.tolist()])

    def scatter(self, copies: Sequence[HostCopy], fence: None) -> None:
        for blocks, data in copies:
            self.tensor[blocks.tolist()] = torch.tensor(data, device=self.tensor.device)
