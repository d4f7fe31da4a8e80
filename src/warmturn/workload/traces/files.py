"""Finds the JSON values in a file, a folder or an archive. Nothing is unpacked to disk."""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from warmturn.errors import SetupError
from warmturn.workload import jsonfile
from warmturn.workload.jsonfile import OnCut, Record

_HIDDEN = re.compile(r"\.[^.].*|__MACOSX")
_PAPERWORK = re.compile(
    r"(licen[cs]e|readme|notice|copying)(?!.*\.json).*|.*\.md|thumbs\.db|desktop\.ini", re.I
)
# RuntimeError is for a password or an unknown method, and KeyError for a link to nothing.
_ARCHIVE_FAULTS = (tarfile.TarError, zipfile.BadZipFile, RuntimeError, KeyError)
_MOST_DEPTH = 3  # of archives in archives
_MOST_HEADER_BYTES = 16 << 20


class _TarStream(io.BufferedReader):
    """A stream that refuses a huge read, since `tarfile` trusts the size that a header states."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _MOST_HEADER_BYTES:
            raise tarfile.ReadError(f"it has a header of over {_MOST_HEADER_BYTES:,} bytes")
        return super().read(size)


def records(path: Path, on_cut: OnCut) -> Iterator[Record]:
    """Yields every JSON value under the path. A tar's members come in its own order, since going
    back means decompressing it again."""
    with jsonfile.reading(str(path)):
        for each in _in_folder(path) if path.is_dir() else [path]:
            with jsonfile.reading(str(each)), each.open("rb") as file:
                yield from _in_file(file, str(each), on_cut)


def _in_folder(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _is_data(path.name):
            yield from _in_folder(path) if path.is_dir() else [path]


def _in_file(file: Any, name: str, on_cut: OnCut, depth: int = 0) -> Iterator[Record]:
    with jsonfile.reading(name, *_ARCHIVE_FAULTS):
        content = jsonfile.decompressed(io.BufferedReader(file))
        head = content.peek()
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            members = _in_zip(content)
        elif head.startswith((b"ustar\0", b"ustar  \0"), 257):
            members = _in_tar(content)
        else:
            yield from jsonfile.records(content, name, on_cut)
            return
        if depth == _MOST_DEPTH:
            raise SetupError(f"{name}: archives may be nested at most {_MOST_DEPTH} deep")
        for member, opened in members:
            yield from _in_file(opened, f"{name}, member {member}", on_cut, depth + 1)


def _in_zip(file: io.BufferedReader) -> Iterator[tuple[str, Any]]:
    with zipfile.ZipFile(file) as archive:
        for name in sorted(archive.namelist()):
            if _is_data(name) and not name.endswith("/"):
                yield name, archive.open(name)


def _in_tar(file: Any) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=_TarStream(file), mode="r:") as archive:
        for member in archive:
            if _is_data(member.name) and (member.isfile() or member.islnk()):
                yield member.name, archive.extractfile(member)


def _is_data(name: str) -> bool:
    path = PurePath(name)
    return not (_PAPERWORK.fullmatch(path.name) or any(map(_HIDDEN.fullmatch, path.parts)))
