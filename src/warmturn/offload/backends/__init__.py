"""Where a lower tier's records are. Each back end maps names to bytes, and checks nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from warmturn.kernels.step import Bytes


class Backend(Protocol):
    """Called from several threads. A fault is an `OSError`: a `ConnectionError` if nothing at all
    is likely to work for now."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        """Takes names, with the size that each should have. Each is valid until the next."""

    def write(self, records: Mapping[str, Bytes]) -> None: ...

    def delete(self, names: Sequence[str]) -> None: ...


class LocalBackend(Backend, Protocol):
    """One that this server has to itself."""

    used_bytes: Counter[str]  # by the first letter of a name, which is its class

    def opened(self, name: str) -> AbstractContextManager[Callable[[list[Bytes]], bool]]:
        """Gives a read into pieces that never waits. It says whether the record filled them."""

    def names(self) -> list[str]:
        """What it began with."""

    def claim(self, names: Sequence[str]) -> None:
        """These now stay until they are deleted. Others may go whenever room is needed."""

    def take_stock(self) -> None:
        """Done before any change."""

    def pushed_out(self) -> list[str]:
        """What has gone to make room since the last call."""

    def room_bytes(self) -> float:
        """The most that it can hold for now."""
