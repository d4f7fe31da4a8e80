"""A model's repository on the Hugging Face hub."""

import glob
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import (
    HfApi,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from warmturn.errors import SetupError

_RANGE_BYTES = 4 << 20
_TIMEOUT_S = 30


class Repository:
    """One repository at one revision. The first download fixes the commit for all later calls."""

    def __init__(self, name: str, revision: str | None):
        self.name = name
        self._revision = revision

    def take_commit_of(self, name: str) -> None:
        """Downloads that file, if there is one, and so fixes the commit. A mirror's summary of a
        repository can be stale, and name a commit whose files it cannot list."""
        if name in self.list_files():
            with self._faults():
                path = hf_hub_download(self.name, name, revision=self._revision)
            self._revision = Path(path).parent.name

    def download(self, names: list[str], are_patterns: bool = False) -> Path:
        """Fetches those of the files that exist, and returns their folder."""
        patterns = names if are_patterns else list(map(glob.escape, names))
        with self._faults():
            folder = snapshot_download(self.name, revision=self._revision, allow_patterns=patterns)
        self._revision = Path(folder).name
        return Path(folder)

    def list_files(self) -> list[str]:
        """Lists the repository's files, or the cached ones if the hub cannot be reached."""
        with self._faults():
            try:
                info = HfApi().model_info(self.name, revision=self._revision, timeout=_TIMEOUT_S)
            except Exception as error:
                return self._cached_files(error)
        return sorted(each.rfilename for each in info.siblings or ())

    def peek(self, name: str) -> tuple[int, Callable[[], BinaryIO]]:
        """Returns a file's size, and a function that opens it. Only what is read is fetched."""
        cached = try_to_load_from_cache(self.name, name, revision=self._revision)
        if isinstance(cached, str):
            return Path(cached).stat().st_size, lambda: Path(cached).open("rb")
        url = hf_hub_url(self.name, name, revision=self._revision)
        with self._faults():
            size_bytes = get_hf_file_metadata(url).size or 0
        return size_bytes, lambda: io.BufferedReader(_RemoteFile(url, size_bytes), _RANGE_BYTES)

    def _cached_files(self, fault: Exception) -> list[str]:
        try:
            found = snapshot_download(
                self.name, revision=self._revision, local_files_only=True, allow_patterns=[]
            )
        except LocalEntryNotFoundError:
            raise fault from None
        files = (each for each in Path(found).rglob("*") if each.is_file())
        return sorted(each.relative_to(found).as_posix() for each in files)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except SetupError:
            raise
        except Exception as error:  # The hub's errors and its HTTP client's share no base.
            reason = " ".join(str(error).split())
            raise SetupError(
                f"{self.name!r} is not a folder, and cannot be fetched from Hugging Face: {reason}"
            ) from error


class _RemoteFile(io.RawIOBase):
    """A file on the hub. Each read is one request for a range."""

    def __init__(self, url: str, size_bytes: int):
        self._url = url
        self._size_bytes = size_bytes
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size_bytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size_bytes)
        if end <= self._position:
            return 0
        headers = build_hf_headers() | {"Range": f"bytes={self._position}-{end - 1}"}
        try:
            with get_session().stream(
                "GET", self._url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S
            ) as response:
                hf_raise_for_status(response)
                if response.status_code != 206:
                    raise OSError("the server does not send parts of files")
                data = response.read()
        except Exception as error:
            raise OSError(" ".join(str(error).split())) from error
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
