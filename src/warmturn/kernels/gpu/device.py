"""Streams, events and graphs: all that the back end asks of a device.

Nothing else in the back end orders work, so a test can stand in a device that delays whatever these
interfaces allow it to.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

_MOST_REGISTERS = 255  # of a thread, on any of NVIDIA's GPUs


@dataclass(frozen=True)
class Target:
    """What the kernels are compiled for."""

    architecture: str  # such as sm_90 or gfx942
    shared_bytes: int  # of the shared memory that one program may use

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")


@dataclass(frozen=True)
class Launch:
    """One call of a Triton kernel, with all of its arguments."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    warps: int = 4
    stages: int = 1  # of the pipelines that load ahead in a loop with a `tl.dot`
    avoids_spills: bool = (
        False  # It must not spill registers, even to let more programs run at once.
    )

    def options(self, target: Target) -> dict[str, Any]:
        """The compiler's options. FMA fusion is off, because two kernels that must agree might fuse
        in different places."""
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}
        if target.is_amd:  # By default, the matrix instruction follows the size of the tile.
            options |= {"matrix_instr_nonkdim": 16, "num_stages": min(self.stages, 2)}
        elif self.avoids_spills:
            options["maxnreg"] = _MOST_REGISTERS
        return options


class Event(Protocol):
    """A point in a stream."""

    def synchronize(self) -> None:
        """Blocks until the stream has done all that came before this point."""


class Stream(Protocol):
    """A queue of work. Every call returns at once, and the work is done later, in order.

    Work in two streams has no order unless one waits for the other's event. The host may neither
    change what queued work reads, nor read what it writes, until an event after it has passed.
    """

    def launch(self, launch: Launch) -> None: ...

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copies between contiguous tensors, each of which is on the device or pinned."""

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None: ...

    def replay(self, graph: Any) -> None: ...


class Device(Protocol):
    """A GPU, or Triton's interpreter."""

    torch_device: torch.device
    target: Target
    compute: Stream  # The model runs on this one.

    def new_stream(self) -> Stream: ...

    def pinned(self, size_bytes: int) -> Tensor:
        """Bytes in host memory that the device can copy, and its kernels can read. They must
        be kept until the work that uses them is done."""

    def capture(self, enqueue: Callable[[Stream], None]) -> Any:
        """Returns a graph of the work that `enqueue` gives to a stream. It may run that work.

        Another stream joins the graph by waiting for one of that stream's events. That stream must
        then wait for all of the other's work before `enqueue` returns.
        """
