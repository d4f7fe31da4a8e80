"""A real GPU. PyTorch's `torch.cuda` drives both NVIDIA's and AMD's."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from warmturn.kernels.gpu.streams import Launch, Stream, Target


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

    def new_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.Stream(self.torch_device), self.target)

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def capture(self, enqueue: Callable[[Stream], None]) -> torch.cuda.CUDAGraph:
        enqueue(self.compute)  # A kernel is compiled and loaded at its first launch.
        graph = torch.cuda.CUDAGraph()
        side = self.new_stream()
        # Other threads may go on copying state meanwhile, as when a drafter is being loaded.
        with torch.cuda.graph(graph, stream=side.stream, capture_error_mode="thread_local"):
            enqueue(side)
        return graph
