"""The device pool's memory."""

import torch

from warmturn.kernels.memory import reserve
from warmturn.kernels.step import Ints

_OVERREAD_BYTES = 128  # the native kernels load whole vectors, which may pass the last block


class DeviceMemory:
    def __init__(self, blocks: int, block_bytes: int, dtype: torch.dtype, device: torch.device):
        size_bytes = blocks * block_bytes
        if device.type == "cpu":
            raw = torch.from_numpy(reserve(size_bytes + _OVERREAD_BYTES)[:size_bytes])
        else:
            raw = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        raw = raw.view(blocks, block_bytes)
        self.tensor = raw.view(dtype)
        # On a CPU numpy does the copying, so that torch's threads never wake beside the kernels'.
        self._blocks = raw.numpy() if device.type == "cpu" else raw

    def copy(self, sources: Ints, targets: Ints) -> None:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self._blocks[target] = self._blocks[source]
