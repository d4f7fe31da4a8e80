"""Reads JSON or JSON Lines as people save them: plain, gzip or xz, in UTF-8 or UTF-16."""

import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from warmturn.errors import SetupError


def read_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value in the file, with the line that it starts on."""
    try:
        with path.open("rb") as file, _text(file) as text:
            for number, line in enumerate(text, 1):
                # Files joined end to end have a byte-order mark in the middle.
                source = line.lstrip("\ufeff").strip()
                if source.endswith(("[", "{", ",")):  # one value, laid out over the whole file
                    source += f"\n{text.read()}"
                if source:
                    yield number, _parsed(source, path, number)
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


def _parsed(source: str, path: Path, line: int) -> Any:
    try:
        return json.loads(source.encode())
    except UnicodeEncodeError as error:
        line += source.count("\n", 0, error.start)
        problem = "not UTF-8; save the file in that encoding"
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        problem = f"not valid JSON ({error.msg}, column {error.colno})"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise SetupError(f"{path}, line {line}: {problem}")
