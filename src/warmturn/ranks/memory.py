"""The pools of all ranks as one memory, whose payloads are those of a single rank.

So the tiers and the hand-over know nothing of ranks, and any number of ranks can load a record.
"""

from typing import Any

import numpy as np

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import StateClass
from warmturn.kernels.blocks import HostCopy
from warmturn.kernels.step import Bytes, Ints
from warmturn.pool.memory import DeviceMemory
from warmturn.pool.pages import Geometry
from warmturn.ranks.processes import Workers
from warmturn.ranks.rank import Rank


class ShardedMemory(DeviceMemory):
    """`whole` is the geometry of a single rank. A fence is rank 0's own, and the number of commands
    that the workers must have done."""

    def __init__(self, rank: Rank, workers: Workers, whole: Geometry):
        super().__init__(rank.blocks, whole, rank.sharding.programs[0].kv_format)
        self.prefers_batches = True
        self._rank = rank
        self._workers = workers
        self._extents = rank.sharding.extents
        self._sources = {each: self._ranks_to_read(each) for each in StateClass}

    def copy(self, sources: Ints, targets: Ints) -> None:
        self._workers.send(("copy", (sources, targets)))
        self._rank.copy(sources, targets)

    def zero(self, page: Ints) -> None:
        self._workers.send(("zero", (page,)))
        self._rank.zero(page)

    def fence(self) -> tuple[Any, int]:
        return self.blocks.fence(), self._workers.sent_commands

    def in_place(self, page: Ints, address: RecordAddress) -> None:
        """No rank has a whole payload."""

    def _gather(self, copies: list[HostCopy], classes: list[StateClass], fence: Any) -> None:
        own_fence, commands = fence
        wanted = [
            [index for index, each in enumerate(classes) if rank in self._sources[each]]
            for rank in range(len(self._extents))
        ]
        own, *others = ([copies[index].blocks for index in each] for each in wanted)
        with self._workers.naming_failures():
            shares = [self._rank.read_pages(own, own_fence)]
        shares += self._workers.transfer("read_pages", others, commands) if any(others) else []
        for extents, indexes, pages in zip(self._extents, wanted, shares, strict=False):
            for index, page in zip(indexes, pages, strict=True):
                whole = copies[index].data.reshape(-1)
                for at, own_at, size in extents[classes[index]]:
                    whole[at : at + size] = page.reshape(-1)[own_at : own_at + size]

    def _scatter(self, copies: list[HostCopy], classes: list[StateClass], fence: Any) -> None:
        own_fence, commands = fence
        own, *others = (
            [
                HostCopy(copy.blocks, self._share(copy, state_class, rank))
                for copy, state_class in zip(copies, classes, strict=True)
            ]
            for rank in range(len(self._extents))
        )
        self._rank.write_pages(own, own_fence)
        self._workers.transfer("write_pages", others, commands)

    def _share(self, copy: HostCopy, state_class: StateClass, rank: int) -> Bytes:
        page = np.zeros((len(copy.blocks), self._rank.sharding.geometry.block_bytes), np.uint8)
        for at, own_at, size in self._extents[rank][state_class]:
            page.reshape(-1)[own_at : own_at + size] = copy.data.reshape(-1)[at : at + size]
        return page

    def _ranks_to_read(self, state_class: StateClass) -> set[int]:
        """Of ranks that have just the same state, as all do of a latent, one is enough."""
        by_extents = {
            tuple(own[state_class]): rank for rank, own in reversed(list(enumerate(self._extents)))
        }
        return {rank for extents, rank in by_extents.items() if extents}
