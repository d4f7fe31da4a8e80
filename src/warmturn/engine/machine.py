"""The memory and the cores that this process may really use, container limits included."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def free_memory_bytes(root: Path = _ROOT) -> int:
    """The available memory, or less if a control group allows less."""
    free = int(psutil.virtual_memory().available)
    for folder in _control_groups(root, "memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):  # the other version of cgroups, or "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                free = min(free, room + _file_cache_bytes(folder, prefix))
    return max(0, free)


def usable_cores(root: Path = _ROOT) -> int:
    """Counts physical cores, since a second thread on one adds nothing to the kernels."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # Linux only
        cores = min(cores, len(os.sched_getaffinity(0)))
    for folder in _control_groups(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def _file_cache_bytes(folder: Path, prefix: str) -> int:
    """Cached files count as used, but are given up on demand."""
    with suppress(OSError):
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return 0


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, any of which can set a limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(path.lstrip("/"))
                yield from (mount / folder for folder in (group, *group.parents))
