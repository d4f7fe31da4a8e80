"""Finds the build of the native kernels that suits this processor."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from warmturn.errors import SetupError
from warmturn.kernels.sources import source_digest

KERNEL_VERSION = 2  # goes up with any change to the kernels that can change a result
# The builds beyond the baseline, as setup.py names them. Each needs all that the one before does.
_VARIANTS = {"x86_64": ("avx2", "avx512", "avx512_vnni", "avx512_bf16"), "arm64": ("dotprod",)}
_REBUILD = "build the kernels again, with `pip install -e .` in the checkout"


@dataclass(frozen=True)
class Library:
    """One build of the C kernels, for one instruction set."""

    functions: ctypes.CDLL
    instruction_set: str

    @property
    def numerics_id(self) -> str:
        """arm64's dot products only speed up sums of integers, which are exact."""
        return f"native-{KERNEL_VERSION}-{self.instruction_set.replace('dotprod', 'arm64')}"


def _load(variant: str) -> ctypes.CDLL | None:
    spec = find_spec(f"warmturn.kernels._{variant}")
    return open_library(Path(spec.origin)) if spec and spec.origin else None


def open_library(path: Path) -> ctypes.CDLL:
    """In a checkout, refuses a build of other sources than those beside it. Its results would pass
    under this release's numerics id, and its structs may be laid out otherwise."""
    expected = source_digest(path.parent / "csrc")
    try:
        functions = ctypes.CDLL(str(path))
    except OSError as error:
        raise SetupError(f"the native kernels cannot be loaded ({error}); {_REBUILD}") from error
    has_digest = hasattr(functions, "source_digest")
    found = ctypes.c_int64.in_dll(functions, "source_digest").value if has_digest else None
    if expected not in (None, found):
        raise SetupError(f"{path} is stale: it was built from other C sources; {_REBUILD}")
    return functions


@cache
def libraries() -> list[Library]:
    """Every build that this processor can run, fastest first. Empty if none was compiled."""
    baseline = _load("baseline")
    if baseline is None:
        return []
    machine = platform.machine().lower().replace("aarch64", "arm64").replace("amd64", "x86_64")
    found = [Library(baseline, machine)]
    for variant in _VARIANTS[machine][: baseline.processor_level()]:
        if functions := _load(variant):
            found.insert(0, Library(functions, variant))
    return found
