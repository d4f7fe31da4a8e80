"""A real GPU. PyTorch's `torch.cuda` drives both NVIDIA's and AMD's."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch import Tensor

from warmturn.errors import DeviceError
from warmturn.kernels.gpu.device import Launch, Stream, Target
from warmturn.kernels.memory import reserve
from warmturn.sizes import format_size

# PyTorch rounds pinned allocations up to a power of two, so larger ones use cudaHostRegister.
_SMALL_BYTES = 16 << 20
_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped, and the same in HIP.


class CudaStream:
    """A `Stream` of a GPU."""

    def __init__(self, stream: torch.cuda.Stream, target: Target):
        self.stream = stream
        self._target = target

    def launch(self, launch: Launch) -> None:
        with torch.cuda.stream(self.stream):
            launch.kernel[launch.grid](**launch.arguments, **launch.options(self._target))

    def copy(self, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self.stream):
            target.copy_(source, non_blocking=True)

    def record(self) -> Any:
        return self.stream.record_event()

    def wait(self, event: Any) -> None:
        self.stream.wait_event(event)

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        with torch.cuda.stream(self.stream):
            graph.replay()


class CudaDevice:
    """The current GPU, as a `Device`."""

    def __init__(self) -> None:
        index = torch.cuda.current_device()
        driver = triton.runtime.driver.active
        found = driver.get_current_target()
        self.torch_device = torch.device("cuda", index)
        self.target = Target(
            f"sm_{found.arch}" if found.backend == "cuda" else found.arch,
            driver.utils.get_device_properties(index)["max_shared_mem"],
        )
        # It is the default stream, so that any plain PyTorch op is in order with the model.
        self.compute: Stream = CudaStream(torch.cuda.default_stream(index), self.target)
        # PyTorch reuses 32 streams, so a new one for each graph could be a stream that copies.
        self._capturing = self.new_stream()

    def new_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.Stream(self.torch_device), self.target)

    def pinned(self, size_bytes: int) -> Tensor:
        if size_bytes <= _SMALL_BYTES:
            return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
        memory = reserve(size_bytes)
        address = memory.ctypes.data
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(address, size_bytes, _PORTABLE_AND_MAPPED)):
            raise DeviceError(
                f"the GPU's driver could not pin {format_size(size_bytes)} of host memory "
                f"(error {error})"
            )
        # The tensor and its views keep the array, which keeps the mapping until this has run.
        weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
        return torch.from_numpy(memory)

    def capture(self, enqueue: Callable[[Stream], None]) -> torch.cuda.CUDAGraph:
        enqueue(self.compute)  # A kernel is compiled and loaded at its first launch.
        graph = torch.cuda.CUDAGraph()
        stream = self._capturing.stream
        # Other threads may go on copying state meanwhile, as when a drafter is being loaded.
        with _no_gc(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            enqueue(self._capturing)
        return graph


@contextmanager
def _no_gc() -> Iterator[None]:
    """Disables garbage collection: freeing a graph or pinned memory would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
