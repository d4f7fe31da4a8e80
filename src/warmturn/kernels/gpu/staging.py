"""Uploads and downloads that do not make the host wait for the device."""

from collections import deque
from collections.abc import Callable
from itertools import cycle
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from warmturn.kernels.gpu.device import Device, Event

_BUFFERS = 3  # For a step that runs, one that is queued behind it, and one that is being written.


def pinned_like(device: Device, tensor: Tensor) -> Tensor:
    return device.pinned(tensor.nbytes).view(tensor.dtype).view(tensor.shape)


class Uploads:
    """Pinned buffers that take turns to fill one tensor on the device."""

    def __init__(self, device: Device, target: Tensor):
        self._stream = device.compute
        self._target = target
        self._buffers: deque[tuple[Tensor, Event]] = deque(
            (pinned_like(device, target), device.compute.record()) for _ in range(_BUFFERS)
        )

    def begin(self) -> NDArray[Any]:
        """Returns the next buffer to write, once its last copy has been made."""
        buffer, copied = self._buffers[0]
        copied.synchronize()
        return buffer.numpy()

    def send(self, length: int) -> None:
        """Queues a copy of that buffer's first `length` rows."""
        buffer, _ = self._buffers.popleft()
        self._stream.copy(self._target[:length], buffer[:length])
        self._buffers.append((buffer, self._stream.record()))


class Downloads:
    """Pinned buffers that take turns to receive one tensor of the device."""

    def __init__(self, device: Device, source: Tensor):
        self._stream = device.compute
        self._source = source
        self._buffers = cycle([pinned_like(device, source) for _ in range(_BUFFERS)])

    def start(self, length: int) -> Callable[[], NDArray[Any]]:
        """Queues a copy of the first `length` rows. The result waits for that alone, and returns
        them. They are valid until the buffer's next turn."""
        buffer = next(self._buffers)[:length]
        self._stream.copy(buffer, self._source[:length])
        copied = self._stream.record()

        def rows() -> NDArray[Any]:
            copied.synchronize()
            return buffer.numpy()

        return rows
