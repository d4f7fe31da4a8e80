"""The disk tier's folder. Its listing is its only index, so there is none to damage."""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from warmturn.dialogue import well_formed
from warmturn.errors import SetupError
from warmturn.offload.model_names import ModelName, read_names, write_names

SUBFOLDER = "warmturn-records"
UNFINISHED = ".part"
_NAME = re.compile(r"([0-9a-f]{16})-([fwr])([0-9]{1,10})-([0-9a-f]{16})-([0-9a-f]{32})(\.part)?")


class RecordFile(NamedTuple):
    """A file in the disk tier, with what its name and its size say about it."""

    file: str
    model: str  # the start of its fingerprint
    letter: str  # of its class
    end: int
    parent: str
    digest: str
    is_unfinished: bool
    size_bytes: int
    modified_s: float


class DiskFolder:
    """The disk tier's folder and its lock. It touches only regular files that have a record's name,
    in a subfolder of its own, and the file of model names beside that."""

    def __init__(self, parent: str | os.PathLike[str]):
        self.path = Path(parent).expanduser() / SUBFOLDER
        self._descriptor: int | None = None
        self._is_closed = False
        self._own_names: dict[str, ModelName] = {}

    def create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        found = self.path.lstat()
        if stat.S_ISLNK(found.st_mode) or found.st_uid != os.geteuid():
            raise SetupError(f"{self.path} is a link, or belongs to another user")
        if found.st_mode & 0o077:
            self.path.chmod(found.st_mode & 0o700)

    def lock(self) -> None:
        """Locks the folder until `close`, or until the process ends."""
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._unlock()
            raise SetupError(f"{self.path.parent} is in use by another warmturn") from None

    @property
    def is_lost(self) -> bool:
        """Whether it has been deleted, or could not be made."""
        return self._descriptor is None or not os.fstat(self._descriptor).st_nlink

    def recover(self) -> None:
        if self._is_closed:
            raise SetupError("it has been closed")
        self._unlock()
        self.create()
        self.lock()
        self._save_names()

    def name_model(
        self,
        fingerprint: bytes,
        name: str,
        kv_cache_dtype: str | None = None,
        quantization: str | None = None,
    ) -> None:
        """Notes whose records have this fingerprint, for `warmturn cache ls`."""
        if os.path.exists(name):  # noqa: PTH110  Path's raises for a name that is too long.
            name = str(Path(name).resolve())
        named = ModelName(well_formed(name), kv_cache_dtype, quantization)
        self._own_names[fingerprint[:8].hex()] = named
        if not self.is_lost:
            self._save_names()

    def _save_names(self) -> None:
        write_names(self.path.parent, read_names(self.path.parent) | self._own_names)

    def close(self) -> None:
        self._is_closed = True
        self._unlock()

    def _unlock(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def files(self) -> list[str]:
        with os.scandir(self.path) as found:
            return [
                f.name
                for f in found
                if _NAME.fullmatch(f.name) and f.is_file(follow_symlinks=False)
            ]

    def entries(self) -> Iterator[RecordFile]:
        folder = os.fspath(self.path)
        for file in self.files():
            parts = _NAME.fullmatch(file)
            assert parts
            model, letter, end, parent, digest, unfinished = parts.groups()
            with suppress(FileNotFoundError):
                found = os.lstat(f"{folder}/{file}")
                named = (file, model, letter, int(end), parent, digest[:16], bool(unfinished))
                yield RecordFile(*named, found.st_size, found.st_mtime)

    def delete(self, file: str) -> None:
        (self.path / file).unlink(missing_ok=True)


def least_useful_first(entries: list[RecordFile]) -> list[RecordFile]:
    """Sorts files for deletion. A page is as new as the newest record that needs it, and goes after
    such records."""
    newest: dict[tuple[str, str], float] = {}
    for entry in sorted(entries, key=lambda each: -each.end):
        own = (entry.model, entry.digest)
        parent = (entry.model, entry.parent)
        newest[own] = max(entry.modified_s, newest.get(own, 0))
        newest[parent] = max(newest[own], newest.get(parent, 0))

    def usefulness(entry: RecordFile) -> tuple[bool, float, int, bool]:
        # Only full KV is needed by all that follows. Window pages share their tail's fate.
        used_s = entry.modified_s if entry.letter == "r" else newest[entry.model, entry.digest]
        return not entry.is_unfinished, used_s, -entry.end, entry.letter == "f"

    return sorted(entries, key=usefulness)
