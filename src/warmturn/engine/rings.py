"""Lets a sequence's stored recurrent state lag, so that tokens can be taken back."""

from dataclasses import dataclass

import numpy as np

from warmturn.engine.sequence import Allocation
from warmturn.kernels.step import Chunk, KernelRunner, Ring

REPLAY_SLOTS = 8  # tokens between two writes of the whole state, with --use-replayssm


@dataclass
class Rings:
    runner: KernelRunner
    free: list[int]
    slots: int
    is_lazy: bool = False  # a decoding sequence stores its state only when its ring is full

    def lend(self, running: Allocation, chunk: Chunk, sure_end: int) -> None:
        """Call just before a chunk runs, whose tokens from `sure_end` on may be taken back."""
        last = running.ring
        stored_at = last.store_at if last else chunk.position
        is_decoding = chunk.position > 0 and chunk.outputs == len(chunk.tokens)
        can_wait = self.is_lazy and is_decoding and chunk.end - stored_at <= self.slots
        store_at = stored_at if can_wait else sure_end
        if last or store_at < chunk.end:
            number = last.number if last else self.free.pop()
            chunk.ring = running.ring = Ring(number, stored_at, store_at)

    def flush(self, running: Allocation) -> None:
        """Brings the stored state up to the sequence's position."""
        last, position = running.ring, running.state.position
        if last and last.store_at < position:
            running.ring = Ring(last.number, last.store_at, position)
            full, window, recurrent = (table.rows for table in running.state.tables.values())
            tokens = np.empty(0, np.int32)
            self.runner.flush(
                Chunk(tokens, position, 0, full, window, recurrent, {}, ring=running.ring)
            )

    def take_back(self, running: Allocation) -> None:
        if running.ring:
            self.free.append(running.ring.number)
