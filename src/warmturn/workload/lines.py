"""Reads JSON Lines as people save them: plain, gzip or xz, in UTF-8 or UTF-16, from any system."""

import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from warmturn.errors import SetupError

T = TypeVar("T")


def read_lines(path: Path, parse: Callable[[Any], T]) -> Iterator[T]:
    """`parse` takes a line's value, and raises `ValueError` to say what is wrong with it."""
    try:
        with path.open("rb") as file, _text(file) as text:
            for number, line in enumerate(text, 1):
                # Files joined end to end have a byte-order mark in the middle.
                if stripped := line.lstrip("\ufeff").strip():
                    yield _parsed(stripped, parse, f"{path}, line {number}")
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error


def _text(file: io.BufferedReader) -> IO[str]:
    """Goes by the first bytes, since names mislead and a pipe has none."""
    if file.peek().startswith(b"\x1f\x8b"):
        file = cast(io.BufferedReader, gzip.GzipFile(fileobj=file))
    elif file.peek().startswith(b"\xfd7zXZ\0"):
        file = cast(io.BufferedReader, lzma.LZMAFile(file))  # noqa: SIM115
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16")
    # A bad byte is kept as a surrogate, so that its line can be named.
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")


def _parsed(line: str, parse: Callable[[Any], T], where: str) -> T:
    try:
        return parse(json.loads(line.encode()))
    except UnicodeError as error:
        raise SetupError(f"{where}: not UTF-8; save the file in that encoding") from error
    except json.JSONDecodeError as error:
        problem = f"not one whole JSON value ({error.msg}, column {error.colno})"
        raise SetupError(f"{where}: {problem}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{where}: {error}") from error
