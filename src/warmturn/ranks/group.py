"""The ranks as start-up and the engine see them: a memory, a runner, and word of any failure."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from warmturn.errors import RankError, SetupError
from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.step import Capacity, KernelRunner
from warmturn.model.checkpoint import AnySource
from warmturn.pool.pages import Geometry
from warmturn.ranks.memory import ShardedMemory
from warmturn.ranks.processes import Workers
from warmturn.ranks.rank import Rank, Setup
from warmturn.ranks.runner import AsyncShardedRunner, ShardedRunner
from warmturn.ranks.sharding import Sharding
from warmturn.sizes import format_size

log = logging.getLogger(__name__)

# A collective's own time-out is this much longer, since it could not say which rank has hung.
_BACKSTOP_S = 60
_IN_MEMORY = "/dev/shm"  # The ranks meet in a private folder there, which is removed at once.


class RankGroup:
    """Rank 0, which is this process, and the workers. Those begin their imports at once.

    Call `make_memory`, and then `start`. `read_sharding` is called in each worker.
    """

    _rank: Rank

    def __init__(
        self,
        backend: KernelBackend,
        size: int,
        timeout_s: float,
        read_sharding: Callable[[AnySource], Sharding],
    ):
        if backend.device_name == "cuda" and (found := torch.cuda.device_count()) < size:
            raise SetupError(f"--tensor-parallel-size {size} needs {size} GPUs, and not {found}")
        self._backend = backend
        self._timeout_s = timeout_s
        self._counts: dict[str, int] = {}
        self._workers = Workers(size, timeout_s, lambda: self._counts.get("collectives", 0))
        self._workers.send(
            Setup(read_sharding, type(backend), backend.device_name, backend.threads)
        )

    @property
    def own_kernels(self) -> KernelRunner:
        """Those of rank 0, beside which a drafter runs."""
        kernels: KernelRunner = self._rank.kernels
        return kernels

    def make_memory(self, sharding: Sharding, whole: Geometry, blocks: int) -> ShardedMemory:
        self._rank = Rank(0, self._backend, sharding, blocks)
        self._counts = self._rank.collectives.counts
        return ShardedMemory(self._rank, self._workers, whole)

    def start(self, source: AnySource, capacity: Capacity) -> KernelRunner:
        """Has every rank load its weights, and connects them."""
        rank = self._rank
        workers = self._workers
        try:
            workers.send((source, len(rank.blocks.tensor), capacity))
            rank.load(capacity)
            self._check_numerics(workers.wait_until_loaded())
            parent = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
            with (
                TemporaryDirectory(prefix="warmturn-", dir=parent) as folder,
                workers.naming_failures(),
            ):
                meeting = (Path(folder), self._timeout_s + _BACKSTOP_S)
                workers.send(("connect", meeting))
                rank.connect(*meeting)
        except BaseException as error:
            if rank.kernels:
                rank.kernels.close()
            if isinstance(error, RankError):
                raise SetupError(str(error)) from error
            raise
        self.on_failure(lambda _: rank.collectives.abort())
        sizes = rank.sharding.matrix_bytes
        log.info(
            "Ranks: %d, each with up to %s of matrices and its own pool; workers %s",
            len(sizes),
            format_size(max(sizes)),
            ", ".join(map(str, workers.pids)),
        )
        kind = AsyncShardedRunner if self._backend.is_asynchronous else ShardedRunner
        return kind(rank, workers)

    def on_failure(self, callback: Callable[[RankError], object]) -> None:
        """It is called on another thread, once the workers have all been killed."""
        self._workers.failure.add_done_callback(lambda failure: callback(failure.result()))

    def status(self) -> dict[str, Any]:
        """The entry `ranks` of `GET /cache`."""
        sharding = self._rank.sharding
        return {
            "pids": [os.getpid(), *self._workers.pids],
            "matrix_bytes": sharding.matrix_bytes,
            "full_bytes_per_token": sharding.geometry.layout.full_bytes_per_token,
            **self._counts,
        }

    def close(self) -> None:
        self._workers.close()
        if self._counts:
            self._rank.collectives.disconnect()

    def _check_numerics(self, of_workers: list[str]) -> None:
        for number, numerics_id in enumerate(of_workers, 1):
            if numerics_id != self._backend.numerics_id:
                raise SetupError(
                    f"rank {number} has the kernels {numerics_id}, and rank 0 has "
                    f"{self._backend.numerics_id}; all ranks need devices of one kind"
                )
