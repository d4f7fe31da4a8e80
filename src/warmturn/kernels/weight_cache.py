"""The folder of packed weights. It is only a cache: any file in it can be deleted at any time.

A file holds the packed bytes, then an index in JSON, then a trailer with the index's length and a
checksum. The checksum covers the file's key too, so a file under the wrong name is not taken.

A writer holds an exclusive lock on the folder, and gives its file its name only once it is whole.
A server holds a shared lock on the file that it has mapped, which keeps that from being evicted.
"""

import fcntl
import json
import logging
import mmap
import os
import re
import shutil
import stat
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128

from warmturn.errors import SetupError
from warmturn.kernels.step import Bytes
from warmturn.sizes import format_size

log = logging.getLogger(__name__)

SUBFOLDER = "warmturn-weights"
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(weights|\w+\.part)")
_TRAILER = struct.Struct("<Q16s")
_READ_BYTES = 4 << 20


@dataclass(frozen=True)
class WeightFile:
    """A checked file of packed weights, mapped for reading. It stays locked while it is mapped."""

    mapping: mmap.mmap
    index: Any

    @property
    def memory(self) -> Bytes:
        return np.frombuffer(self.mapping, np.uint8)


class FileAllocator:
    """Hands out zeroed memory that is the end of a growing file."""

    def __init__(self, file: BinaryIO):
        self._file = file
        self._regions: list[tuple[mmap.mmap, int, int]] = []  # Each with its address and offset.
        self.size_bytes = 0

    def take(self, size_bytes: int) -> Bytes:
        offset = self.size_bytes
        self.size_bytes += size_bytes + -size_bytes % mmap.ALLOCATIONGRANULARITY
        # With the blocks reserved, a full disk is an error here, and not a signal at some write.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), offset, self.size_bytes - offset)
        else:
            self._file.truncate(self.size_bytes)
        mapping = mmap.mmap(self._file.fileno(), size_bytes, offset=offset)
        memory = np.frombuffer(mapping, np.uint8)
        self._regions.append((mapping, memory.ctypes.data, offset))
        return memory

    def offset_of(self, address: int) -> int:
        """Where in the file some memory begins that was taken since the last `flush`."""
        return next(offset for _, start, offset in self._regions if start == address)

    def flush(self) -> None:
        """Writes out what has been taken, so that the system can reclaim its memory."""
        for mapping, _, _ in self._regions:
            mapping.flush()
        self._regions.clear()


Fill = Callable[[FileAllocator], Any]  # It writes the weights, and returns their index.


@dataclass(frozen=True)
class WeightCache:
    """Finds a file of packed weights by its key, or has it written."""

    parent: Path
    limit_bytes: int

    @property
    def path(self) -> Path:
        return self.parent / SUBFOLDER

    def open(self, key: str, expected_bytes: int, fill: Fill) -> WeightFile:
        """`key` is 32 hex digits, which must depend on all that the file's bytes depend on."""
        path = self.path / f"{key}.weights"
        try:
            self._create()
            if found := _read(path, key):
                return found
            with self._locked():  # Another server may have been writing the same file.
                if found := _read(path, key):
                    return found
                if path.exists():
                    log.warning("%s is damaged, and will be written again", path)
                path.unlink(missing_ok=True)
                self._make_room(expected_bytes)
                log.info("Packing %s of weights into %s", format_size(expected_bytes), path)
                return _write(path, key, fill)
        except OSError as error:
            raise SetupError(
                f"cannot keep packed weights in {self.path}: {error.strerror or error}; "
                "give another --weight-cache-dir"
            ) from error

    def _create(self) -> None:
        self.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        found = self.path.lstat()
        if stat.S_ISLNK(found.st_mode) or found.st_uid != os.geteuid():
            raise SetupError(f"{self.path} is a link, or belongs to another user")
        if found.st_mode & 0o077:
            self.path.chmod(0o700)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another server that is packing weights into %s", self.path)
                fcntl.flock(folder, fcntl.LOCK_EX)
            self._create()  # It may have been deleted during the wait.
            yield
        finally:
            os.close(folder)

    def _make_room(self, size_bytes: int) -> None:
        """Deletes what dead writers have left, and then the files that were used longest ago."""
        files = {}
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):
                if _OWN_NAME.fullmatch(path.name) and stat.S_ISREG((found := path.lstat()).st_mode):
                    if path.suffix == ".part":
                        _delete_if_unused(path)
                    else:
                        files[path] = found
        used_bytes = sum(found.st_size for found in files.values())
        disk_bytes = used_bytes + shutil.disk_usage(self.path).free
        if size_bytes > disk_bytes:
            raise SetupError(
                f"the offloaded weights need {format_size(size_bytes)} in {self.path}, but its "
                f"disk has room for {format_size(disk_bytes)}; give another --weight-cache-dir"
            )
        allowed_bytes = min(self.limit_bytes, disk_bytes) - size_bytes
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if used_bytes > allowed_bytes and _delete_if_unused(path):
                used_bytes -= files[path].st_size
        if used_bytes + size_bytes > self.limit_bytes:
            raise SetupError(
                f"--weight-cache {format_size(self.limit_bytes)} cannot hold "
                f"{format_size(size_bytes)} of offloaded weights"
                + (f" beside {format_size(used_bytes)} that are in use" if used_bytes else "")
            )


def _delete_if_unused(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


def _read(path: Path, key: str) -> WeightFile | None:
    """Returns None if the file is missing or damaged."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        end = os.fstat(file.fileno()).st_size - _TRAILER.size
        if end < 0:
            return None
        file.seek(end)
        index_bytes, checksum = _TRAILER.unpack(file.read(_TRAILER.size))
        if checksum == _checksum(file, key, end, index_bytes):
            os.utime(file.fileno())  # Eviction goes by this time.
            file.seek(end - index_bytes)
            return _mapped(file, json.loads(file.read(index_bytes)))
    return None


def _write(path: Path, key: str, fill: Fill) -> WeightFile:
    descriptor, unfinished = tempfile.mkstemp(".part", f"{key}.", path.parent)
    try:
        with os.fdopen(descriptor, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            allocator = FileAllocator(file)
            index = fill(allocator)
            allocator.flush()
            # The kernels load whole vectors, which may pass the last matrix.
            file.seek(allocator.size_bytes + mmap.PAGESIZE)
            index_bytes = file.write(json.dumps(index).encode())
            file.write(_TRAILER.pack(index_bytes, _checksum(file, key, file.tell(), index_bytes)))
            file.flush()
            os.fchmod(descriptor, 0o400)
            with suppress(FileNotFoundError):  # If the folder was deleted, the file still serves.
                Path(unfinished).replace(path)
            return _mapped(file, index)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _checksum(file: BinaryIO, key: str, end: int, index_bytes: int) -> bytes:
    """Reads the file up to `end`."""
    checksum = xxh3_128(f"{key} {index_bytes} ".encode())
    file.seek(0)
    for start in range(0, end, _READ_BYTES):
        checksum.update(file.read(min(_READ_BYTES, end - start)))
    return checksum.digest()


def _mapped(file: BinaryIO, index: Any) -> WeightFile:
    """The mapping has a duplicate of the file's descriptor, and so keeps its lock."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return WeightFile(mapping, index)
