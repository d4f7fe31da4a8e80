"""What the kernels are given for one step, and what they give back."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32  # as in csrc/step.h

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, and the pool blocks that hold its state."""

    tokens: Ints
    position: int  # of the first token
    outputs: int  # how many of the last tokens need logits
    full: Ints  # [page, layer]
    window: Ints  # [page, layer]
    recurrent: Ints  # [1, block]
    snapshots: dict[int, Ints]  # blocks that get the recurrent state as it is at a position
    replays: bool = False  # its full KV is in the pool already, and must be left as it is


class Runner(Protocol):
    def run(self, chunks: list[Chunk]) -> tuple[Floats, Floats]:
        """Returns logits as [output, vocabulary], and the log of each row's sum of exponentials.

        Both are valid until the next call.
        """

    def close(self) -> None: ...
