"""What every rank has: its share of the pool and of the weights, and kernels for its program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.blocks import HostCopy
from warmturn.kernels.kv import KV_DTYPES
from warmturn.kernels.step import Bytes, Capacity, Chunk, Ints, Logits, RowSampling, Samples
from warmturn.model.checkpoint import AnySource
from warmturn.ranks.collectives import Collectives
from warmturn.ranks.sharding import Sharding


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to become a rank."""

    read_sharding: Callable[[AnySource], Sharding]
    backend: type[KernelBackend]
    device_name: str
    threads: int

    def use_device(self, number: int) -> None:
        """Rank `i` has the `i`-th GPU. Each thread has to choose it."""
        if self.device_name == "cuda":
            torch.cuda.set_device(number)


class Rank:
    """One rank. Rank 0 has all of them call the same methods, in the same order."""

    def __init__(self, number: int, backend: KernelBackend, sharding: Sharding, blocks: int):
        self.number = number
        self.backend = backend
        self.sharding = sharding
        self.blocks = backend.make_blocks(blocks, sharding.geometry.block_bytes)
        self.collectives = Collectives(number, sharding.size, self.blocks.tensor)
        self.kernels: Any = None

    def load(self, capacity: Capacity) -> None:
        torch.set_num_threads(self.backend.threads)
        program = replace(self.sharding.programs[self.number], exchange=self.collectives.run)
        pool = self.blocks.tensor.view(KV_DTYPES[program.kv_format.dtype])
        self.kernels = self.backend.start(program, pool, capacity)

    def connect(self, folder: Path, timeout_s: float) -> None:
        self.collectives.connect(folder, timeout_s)

    def run(self, chunks: list[Chunk]) -> Logits:
        self.collectives.begin_step(chunks)
        logits: Logits = self.kernels.run(chunks)
        return logits

    def run_without_graphs(self, chunks: list[Chunk]) -> Logits:
        self.collectives.begin_step(chunks)
        return self.backend.run_without_graphs(self.kernels, chunks)

    def submit(self, chunks: list[Chunk], rows: Sequence[RowSampling]) -> Callable[[], Samples]:
        """Every rank samples, and so has the tokens that the next step may name by their rows."""
        self.collectives.begin_step(chunks)
        samples: Callable[[], Samples] = self.kernels.submit(chunks, rows)
        return samples

    def flush(self, chunk: Chunk) -> None:
        self.kernels.flush(chunk)

    def copy(self, sources: Ints, targets: Ints) -> None:
        self.blocks.copy(sources, targets)

    def zero(self, blocks: Ints) -> None:
        self.blocks.zero(blocks)

    # These two are for any thread.

    def read_pages(self, pages: list[Ints], fence: Any) -> list[Bytes]:
        block_bytes = self.sharding.geometry.block_bytes
        copies = [HostCopy(page, np.empty((len(page), block_bytes), np.uint8)) for page in pages]
        self.blocks.gather(copies, fence)
        return [each.data for each in copies]

    def write_pages(self, copies: list[HostCopy], fence: Any) -> None:
        self.blocks.scatter(copies, fence)
