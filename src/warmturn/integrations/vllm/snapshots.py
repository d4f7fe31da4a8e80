"""Keeps copies of recurrent state that vLLM is about to overwrite."""

import numpy as np

from warmturn.cache.keys import RecordAddress
from warmturn.integrations.vllm.memory import BlockMemory
from warmturn.kernels.step import Bytes, Ints


class SnapshotMemory:
    """A `PageMemory` that has snapshots as well as vLLM's blocks.

    A running request updates its recurrent state in place, so pinning the blocks does not preserve
    it. A snapshot is a page of one negative number, which no block has.
    """

    def __init__(self, memory: BlockMemory):
        self.buffer = memory.buffer
        self._memory = memory
        self._payloads: dict[int, Bytes] = {}

    def take(self, store: int, blocks: Ints) -> None:
        """Copies the recurrent state in those blocks. Call it on vLLM's thread, between steps."""
        self._payloads[_page_number(store)] = self._memory.copy_state(blocks)

    def page(self, store: int) -> Ints:
        return np.array([_page_number(store)], np.int32)

    def drop(self, store: int) -> None:
        """Frees the store's snapshot, if it has one."""
        self._payloads.pop(_page_number(store), None)

    def read(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        if len(page) and page[0] < 0:
            payload[:] = self._payloads[int(page[0])]
        else:
            self._memory.read(page, address, payload)

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        self._memory.write(page, address, payload)

    def in_place(self, page: Ints, address: RecordAddress) -> list[Bytes] | None:
        return self._memory.in_place(page, address)


def _page_number(store: int) -> int:
    return ~(store % 2**31)
