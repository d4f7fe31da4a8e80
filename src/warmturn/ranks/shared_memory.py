"""An all-gather through shared memory, for the small messages of decoding on a CPU.

Gloo passes each through sockets and more threads, which can take longer than a layer's products.
"""

import mmap
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

MESSAGE_BYTES = 256 << 10  # The most from each rank.


class SharedSlots:
    """Each rank writes its message to its slot, and then a byte to every other rank's pipe. It goes
    on once it has read as many bytes as it wrote. If the others have died, its pipe ends.

    A rank can be at most one round ahead of another, so two sets of slots take turns.
    """

    def __init__(self, folder: Path, rank: int, size: int, barrier: Callable[[], None]):
        self._rank = rank
        self._round = 0
        os.mkfifo(folder / str(rank))
        self._inbox = os.open(folder / str(rank), os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(self._inbox, True)
        size_bytes = 2 * size * MESSAGE_BYTES
        with (folder / "slots").open("a+b") as file:
            file.truncate(size_bytes)
            memory = torch.frombuffer(mmap.mmap(file.fileno(), size_bytes), dtype=torch.uint8)
        self._slots = list(memory.view(2, size, MESSAGE_BYTES))
        barrier()
        others = (folder / str(each) for each in range(size) if each != rank)
        self._outboxes = [os.open(each, os.O_WRONLY | os.O_NONBLOCK) for each in others]
        barrier()

    def all_gather(self, own: Tensor) -> Tensor:
        """Returns every rank's message, as [rank, row, column]. It is valid until the next call."""
        slots = self._slots[self._round % 2][:, : own.nbytes]
        messages: Tensor = slots.view(own.dtype).view(-1, *own.shape)
        self._round += 1
        messages[self._rank] = own
        for outbox in self._outboxes:
            os.write(outbox, b"\0")
        missing = len(self._outboxes)
        while missing:
            if not (arrived := os.read(self._inbox, missing)):
                raise BrokenPipeError("the other ranks have ended")
            missing -= len(arrived)
        return messages

    def close(self) -> None:
        for each in (self._inbox, *self._outboxes):
            os.close(each)
