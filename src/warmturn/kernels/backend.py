"""What the engine asks of a set of kernels. A chip's plug-in subclasses `KernelBackend`, and names
the class in the entry point group `warmturn.kernels`, as the built-in back ends do."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from warmturn.kernels.blocks import BlockMemory, HostBlocks, TorchBlocks
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.ops import Matrix, Program
from warmturn.kernels.step import Capacity, Chunk, KernelRunner, Logits


class KernelBackend(ABC):
    """One set of kernels on one device.

    The constructor raises `SetupError`, with the reason, if they cannot run on this machine.
    """

    devices: ClassVar[tuple[str, ...]]  # The values of `--device` that it takes, its default first.
    offloads_weights: ClassVar[bool] = False
    runs_ranks: ClassVar[bool] = False  # Whether its runners handle `ops.Exchange`, as ranks need.

    numerics_id: str  # It changes whenever any result can. It has at most 32 ASCII characters.
    is_exact = False  # Whether a token's results are the same, bit for bit, in any step.
    step_tokens = 512  # The default of `--max-num-batched-tokens`.
    pool_share = 0.5  # Of the spare memory, for `--device-cache` by default.
    self_test_tokens = 0  # Start-up tests `is_exact` on a prompt of at least so many, if any.
    is_asynchronous = False  # Whether `start` returns an `AsyncRunner`.
    activity: str | None = None  # What `start` is busy with, when it is not reading weights.

    def __init__(self, device: str, threads: int):
        self.device_name = device
        self.threads = threads

    @classmethod
    def finds_device(cls) -> bool:
        """Whether `--device auto` should try the first of `devices`."""
        return True

    @classmethod
    def is_default_on(cls, device: str) -> bool:
        """Whether `--kernels auto` should try these kernels on that `--device`."""
        return device in cls.devices

    @property
    def torch_device(self) -> torch.device:
        """Where the pool is."""
        return torch.device(self.device_name)

    @property
    def description(self) -> str:
        """A few words for the log."""
        return f"{self.numerics_id} on {self.device_name}"

    @property
    def hardware(self) -> str | None:
        """The make of an accelerator, for `warmturn check`."""
        return None

    def free_bytes(self) -> int | None:
        """The device's free memory, or None if it uses the host's."""
        return None

    def matrix_bytes(self, program: Program, matrix: Matrix) -> int:
        """The memory that one of a program's matrices will take."""
        return matrix.size_bytes

    def runner_bytes(self, program: Program, capacity: Capacity) -> int:
        """What a runner takes beside its weights and rings, if that is more than a little."""
        return 0

    def make_blocks(self, count: int, block_bytes: int) -> BlockMemory:
        """The memory that holds all of a model's state."""
        if self.torch_device.type == "cpu":
            return HostBlocks(count, block_bytes)
        return TorchBlocks(count, block_bytes, self.torch_device)

    @abstractmethod
    def start(
        self,
        program: Program,
        pool: Tensor,  # [block, element], in the dtype of KV
        capacity: Capacity,
        beside: Any = None,
        offloaded: MappedWeights | None = None,
    ) -> KernelRunner:
        """Loads a program. For a drafter, `beside` is the model's runner, whose matrices and
        threads it may share."""

    def run_without_graphs(self, runner: Any, chunks: list[Chunk]) -> Logits:
        """Runs a step of the self-test's cold run in the plainest way that the runner has."""
        logits: Logits = runner.run(chunks)
        return logits

    def release(self) -> None:  # noqa: B027
        """Gives the device's memory back, once its runners and pools have been dropped."""
