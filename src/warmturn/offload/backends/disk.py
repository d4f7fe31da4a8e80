"""A file for each record. Files are not synced: one that a crash has spoilt fails its checksum."""

import errno
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from warmturn.cache.keys import CLASSES
from warmturn.kernels.step import Bytes
from warmturn.offload.folder import UNFINISHED, DiskFolder, least_useful_first
from warmturn.offload.in_place import Fill

BLOCK_BYTES = 4096  # A file's size is rounded up to a multiple of this.
_USABLE_SHARE = 0.95
_KEPT_BUFFER_BYTES = 16 << 20
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW


class DiskBackend:
    """The disk tier's `LocalBackend`. Many threads may read it, but only one may change it."""

    def __init__(self, folder: DiskFolder, fingerprint: bytes, capacity_bytes: int):
        self._folder = folder
        self._size_bytes = capacity_bytes
        self._capacity_bytes = capacity_bytes
        self._prefix = f"{fingerprint[:8].hex()}-"
        self._path = f"{folder.path}/{self._prefix}"
        self._sizes: dict[str, int] = {}  # by file
        self._unclaimed: OrderedDict[str, None] = OrderedDict()  # Files of earlier runs.
        self._pushed_out: list[str] = []
        self._buffers = threading.local()
        self.used_bytes = Counter(dict.fromkeys(CLASSES, 0))
        self.of_other_models = 0

    def names(self) -> list[str]:
        try:
            files = [file for file in self._folder.files() if not file.endswith(UNFINISHED)]
        except OSError:  # `scan` will say why
            return []
        ours = self._ours(files)
        self.of_other_models = len(files) - len(ours)
        return ours

    def scan(self) -> None:
        entries = least_useful_first(list(self._folder.entries()))
        for entry in entries:
            self._account(entry.file, entry.size_bytes)
            self._unclaimed[entry.file] = None
        for entry in entries:
            if entry.is_unfinished:
                self._delete(entry.file)
        self._make_room(0)

    def has(self, names: Sequence[str]) -> list[bool]:
        return [self._prefix + name in self._sizes for name in names]

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        for name, size_bytes in sizes.items():
            buffer = self._buffer(size_bytes + 1)  # so that a file that is too long shows
            try:
                descriptor = os.open(self._path + name, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                yield None
                continue
            try:
                count = 0
                while count < size_bytes and (more := os.readv(descriptor, [buffer[count:].data])):
                    count += more
            finally:
                os.close(descriptor)
            yield buffer[:count]

    def opened(self, name: str, size_bytes: int) -> AbstractContextManager[Fill]:
        return _OpenRecord(self._path + name, size_bytes)

    def write(self, records: Mapping[str, Bytes]) -> None:
        if self._folder.is_lost:
            self._folder.recover()
            self._pushed_out += self._sizes
            self._sizes = {}
            self._unclaimed = OrderedDict()
            self.used_bytes = Counter(dict.fromkeys(CLASSES, 0))
            self.scan()
        for name, record in records.items():
            file = self._prefix + name
            path = self._path + name
            if not self._make_room(_in_blocks(len(record)) - self._sizes.get(file, 0)):
                raise OSError(errno.ENOSPC, "--disk-cache is full")
            try:
                with os.fdopen(os.open(path + UNFINISHED, _CREATE, 0o600), "wb") as unfinished:
                    unfinished.write(record.data)
                os.replace(path + UNFINISHED, path)  # noqa: PTH105
            except OSError:
                with suppress(OSError):
                    self._folder.delete(file + UNFINISHED)
                raise
            self._account(file, len(record))

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            if self._prefix + name in self._sizes:
                self._delete(self._prefix + name)

    def claim(self, names: Sequence[str]) -> None:
        for name in names:
            self._unclaimed.pop(self._prefix + name, None)

    def pushed_out(self) -> list[str]:
        files = self._pushed_out
        self._pushed_out = []
        return self._ours([file for file in files if not file.endswith(UNFINISHED)])

    def room_bytes(self) -> float:
        """Its size, or less if the file system has less to give."""
        with suppress(OSError):
            found = os.statvfs(self._folder.path)
            if not found.f_flag & os.ST_RDONLY:
                usable_bytes = self.used_bytes.total() + found.f_bavail * found.f_frsize
                self._capacity_bytes = min(self._size_bytes, int(usable_bytes * _USABLE_SHARE))
        return self._capacity_bytes

    def _ours(self, files: list[str]) -> list[str]:
        return [file[len(self._prefix) :] for file in files if file.startswith(self._prefix)]

    def _make_room(self, size_bytes: int) -> bool:
        while self.used_bytes.total() + size_bytes > self._capacity_bytes:
            if not self._unclaimed:
                return False
            self._delete(file := next(iter(self._unclaimed)))
            self._pushed_out.append(file)
        return True

    def _delete(self, file: str) -> None:
        self._folder.delete(file)
        self._unclaimed.pop(file, None)
        self._account(file, 0)
        del self._sizes[file]

    def _account(self, file: str, size_bytes: int) -> None:
        size_bytes = _in_blocks(size_bytes)
        self.used_bytes[file[len(self._prefix)]] += size_bytes - self._sizes.get(file, 0)
        self._sizes[file] = size_bytes

    def _buffer(self, size_bytes: int) -> Bytes:
        """Each thread reads into one, which stays in the processor's cache for the checksum."""
        if size_bytes > _KEPT_BUFFER_BYTES:
            return np.empty(size_bytes, np.uint8)
        if not hasattr(self._buffers, "kept"):
            self._buffers.kept = np.empty(_KEPT_BUFFER_BYTES, np.uint8)
        kept: Bytes = self._buffers.kept
        return kept[:size_bytes]


class _OpenRecord:
    """A record's file. A read fails unless it is in the page cache, and always fails off Linux."""

    def __init__(self, path: str, size_bytes: int):
        self._path = path
        self._size_bytes = size_bytes

    def __enter__(self) -> Fill:
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        return self._fill

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def _fill(self, pieces: list[Bytes], offset: int) -> list[Bytes] | None:
        if not hasattr(os, "RWF_NOWAIT"):
            return None
        wanted_bytes = sum(map(len, pieces))
        buffers: list[Any] = [*pieces]
        if offset + wanted_bytes == self._size_bytes:
            buffers.append(bytearray(1))  # so that a file that is too long shows
        read_bytes = os.preadv(self._descriptor, buffers, offset, os.RWF_NOWAIT)
        return pieces if read_bytes == wanted_bytes else None


def _in_blocks(size_bytes: int) -> int:
    return size_bytes + -size_bytes % BLOCK_BYTES
