"""Turns pages of a device into records, and back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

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

    def encode(self, address: RecordAddress, page: Ints, is_foreign: bool) -> Bytes:
        encoded = self.memory.buffer(self.record_bytes(address))
        self.memory.read(page, address, encoded[HEADER_BYTES:])
        record.seal(
            encoded, address, self.fingerprint, record.MIXED if is_foreign else self.numerics_id
        )
        return encoded

    def is_foreign(self, address: RecordAddress, encoded: Bytes, *rest: Bytes) -> bool:
        """Checks a record, and returns whether other kernels computed it. Raises `BadRecordError`
        unless it is the whole record of that address."""
        header = record.check(
            encoded, address, self.fingerprint, self.payload_bytes(address), *rest
        )
        return header.numerics_id != self.numerics_id

    def decode(self, address: RecordAddress, encoded: Bytes, page: Ints) -> None:
        self.memory.write(page, address, encoded[HEADER_BYTES:])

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
