"""Chooses the kernels, and loads a program's weights into them."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from warmturn.engine import machine
from warmturn.engine.options import EngineOptions
from warmturn.errors import SetupError
from warmturn.kernels import reference
from warmturn.kernels.library import Library, libraries
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.ops import Program
from warmturn.kernels.step import Capacity, KernelRunner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelBackend:
    """The kernels that the options and the machine allow: native, or the PyTorch reference."""

    device: torch.device
    library: Library | None  # None for the reference kernels
    threads: int | None
    gpu: Any = None

    @property
    def is_exact(self) -> bool:
        return bool(self.library or self.gpu)

    @property
    def numerics_id(self) -> str:
        if self.gpu:
            return "triton"
        if self.library:
            return self.library.numerics_id
        return reference.NUMERICS_ID + ("" if self.device.type == "cpu" else f"-{self.device.type}")

    def start(
        self,
        program: Program,
        pool: torch.Tensor,
        capacity: Capacity,
        beside: Any = None,
        mapped: MappedWeights | None = None,
    ) -> KernelRunner:
        """Loads a model into the kernels. With `beside`, it shares that one's threads and
        weights."""
        if self.gpu:
            from warmturn.kernels.gpu.device_weights import DeviceWeights
            from warmturn.kernels.gpu.runner import GpuRunner

            weights = DeviceWeights(program, self.gpu, beside and beside.weights)
            return GpuRunner(program, pool, capacity, self.gpu, weights)
        if self.library is None:
            if self.threads:
                torch.set_num_threads(self.threads)
            return reference.ReferenceRunner(program, pool, beside)
        threads = self.threads or machine.usable_cores()
        return NativeRunner(
            program,
            pool,
            capacity,
            library=self.library,
            threads=threads,
            beside=beside,
            mapped=mapped,
        )

    def describe(self) -> None:
        """Logs which kernels are used."""
        if self.library:
            threads = self.threads or machine.usable_cores()
            log.info("Kernels: native (%s), threads: %d", self.library.instruction_set, threads)
        else:
            log.info(
                "Kernels: reference (PyTorch on %s); "
                "a hit is close to a cold run, not bit-identical",
                self.device.type,
            )


def choose_kernels(options: EngineOptions) -> KernelBackend:
    """Prefers the native kernels. Raises `SetupError` if the options cannot be met."""
    cuda = options.device == "cuda"
    if options.kernels == "triton":
        from warmturn.kernels.gpu.cuda import CudaDevice
        from warmturn.kernels.gpu.interpreter import InterpreterDevice

        gpu = CudaDevice() if cuda else InterpreterDevice()
        return KernelBackend(gpu.torch_device, None, options.threads, gpu)
    if options.device == "auto" and torch.cuda.is_available():
        log.warning(
            "Using the CPU although there is a CUDA device: the kernels for --device cuda are "
            "slow, and on them a hit is not bit-identical to a cold run"
        )
    if cuda and options.kernels == "native":
        raise SetupError("--kernels native runs only on --device cpu")
    if cuda and not torch.cuda.is_available():
        raise SetupError("--device cuda was asked for, but PyTorch finds no CUDA device")
    wants_native = not (cuda or options.kernels == "reference")
    if options.offloads_weights and not wants_native:
        raise SetupError("weight offload needs the native kernels, on --device cpu")
    library = libraries()[0] if wants_native and libraries() else None
    if wants_native and not library:
        missing = "the native kernels were not built; install a C compiler, then warmturn again"
        if options.kernels == "native" or options.offloads_weights:
            raise SetupError(missing)
        log.warning("Using the slower reference kernels: %s", missing)
    return KernelBackend(torch.device("cuda" if cuda else "cpu"), library, options.threads)
