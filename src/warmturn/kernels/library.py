"""Finds the build of the native kernels that suits this processor."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

KERNEL_VERSION = 1  # goes up with any change to the kernels that can change a result


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    instruction_set: str

    @property
    def numerics_id(self) -> str:
        """VNNI only speeds up sums of integers, which are exact."""
        return f"native-{KERNEL_VERSION}-{self.instruction_set.removesuffix('_vnni')}"


def _load(variant: str) -> ctypes.CDLL | None:
    spec = find_spec(f"warmturn.kernels._{variant}")
    return ctypes.CDLL(spec.origin) if spec and spec.origin else None


@cache
def libraries() -> list[Library]:
    """Every build that this processor can run, fastest first. Empty if none was compiled."""
    baseline = _load("baseline")
    if baseline is None:
        return []
    found = [Library(baseline, platform.machine().lower().replace("aarch64", "arm64"))]
    for variant in ("avx2", "avx512", "avx512_vnni", "avx512_bf16")[: baseline.x86_level()]:
        if functions := _load(variant):
            found.insert(0, Library(functions, variant))
    return found
