"""The pool's memory on a GPU.

Copies within the pool are launches on the compute stream. Copies to and from the host go through
transfer buffers, each of which has its own stream, so they run beside the model. A bufferful of
blocks takes one launch, which gathers or scatters them on the device, and one copy across the bus.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels.blocks import HostCopy
from warmturn.kernels.gpu.device import Device, Event, Launch
from warmturn.kernels.step import Ints

_BUFFERS = 3  # One for the thread that stores, and one for each of a tier's readers.
_BUFFER_BYTES = 16 << 20
_MOST_BLOCKS = 4096  # In one launch.
_QUEUED_LAUNCHES = 64  # With more copies in the compute stream's queue, the host waits.
_TILE_WORDS = 4096

# The most that a `GpuBlocks` takes beside the pool, unless one block is larger than a buffer.
DEVICE_BYTES = _BUFFERS * _BUFFER_BYTES
PINNED_BYTES = DEVICE_BYTES + (_BUFFERS + 2 * _QUEUED_LAUNCHES) * 4 * _MOST_BLOCKS


@triton.jit
def move_blocks(
    source: tl.tensor,
    source_blocks: tl.tensor,
    target: tl.tensor,
    target_blocks: tl.tensor,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copies a tile of one block. A side without a list has its blocks in order, and without a
    source the block is cleared."""
    index = tl.program_id(0)
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if source is None:
        tile = tl.zeros((TILE,), tl.int32)
    else:
        tile = tl.load(_block(source, source_blocks, index, WORDS) + words, mask=words < WORDS)
    tl.store(_block(target, target_blocks, index, WORDS) + words, tile, mask=words < WORDS)


@triton.jit
def _block(
    memory: tl.tensor, blocks: tl.tensor, index: tl.tensor, WORDS: tl.constexpr
) -> tl.tensor:
    if blocks is not None:
        index = tl.load(blocks + index)
    return memory + index.to(tl.int64) * WORDS


def _move(
    count: int,
    source: Tensor | None,
    source_blocks: Tensor | None,
    target: Tensor,
    target_blocks: Tensor | None,
) -> Launch:
    """Only the grid depends on `count`, so a new count compiles nothing."""
    words = target.shape[1] // 4
    tile = min(_TILE_WORDS, triton.next_power_of_2(words))
    arguments = {
        "source": None if source is None else source.view(torch.int32),
        "source_blocks": source_blocks,
        "target": target.view(torch.int32),
        "target_blocks": target_blocks,
        "WORDS": words,
        "TILE": tile,
    }
    return Launch(move_blocks, (count, triton.cdiv(words, tile)), arguments)


def example_launches(block_bytes: int) -> Iterator[Launch]:
    """A launch of each kernel that blocks of that size need: copy, zero, gather and scatter."""
    pool = torch.zeros((1, block_bytes), dtype=torch.uint8)
    blocks = torch.zeros(1, dtype=torch.int32)
    yield _move(1, pool, blocks, pool, blocks)
    yield _move(1, None, None, pool, blocks)
    yield _move(1, pool, blocks, pool, None)
    yield _move(1, pool, None, pool, blocks)


class _TransferBuffer:
    """Room for some blocks on each side of the bus. One thread uses it at a time."""

    def __init__(self, device: Device, pool: Tensor, count: int):
        shape = (count, pool.shape[1])
        self.stream = device.new_stream()
        self._pool = pool
        self._on_device = torch.empty(shape, dtype=torch.uint8, device=device.torch_device)
        self._pinned = device.pinned(self._on_device.nbytes).view(shape)
        self._blocks = device.pinned(4 * count).view(torch.int32)  # The kernel reads it there.

    def gather(self, copies: list[HostCopy]) -> None:
        count = self._list_blocks(copies)
        self.stream.launch(_move(count, self._pool, self._blocks, self._on_device, None))
        self.stream.copy(self._pinned[:count], self._on_device[:count])
        self.stream.record().synchronize()
        rest = self._pinned.numpy()
        for blocks, data in copies:
            data[:] = rest[: len(blocks)]
            rest = rest[len(blocks) :]

    def scatter(self, copies: list[HostCopy]) -> None:
        count = self._list_blocks(copies)
        np.concatenate([each.data for each in copies], out=self._pinned.numpy()[:count])
        self.stream.copy(self._on_device[:count], self._pinned[:count])
        self.stream.launch(_move(count, self._on_device, None, self._pool, self._blocks))
        self.stream.record().synchronize()

    def _list_blocks(self, copies: list[HostCopy]) -> int:
        blocks = np.concatenate([each.blocks for each in copies])
        self._blocks.numpy()[: len(blocks)] = blocks
        return len(blocks)


class GpuBlocks:
    """A `BlockMemory` on a `Device`. It allocates and compiles all that it needs at once."""

    array = None

    def __init__(self, count: int, block_bytes: int, device: Device):
        self.device = device
        shape = (count, block_bytes)
        self.tensor = torch.empty(shape, dtype=torch.uint8, device=device.torch_device)
        self._buffer_blocks = max(1, min(count, _MOST_BLOCKS, _BUFFER_BYTES // block_bytes))
        self._buffers: SimpleQueue[_TransferBuffer] = SimpleQueue()
        for _ in range(_BUFFERS):
            self._buffers.put(_TransferBuffer(device, self.tensor, self._buffer_blocks))
        # Each launch in the compute stream reads its sources and targets from pinned memory, which
        # can be written again once the launch's event has passed.
        lists = device.pinned(_QUEUED_LAUNCHES * 2 * 4 * _MOST_BLOCKS).view(torch.int32)
        self._lists = deque((each, self.fence()) for each in lists.view(-1, 2, _MOST_BLOCKS))
        self._warm_up()

    def copy(self, sources: Ints, targets: Ints) -> None:
        self._move_within(sources, targets)

    def zero(self, blocks: Ints) -> None:
        self._move_within(None, blocks)

    def fence(self) -> Event:
        return self.device.compute.record()

    def gather(self, copies: Sequence[HostCopy], fence: Event) -> None:
        for some in _split_to_fit(copies, self._buffer_blocks):
            with self._buffer(fence) as buffer:
                buffer.gather(some)

    def scatter(self, copies: Sequence[HostCopy], fence: Event) -> None:
        for some in _split_to_fit(copies, self._buffer_blocks):
            with self._buffer(fence) as buffer:
                buffer.scatter(some)

    def _move_within(self, sources: Ints | None, targets: Ints) -> None:
        pool = self.tensor
        for start in range(0, len(targets), _MOST_BLOCKS):
            some = slice(start, start + _MOST_BLOCKS)
            count = len(targets[some])
            lists, last_read = self._lists.popleft()
            last_read.synchronize()
            lists.numpy()[1, :count] = targets[some]
            if sources is None:
                launch = _move(count, None, None, pool, lists[1])
            else:
                lists.numpy()[0, :count] = sources[some]
                launch = _move(count, pool, lists[0], pool, lists[1])
            self.device.compute.launch(launch)
            self._lists.append((lists, self.fence()))

    @contextmanager
    def _buffer(self, fence: Event) -> Iterator[_TransferBuffer]:
        buffer = self._buffers.get()
        try:
            buffer.stream.wait(fence)
            yield buffer
        finally:
            self._buffers.put(buffer)

    def _warm_up(self) -> None:
        """A kernel is compiled at its first launch."""
        first = np.zeros(1, np.int32)
        copies = [HostCopy(first, np.empty((1, self.tensor.shape[1]), np.uint8))]
        self.zero(first)
        self.copy(first, first)
        self.gather(copies, self.fence())
        self.scatter(copies, self.fence())


def _split_to_fit(copies: Sequence[HostCopy], buffer_blocks: int) -> Iterator[list[HostCopy]]:
    """The copies in runs that fill a buffer. One that does not fit is cut."""
    run = []
    room = buffer_blocks
    for blocks, data in copies:
        while len(blocks):
            run.append(HostCopy(blocks[:room], data[:room]))
            blocks = blocks[room:]
            data = data[room:]
            room -= len(run[-1].blocks)
            if not room:
                yield run
                run = []
                room = buffer_blocks
    if run:
        yield run
