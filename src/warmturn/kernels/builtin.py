"""The back ends of the native and the reference kernels."""

from typing import Any

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels import reference
from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.library import libraries
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.ops import Program
from warmturn.kernels.step import Capacity, KernelRunner


class NativeBackend(KernelBackend):
    """The C kernels, in the fastest build that this processor runs."""

    devices = ("cpu",)
    offloads_weights = True
    runs_ranks = True
    is_exact = True

    def __init__(self, device: str, threads: int):
        super().__init__(device, threads)
        if not libraries():
            raise SetupError(
                "the native kernels were not built; install a C compiler, then warmturn again"
            )
        self._library = libraries()[0]
        self.numerics_id = self._library.numerics_id

    @property
    def description(self) -> str:
        return f"native ({self._library.instruction_set}), threads: {self.threads}"

    def start(
        self,
        program: Program,
        pool: Tensor,
        capacity: Capacity,
        beside: Any = None,
        offloaded: MappedWeights | None = None,
    ) -> KernelRunner:
        return NativeRunner(
            program,
            pool,
            capacity,
            library=self._library,
            threads=self.threads,
            beside=beside,
            mapped=offloaded,
        )


class ReferenceBackend(KernelBackend):
    """Plain PyTorch, which is slow and says what each op means."""

    devices = ("cpu", "cuda")
    runs_ranks = True

    def __init__(self, device: str, threads: int):
        super().__init__(device, threads)
        if device == "cuda" and not torch.cuda.is_available():
            raise SetupError("--device cuda was asked for, but PyTorch finds no GPU")
        self.numerics_id = reference.NUMERICS_ID + ("" if device == "cpu" else f"-{device}")

    @property
    def description(self) -> str:
        return f"reference (PyTorch on {self.device_name})"

    @property
    def hardware(self) -> str | None:
        return torch.cuda.get_device_name() if self.device_name == "cuda" else None

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info()[0] if self.device_name == "cuda" else None

    def start(
        self,
        program: Program,
        pool: Tensor,
        capacity: Capacity,
        beside: Any = None,
        offloaded: MappedWeights | None = None,
    ) -> KernelRunner:
        torch.set_num_threads(self.threads)
        return reference.ReferenceRunner(program, pool, beside)
