"""Turns pages of a device into records, and back."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

from warmturn.cache.keys import PAGING, Paging, RecordAddress
from warmturn.cache.layout import Layout, StateClass
from warmturn.kernels.step import Bytes, Ints
from warmturn.offload import record
from warmturn.offload.in_place import InPlaceRecord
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
    cuts_pages: bool = True  # Whether the record of a partial page leaves out the rest of the page.

    def payload_bytes(self, address: RecordAddress) -> int:
        page_bytes = self._page_bytes[address.state_class]
        tokens = address.end % address.page_tokens
        if not (tokens and self.cuts_pages) or address.state_class is StateClass.RECURRENT:
            return page_bytes
        return page_bytes * tokens // address.page_tokens

    def record_bytes(self, address: RecordAddress) -> int:
        return HEADER_BYTES + self.payload_bytes(address)

    def named_bytes(self, key: str) -> int:
        """The `record_bytes` of a key in a tier, which is a name and perhaps a numerics id. A key
        that names no record, such as a probe's, gets the size of a header."""
        try:
            address = RecordAddress.named("-".join(key.split("-")[:3]))
        except ValueError:
            return HEADER_BYTES
        page_tokens = self.paging.tokens(address.state_class)
        return self.record_bytes(address._replace(page_tokens=page_tokens))

    def total_bytes(self, addresses: list[RecordAddress]) -> int:
        return sum(self._sizes(addresses))

    def _sizes(self, addresses: list[RecordAddress]) -> list[int]:
        """The `record_bytes` of each, without a call for each of a history's whole pages."""
        whole = {each: HEADER_BYTES + size for each, size in self._page_bytes.items()}
        return [
            self.record_bytes(each) if each.end % each.page_tokens else whole[each.state_class]
            for each in addresses
        ]

    @property
    def largest_batch_bytes(self) -> int:
        return max(BATCH_BYTES, HEADER_BYTES + max(self._page_bytes.values()))

    @cached_property
    def _page_bytes(self) -> dict[StateClass, int]:
        return {each: self.geometry.page_bytes(each) for each in StateClass}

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

    def is_foreign(self, address: RecordAddress, encoded: Bytes | InPlaceRecord) -> bool:
        """Checks a record, and returns whether other kernels computed it. Raises `BadRecordError`
        unless it is the whole record of that address."""
        size_bytes = self.payload_bytes(address)
        if (
            isinstance(encoded, InPlaceRecord)
            and encoded.payload_bytes == size_bytes
            and record.is_as_sealed(encoded, address, self.fingerprint, self.numerics_id)
        ):
            return False
        header = record.check(encoded, address, self.fingerprint, size_bytes)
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
        offsets = [0, *accumulate(self._sizes(addresses))]
        batches = []
        first = 0
        while first < len(addresses):
            end = max(first + 1, bisect_right(offsets, offsets[first] + BATCH_BYTES) - 1)
            batches.append(addresses[first:end])
            first = end
        return batches


def _page_copies(
    records: Mapping[RecordAddress, Bytes], pages: Mapping[RecordAddress, Ints]
) -> list[tuple[Ints, RecordAddress, Bytes]]:
    return [(pages[address], address, each[HEADER_BYTES:]) for address, each in records.items()]
