"""The folder of packed weights is checked, bounded, private, and safe to share and to delete."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmturn import SetupError
from warmturn.kernels.weight_cache import WeightCache

SIZE = 1 << 16
A, B, C = (letter * 32 for letter in "abc")
DYING_WRITER = f"""
import os, pathlib, signal, sys
from warmturn.kernels.weight_cache import WeightCache

def fill(allocator):
    allocator.take(100)[:] = 1
    os.kill(os.getpid(), signal.SIGKILL)

WeightCache(pathlib.Path(sys.argv[1]), 1 << 20).open({A!r}, 100, fill)
"""


class Filler:
    """Writes a file of sevens, and counts how often it has."""

    def __init__(self, meanwhile=lambda: None):
        self.calls = 0
        self._meanwhile = meanwhile

    def __call__(self, allocator):
        self.calls += 1
        allocator.take(SIZE)[:] = 7
        self._meanwhile()
        return ["index"]


@pytest.fixture
def cache(tmp_path):
    """It has room for two files."""
    return WeightCache(tmp_path / "cache", int(2.5 * SIZE))


def is_right(file):
    return file.index == ["index"] and (file.memory[:SIZE] == 7).all()


def names(cache):
    return sorted(path.name[0] for path in cache.path.iterdir())


def test_file_is_written_once_and_is_private(cache):
    cache.path.mkdir(0o755, parents=True)
    fill = Filler()
    assert all(is_right(cache.open(A, SIZE, fill)) for _ in range(2))
    assert fill.calls == 1
    assert not any(path.stat().st_mode & 0o077 for path in (cache.path, *cache.path.iterdir()))


@pytest.mark.parametrize("at", [0, SIZE - 1, -26, -20, -1, "truncated", "empty", "renamed"])
def test_damaged_file_is_written_again(at, cache, caplog):
    fill = Filler()
    cache.open(B if at == "renamed" else A, SIZE, fill)
    (path,) = cache.path.iterdir()
    data = bytearray(path.read_bytes())
    if isinstance(at, int):
        data[at] ^= 1
    path.unlink()
    (cache.path / f"{A}.weights").write_bytes({"truncated": data[:-1], "empty": b""}.get(at, data))
    assert is_right(cache.open(A, SIZE, fill))
    assert fill.calls == 2
    assert "is damaged" in caplog.text


def test_least_recently_used_file_goes_first_and_other_files_stay(cache):
    for key in (A, B):
        cache.open(key, SIZE, Filler())
        os.utime(cache.path / f"{key}.weights", (0, 0))
    (cache.path / "notes").write_bytes(bytes(9 * SIZE))
    for key in (A, C):
        cache.open(key, SIZE, Filler())
    assert names(cache) == ["a", "c", "n"]


def test_file_in_use_is_not_evicted(cache):
    held = [cache.open(A, SIZE, Filler())]
    cache.open(B, SIZE, Filler())
    held.append(cache.open(C, SIZE, Filler()))
    assert names(cache) == ["a", "c"]
    with pytest.raises(SetupError, match="that are in use"):
        cache.open(B, SIZE, Filler())


def test_servers_that_start_at_once_write_one_file(cache, caplog):
    caplog.set_level("INFO")

    def until_the_other_waits():
        for _ in range(1000):
            if "Waiting" not in caplog.text:
                threading.Event().wait(0.01)

    fill = Filler(until_the_other_waits)
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(lambda _: is_right(cache.open(A, SIZE, fill)), range(2)))
    assert (fill.calls, "Waiting" in caplog.text) == (1, True)


def test_what_a_killed_writer_left_is_removed(cache):
    died = subprocess.run([sys.executable, "-c", DYING_WRITER, cache.parent], check=False)
    assert died.returncode == -signal.SIGKILL
    assert [path.suffix for path in cache.path.iterdir()] == [".part"]
    assert is_right(cache.open(A, SIZE, Filler()))
    assert [path.suffix for path in cache.path.iterdir()] == [".weights"]


def test_folder_can_be_deleted_while_a_file_is_written(cache):
    assert is_right(cache.open(A, SIZE, Filler(lambda: shutil.rmtree(cache.parent))))


def test_full_disk_is_reported_and_leaves_nothing(cache):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(SetupError, match="No space left on device; give another"):
        cache.open(A, SIZE, Filler(fail))
    with pytest.raises(SetupError, match="its disk has room for"):
        cache.open(A, 1 << 60, Filler())
    assert not names(cache)


def test_linked_folder_is_refused(cache, tmp_path):
    cache.parent.mkdir()
    cache.path.symlink_to(tmp_path)
    with pytest.raises(SetupError, match="is a link"):
        cache.open(A, SIZE, Filler())
