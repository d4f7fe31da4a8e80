"""Reads JSON or JSON Lines as people save them: plain, gzip, xz or zstd, in UTF-8 or UTF-16."""

import codecs
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from warmturn.errors import SetupError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # a skippable frame, with which pzstd begins
}
_FAULTS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zstd.ZstdError)


def read_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value in the file, with the line that it starts on."""
    with reading(str(path)), path.open("rb") as file:
        yield from values(decompressed(file), str(path))


@contextmanager
def reading(name: str, *faults: type[Exception]) -> Iterator[None]:
    """Names the file that is missing, cut short or damaged."""
    try:
        yield
    except _FAULTS + faults as error:
        raise SetupError(f"cannot read {name}: {getattr(error, 'strerror', 0) or error}") from error


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Goes by the first bytes, since names mislead and a pipe has none."""
    for magic, opener in _OPENERS.items():
        if file.peek().startswith(magic):
            return io.BufferedReader(opener(file))
    return file


def values(file: io.BufferedReader, name: str) -> Iterator[tuple[int, Any]]:
    wide = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A bad byte is kept as a surrogate, so that its line can be named.
    with io.TextIOWrapper(file, "utf-16" if wide else "utf-8", "surrogateescape") as text:
        first = True
        for number, line in enumerate(text, 1):
            # Files joined end to end have a byte-order mark in the middle.
            source = line.lstrip("\ufeff").strip()
            if first and source.endswith(("[", "{", ",")):  # one value, over the whole file
                source += f"\n{text.read()}"
            if source:
                first = False
                yield number, _parsed(source, name, number)


def _parsed(source: str, name: str, start: int) -> Any:
    # msgspec is faster, but json finds a fault's line, and takes the NaN that Python writes.
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(source)
    line = start
    try:
        return json.loads(source.encode())
    except UnicodeEncodeError as error:
        line += source.count("\n", 0, error.start)
        problem = "not UTF-8; save the file in that encoding"
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        within = f", in the value that starts on line {start}" if line > start else ""
        problem = f"not valid JSON ({error.msg}, column {error.colno}){within}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise SetupError(f"{name}, line {line}: {problem}")
