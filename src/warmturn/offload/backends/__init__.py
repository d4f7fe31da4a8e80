"""Where a tier's records are kept. A back end maps names to bytes, and checks nothing.

`host.py` and `disk.py` are the local back ends. `remote/` has the others, and says how to add one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from warmturn.kernels.step import Bytes
from warmturn.offload.in_place import Fill


class Backend(Protocol):
    """A store of immutable records. Its methods may block, and are called from several threads.

    A method raises `OSError` on a fault, and the request then recomputes. If nothing is likely to
    work for now it raises `ConnectionError`, and the tier is left alone until `has` works again.
    Records are flat numpy arrays of `uint8`, and those that `read` yields may be read-only. Their
    checksums are verified by the caller. A back end is never closed.
    """

    def has(self, names: Sequence[str]) -> list[bool]:
        """Says for each name whether its record is there."""

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        """Yields the record of each name in order, or None if it is not there.

        `sizes` gives the bytes that each should have. A record need stay valid only until the next
        is yielded, so one buffer can serve them all.
        """

    def write(self, records: Mapping[str, Bytes]) -> None:
        """Stores each record under its name."""

    def delete(self, names: Sequence[str]) -> None:
        """Deletes those records. A name that is not there is no fault."""


@runtime_checkable
class SizedBackend(Protocol):
    """A back end that must know a record's size even to ask whether it is there."""

    def learn_sizes(self, record_bytes: Callable[[str], int]) -> None:
        """Takes a function from a name to its record's size. It is called once, before any use."""


class LocalBackend(Backend, Protocol):
    """A back end that this server has to itself. The tier's policy decides what it keeps."""

    used_bytes: Counter[str]  # By the first letter of a name, which is its state class.

    def opened(self, name: str, size_bytes: int) -> AbstractContextManager[Fill]:
        """Gives a function that reads the record into buffers without ever waiting for I/O.

        If the record's size is not `size_bytes`, the function returns None by the last slice.
        """

    def names(self) -> list[str]:
        """The records that an earlier run has left."""

    def claim(self, names: Sequence[str]) -> None:
        """Keeps those records of an earlier run. Unclaimed ones go whenever room is needed."""

    def scan(self) -> None:
        """Counts what is there. It is called once, before any change."""

    def pushed_out(self) -> list[str]:
        """The unclaimed records that it has deleted since the last call."""

    def room_bytes(self) -> float:
        """The most that it can hold for now."""
