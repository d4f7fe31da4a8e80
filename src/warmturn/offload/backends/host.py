"""Records in this process's memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from warmturn.kernels.step import Bytes
from warmturn.kernels.streaming import stream_into
from warmturn.offload.in_place import Fill


class HostBackend:
    """The host tier's records, in a dictionary."""

    def __init__(self) -> None:
        self._records: dict[str, Bytes] = {}
        self.used_bytes: Counter[str] = Counter()

    def has(self, names: Sequence[str]) -> list[bool]:
        return [name in self._records for name in names]

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        return map(self._records.get, sizes)

    def opened(self, name: str, size_bytes: int) -> AbstractContextManager[Fill]:
        record = self._records.get(name)

        def fill(pieces: list[Bytes], offset: int) -> list[Bytes] | None:
            if record is None or len(record) != size_bytes:
                return None
            source = record[offset : offset + sum(map(len, pieces))]
            stream_into(pieces, source)
            return [source]

        return nullcontext(fill)

    def write(self, records: Mapping[str, Bytes]) -> None:
        for name, record in records.items():
            self.used_bytes[name[0]] += len(record) - len(self._records.get(name, ()))
            self._records[name] = record

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self.used_bytes[name[0]] -= len(self._records.pop(name, ()))

    def names(self) -> list[str]:
        return []

    def claim(self, names: Sequence[str]) -> None:
        """It begins empty, so all that it has is claimed."""

    def scan(self) -> None:
        """It begins empty, so there is nothing to count."""

    def pushed_out(self) -> list[str]:
        return []

    def room_bytes(self) -> float:
        return float("inf")
