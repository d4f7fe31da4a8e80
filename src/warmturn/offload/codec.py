"""Turns pages of a device into records, and back."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from warmturn.cache.keys import PAGING, Paging, RecordAddress
from warmturn.cache.layout import Layout, StateClass
from warmturn.kernels.step import Bytes, Ints
from warmturn.offload import record
from warmturn.offload.record import HEADER_BYTES

BATCH_BYTES = 8 << 20  # Records move in batches of up to this size, unless one alone is larger.


class PageSizes(Protocol):
    """How large a model's pages are."""

    @property
    def layout(self) -> Layout: ...

    def page_bytes(self, state_class: StateClass) -> int:
        """The bytes in a whole page of that class."""


class PageMemory(Protocol):
    """The device's memory, as the tiers' threads copy to and from it."""

    def buffer(self, size_bytes: int) -> Bytes: ...

    def read(self, page: Ints, address: RecordAddress, payload: Bytes) -> None: ...

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None: ...

    def in_place(self, page: Ints, address: RecordAddress) -> list[Bytes] | None:
        """The page's own memory, if a payload can be read straight into it."""


@runtime_checkable
class BatchMemory(Protocol):
    """A `PageMemory` that can also copy many pages at once, beside the device's other work."""

    prefers_batches: bool  # Whether each copy has a cost that a batch shares.

    def fence(self) -> Any:
        """Marks the device's work so far. A batch's copy waits for that, and for nothing later."""

    def read_batch(
        self, pages: Sequence[tuple[Ints, RecordAddress, Bytes]], fence: Any
    ) -> None: ...

    def write_batch(
        self, pages: Sequence[tuple[Ints, RecordAddress, Bytes]], fence: Any
    ) -> None: ...


@dataclass(frozen=True)
class RecordCodec:
    """Encodes one model's pages as records, and checks and decodes its records."""

    geometry: PageSizes
    memory: PageMemory
    fingerprint: bytes
    numerics_id: str
    reuses_inexact: bool = False  # Whether a record from other kernels may be loaded.
    paging: Paging = PAGING

    def payload_bytes(self, address: RecordAddress) -> int:
        page_bytes = self.geometry.page_bytes(address.state_class)
        if address.state_class is StateClass.RECURRENT:
            return page_bytes
        return page_bytes * (address.end - address.start) // address.page_tokens

    def record_bytes(self, address: RecordAddress) -> int:
        return HEADER_BYTES + self.payload_bytes(address)

    def total_bytes(self, addresses: Iterable[RecordAddress]) -> int:
        return sum(map(self.record_bytes, addresses))

    @property
    def largest_batch_bytes(self) -> int:
        return max(BATCH_BYTES, HEADER_BYTES + max(map(self.geometry.page_bytes, StateClass)))

    @cached_property
    def batch_memory(self) -> BatchMemory | None:
        """The memory, if it is faster in batches. A CPU's is not: there each record is best copied
        and hashed in one go, while it is in the processor's cache."""
        memory = self.memory
        return memory if isinstance(memory, BatchMemory) and memory.prefers_batches else None

    def fence(self) -> Any:
        """Marks the device's work so far. Call it when pages are given to a store or a load."""
        return self.batch_memory.fence() if self.batch_memory else None

    def encode(
        self, pages: Mapping[RecordAddress, Ints], foreign: Collection[RecordAddress], fence: Any
    ) -> dict[RecordAddress, Bytes]:
        """Makes a record of each page. Those in `foreign` were computed partly by other kernels."""
        records = {address: self.memory.buffer(self.record_bytes(address)) for address in pages}
        if self.batch_memory:
            self.batch_memory.read_batch(_page_copies(records, pages), fence)
        for address, encoded in records.items():
            if not self.batch_memory:
                self.memory.read(pages[address], address, encoded[HEADER_BYTES:])
            numerics_id = record.MIXED if address in foreign else self.numerics_id
            record.seal(encoded, address, self.fingerprint, numerics_id)
        return records

    def is_foreign(self, address: RecordAddress, encoded: Bytes, *rest: Bytes) -> bool:
        """Checks a record, and returns whether other kernels computed it. Raises `BadRecordError`
        unless it is the whole record of that address."""
        header = record.check(
            encoded, address, self.fingerprint, self.payload_bytes(address), *rest
        )
        return header.numerics_id != self.numerics_id

    def decode(
        self,
        records: Mapping[RecordAddress, Bytes],
        pages: Mapping[RecordAddress, Ints],
        fence: Any,
    ) -> None:
        """Copies each record to its page, and returns once all are there."""
        copies = _page_copies(records, pages)
        if self.batch_memory:
            self.batch_memory.write_batch(copies, fence)
        else:
            for each in copies:
                self.memory.write(*each)

    def batches(self, addresses: list[RecordAddress]) -> list[list[RecordAddress]]:
        batches: list[list[RecordAddress]] = []
        room_bytes = 0
        for address in addresses:
            size_bytes = self.record_bytes(address)
            if size_bytes > room_bytes:
                batches.append([])
                room_bytes = BATCH_BYTES
            batches[-1].append(address)
            room_bytes -= size_bytes
        return batches


def _page_copies(
    records: Mapping[RecordAddress, Bytes], pages: Mapping[RecordAddress, Ints]
) -> list[tuple[Ints, RecordAddress, Bytes]]:
    return [(pages[address], address, each[HEADER_BYTES:]) for address, each in records.items()]
