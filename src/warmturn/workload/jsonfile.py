"""Reads JSON or JSON Lines as people save them: plain, gzip, xz or zstd, in UTF-8 or UTF-16."""

import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from warmturn.errors import RequestError, SetupError
from warmturn.workload.scanner import JsonScanner, TruncatedError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_RECORDS = 5_000_000

_OPENERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # a skippable frame, with which pzstd begins
}
_FAULTS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zstd.ZstdError)
# After a crash the server adds to the same log, so any of its lines may have been cut.
_SERVERS_LINE = '{"warmturn_trace"'

OnCut = Callable[[str], None]  # hears the file and the line of a value that a crash cut short


@dataclass(frozen=True, slots=True)
class Record:
    """One JSON value, and where it was found."""

    file: str
    place: str
    value: Any

    def __str__(self) -> str:
        return f"{self.file}, {self.place}"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns a ValueError into a SetupError that names this record."""
        try:
            yield
        except (ValueError, RequestError, RecursionError) as error:
            raise SetupError(f"{self}: {error}") from error


def read_records(path: Path, on_cut: OnCut) -> Iterator[Record]:
    """The records of one file."""
    with reading(str(path)), path.open("rb") as file:
        yield from limited(records(decompressed(file), str(path), on_cut))


@contextmanager
def reading(name: str, *faults: type[Exception]) -> Iterator[None]:
    """Names the file that is missing, cut short or damaged."""
    try:
        yield
    except _FAULTS + faults as error:
        raise SetupError(f"cannot read {name}: {getattr(error, 'strerror', 0) or error}") from error


@contextmanager
def in_memory(path: Path) -> Iterator[None]:
    """Names the file that is within the limits, but too large for this machine."""
    try:
        yield
    except MemoryError:
        raise SetupError(f"{path} does not fit in memory; give a part of it") from None


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Decompresses a file by its first bytes, since names mislead and a pipe has none."""
    for magic, opener in _OPENERS.items():
        if file.peek().startswith(magic):
            return io.BufferedReader(opener(file))
    return file


def limited(found: Iterable[Record]) -> Iterator[Record]:
    """Refuses the record that is one too many."""
    for number, record in enumerate(found):
        if number == MOST_RECORDS:
            raise SetupError(f"{record}: the limit is {MOST_RECORDS:,} lines or items in all")
        yield record


def records(file: io.BufferedReader, name: str, on_cut: OnCut) -> Iterator[Record]:
    """Each value in the file. An array stands for its items, unless it is a list of messages."""
    wide = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A bad byte is kept as a surrogate, so that its line can be named.
    with io.TextIOWrapper(file, "utf-16" if wide else "utf-8", "surrogateescape") as text:
        scanner = JsonScanner(text, name)
        is_first = True
        is_log = False
        is_by_lines = False
        while scanner.peek():
            line = scanner.line
            is_log |= scanner.starts_with(_SERVERS_LINE)
            if scanner.peek() == "[" and _is_collection(scanner, is_first):
                yield from _items(scanner, name)
            else:
                try:
                    value = scanner.take_line() if is_by_lines or is_log else scanner.take_value()
                except TruncatedError:
                    if not is_log and (is_first or scanner.peek()):
                        raise
                    on_cut(f"{name}, line {line}")
                else:
                    yield Record(name, f"line {line}", value)
            is_by_lines |= is_first and scanner.line == line and scanner.is_at_end_of_line()
            is_first = False


def _is_collection(scanner: JsonScanner, is_first: bool) -> bool:
    """Whether the array that comes next holds records. Only its first item is parsed."""
    if (first := scanner.first_item()) is None:
        return is_first and scanner.starts_with("[]")
    is_message = isinstance(first, dict) and bool({"role", "from", "content"} & first.keys())
    return isinstance(first, dict | list) and not is_message


def _items(scanner: JsonScanner, name: str) -> Iterator[Record]:
    """Yields an array's items one at a time, so that it may be of any length."""
    line = scanner.line
    scanner.take_mark("[")
    for number in count(1):
        if number == 1 and scanner.peek() == "]":
            scanner.take_mark("]")
            return
        yield Record(name, f"item {number} of the array on line {line}", scanner.take_value())
        if scanner.take_mark(",]") == "]":
            return
