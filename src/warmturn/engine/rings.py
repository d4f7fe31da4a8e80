"""Lets a sequence's stored recurrent state lag, so that drafted tokens can be taken back.

A recurrent layer cannot undo a token. So the kernels write the latest tokens' updates to a small
ring buffer, and apply them to the stored state only once they are certain.
"""

from dataclasses import dataclass

import numpy as np

from warmturn.engine.replay_trials import ReplayTrials
from warmturn.engine.sequence import Allocation, Sequence
from warmturn.kernels.step import Chunk, KernelRunner, Ring

# With --use-replayssm, this many tokens wait in the ring, and the next one writes the state. Each
# is read and applied again at every step, so more would cost as much traffic as they save.
REPLAY_SLOTS = 4


@dataclass
class Rings:
    """Lends the kernels' ring buffers to sequences."""

    kernels: KernelRunner
    free: list[int]
    slots: int
    trials: ReplayTrials | None = None  # With --use-replayssm.
    is_lazy: bool = False  # A decoding sequence stores its state only when its ring is full.

    def begin_step(self, sequences: list[Sequence], now_s: float) -> None:
        """Chooses whether a step uses ReplaySSM. One with any prefill never does."""
        if not self.trials:
            return
        if sequences and all(each.is_decoding for each in sequences):
            self.is_lazy = self.trials.is_lazy(len(sequences), now_s)
        else:
            self.trials.interrupt()
            self.is_lazy = False

    def lend(self, allocation: Allocation, chunk: Chunk, verified_end: int) -> None:
        """Call just before a chunk runs, whose tokens from `verified_end` on may be taken back."""
        last = allocation.ring
        stored_at = last.store_at if last else chunk.position
        is_decoding = chunk.position > 0 and chunk.outputs == len(chunk.tokens)
        can_wait = self.is_lazy and is_decoding and chunk.end - stored_at <= self.slots
        store_at = stored_at if can_wait else verified_end
        if stored_at < chunk.position or store_at < chunk.end:
            number = last.number if last else self.free.pop()
            allocation.ring = Ring(number, stored_at, store_at)
            chunk.ring = allocation.ring
        else:
            self.take_back(allocation)

    def flush(self, allocation: Allocation) -> None:
        """Brings the stored state up to the sequence's position."""
        last = allocation.ring
        position = allocation.state.position
        if last and last.store_at < position:
            allocation.ring = Ring(last.number, last.store_at, position)
            no_tokens = np.empty(0, np.int32)
            self.kernels.flush(
                Chunk(
                    no_tokens, position, 0, allocation.state.page_tables, {}, ring=allocation.ring
                )
            )

    def take_back(self, allocation: Allocation) -> None:
        if allocation.ring:
            self.free.append(allocation.ring.number)
            allocation.ring = None
