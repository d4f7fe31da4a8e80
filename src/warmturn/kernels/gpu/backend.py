"""The back end of the Triton kernels. It can be imported where Triton is not installed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from packaging.version import Version
from torch import Tensor
from xxhash import xxh3_64

from warmturn.errors import SetupError
from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.blocks import BlockMemory
from warmturn.kernels.gpu.device import Device
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.ops import Matrix, Program
from warmturn.kernels.step import Capacity, Chunk, KernelRunner, Logits

if TYPE_CHECKING:
    from warmturn.kernels.gpu.runner import GpuRunner

_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = 80  # The first with tensor cores for bfloat16.
_GPU_STEP_TOKENS = 4096
_GPU_POOL_SHARE = 0.9
_SELF_TEST_TOKENS = 300  # More than one span of attention.
# For graphs, compiled kernels, the staging of state, and what PyTorch's allocator rounds up.
_RESERVED_BYTES = 1 << 30


class TritonBackend(KernelBackend):
    """The Triton kernels on a GPU, or on the CPU in Triton's interpreter."""

    devices = ("cuda", "cpu")
    offloads_weights = True
    runs_ranks = True
    is_exact = True
    is_asynchronous = True

    def __init__(self, device: str, threads: int):
        super().__init__(device, threads)
        self._triton_version = _check_triton(device)
        self.gpu = open_device(device)
        architecture = self.gpu.target.architecture
        if architecture.startswith("sm_") and int(architecture[3:]) < _OLDEST_NVIDIA:
            raise SetupError(
                f"the triton kernels need a GPU of sm_{_OLDEST_NVIDIA} (Ampere) or later, "
                f"and this one is {architecture}"
            )
        self.numerics_id = "-".join(
            ["triton", self._triton_version, architecture, _kernels_digest()]
        )
        if device == "cuda":
            self.step_tokens = _GPU_STEP_TOKENS
            self.pool_share = _GPU_POOL_SHARE
            self.self_test_tokens = _SELF_TEST_TOKENS

    @classmethod
    def finds_device(cls) -> bool:
        return torch.cuda.is_available()

    @classmethod
    def is_default_on(cls, device: str) -> bool:
        return device == "cuda"

    @property
    def torch_device(self) -> torch.device:
        return self.gpu.torch_device

    @property
    def description(self) -> str:
        architecture = self.gpu.target.architecture
        where = f"{self.hardware}, {architecture}" if self.hardware else architecture
        return f"triton ({where}), Triton {self._triton_version}"

    @property
    def hardware(self) -> str | None:
        return torch.cuda.get_device_name(self.torch_device) if self._is_real else None

    def free_bytes(self) -> int | None:
        if not self._is_real:
            return None
        self.release()  # What PyTorch keeps of an earlier model does not count as free.
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def make_blocks(self, count: int, block_bytes: int) -> BlockMemory:
        from warmturn.kernels.gpu.blocks import GpuBlocks

        return GpuBlocks(count, block_bytes, self.gpu)

    def matrix_bytes(self, program: Program, matrix: Matrix) -> int:
        from warmturn.kernels.gpu.buffers import is_precise
        from warmturn.kernels.gpu.sizes import packed_bytes

        return packed_bytes(matrix, is_precise(program))

    def runner_bytes(self, program: Program, capacity: Capacity) -> int:
        from warmturn.kernels.gpu.sampling import workspace_bytes
        from warmturn.kernels.gpu.sizes import context_bytes

        sampling_bytes = workspace_bytes(program.logits.width, capacity.outputs)
        reserved_bytes = _RESERVED_BYTES if self._is_real else 0
        return context_bytes(program, capacity, self.gpu) + sampling_bytes + reserved_bytes

    def start(
        self,
        program: Program,
        pool: Tensor,
        capacity: Capacity,
        beside: Any = None,
        offloaded: MappedWeights | None = None,
    ) -> KernelRunner:
        from warmturn.kernels.gpu.device_weights import DeviceWeights
        from warmturn.kernels.gpu.runner import GpuRunner

        weights = DeviceWeights(program, self.gpu, beside and beside.weights, offloaded)
        with self._counting_kernels():
            return GpuRunner(program, pool, capacity, self.gpu, weights)

    def run_without_graphs(self, runner: "GpuRunner", chunks: list[Chunk]) -> Logits:
        return runner.run_eagerly(chunks)

    def release(self) -> None:
        if self._is_real:
            gc.collect()
            torch.cuda.empty_cache()

    @contextmanager
    def _counting_kernels(self) -> Iterator[None]:
        """Keeps `activity` up to date while kernels are compiled, or read from Triton's cache."""
        from triton import knobs

        counter = count(1)

        def note(**_: object) -> None:
            self.activity = f"Compiling the kernels ({next(counter)} so far)"

        before = knobs.compilation.listener
        knobs.compilation.listener = before or note
        self.activity = "Compiling the kernels"
        try:
            yield
        finally:
            knobs.compilation.listener = before
            self.activity = None

    @property
    def _is_real(self) -> bool:
        return self.torch_device.type == "cuda"


def open_device(name: str) -> Device:
    """The GPU for "cuda", and the interpreter for "cpu"."""
    if name == "cuda":
        from warmturn.kernels.gpu.cuda import CudaDevice

        return CudaDevice()
    from warmturn.kernels.gpu.interpreter import InterpreterDevice

    return InterpreterDevice()


def is_interpreted() -> bool:
    """Whether `TRITON_INTERPRET` is set, as Triton itself reads it."""
    from triton import knobs

    return bool(knobs.runtime.interpret)


def _check_triton(device: str) -> str:
    """Returns Triton's version, if it can run the kernels on that device."""
    if device == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            "PyTorch finds no GPU: --device cuda needs one, and a CUDA or ROCm build of torch"
        )
    needs = f"the triton kernels need Triton {'.'.join(map(str, _OLDEST_TRITON))} or later"
    if not find_spec("triton"):
        raise SetupError(f"{needs}, which is not installed; torch's builds for GPUs bring it")
    import triton

    version = Version(triton.__version__)
    if version.release < _OLDEST_TRITON:
        raise SetupError(f"{needs}, as torch 2.11 brings, and this is {version}")
    if is_interpreted() and device != "cpu":
        raise SetupError("TRITON_INTERPRET runs the kernels on --device cpu: unset it for a GPU")
    if not is_interpreted() and device == "cpu":
        raise SetupError(
            "the triton kernels run on --device cpu only in Triton's slow interpreter: "
            "set TRITON_INTERPRET=1"
        )
    return version.base_version


@cache
def _kernels_digest() -> str:
    """A hash of this package's source, since tiles and layouts affect results too."""
    digest = xxh3_64()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:6]
