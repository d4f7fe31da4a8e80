"""One rank's part of vLLM's cache, as opaque bytes."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import Layout, StateClass
from warmturn.errors import SetupError
from warmturn.integrations.vllm.groups import CacheGroup, CacheGroups
from warmturn.kernels.step import Bytes, Ints

FULL, WINDOW, RECURRENT = StateClass

LANES = 4  # How many copies to or from an accelerator run at once.
LANE_BYTES = 8 << 20  # The most in one copy.


class BlockMemory:
    """Copies records between vLLM's blocks on a CPU and payloads.

    A payload has the bytes of each of its page's blocks, for each layer of that block's group. The
    copies use numpy, so that torch's threads never wake beside vLLM's.
    """

    def __init__(self, groups: CacheGroups, tensors: Mapping[str, torch.Tensor], blocks: int):
        views = {group.number: _views(group, tensors, blocks) for group in groups.all}
        rows = {number: list(map(self._rows, each)) for number, each in views.items()}
        self._columns = {c: [rows[g.number] for g in groups.columns(c)] for c in StateClass}
        self._sizes = {
            state_class: [view.shape[1] for column in columns for view in column]
            for state_class, columns in self._columns.items()
        }
        full, window = (self.page_bytes(c) // groups.paging.tokens(c) for c in (FULL, WINDOW))
        self.layout = Layout(full, window, groups.window, self.page_bytes(RECURRENT))

    def page_bytes(self, state_class: StateClass) -> int:
        return sum(self._sizes[state_class])

    def fence(self) -> None:
        """Orders later copies after all that vLLM has launched so far. Call it on vLLM's thread."""

    def side_stream(self) -> AbstractContextManager[object]:
        """A context whose work on the device follows the last fence, and delays none of vLLM's."""
        return nullcontext()

    def buffer(self, size_bytes: int) -> Bytes:
        return np.empty(size_bytes, np.uint8)

    def read(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        if len(page):
            self._gather(self._pieces(page, address.state_class), payload)

    def copy_state(self, page: Ints) -> Bytes:
        """The payload of a page of recurrent state."""
        payload = self.buffer(self.page_bytes(RECURRENT))
        self._gather(self._pieces(page, RECURRENT), payload)
        return payload

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        end = 0
        for piece in self._pieces(page, address.state_class):
            piece[:] = payload[end : end + len(piece)]
            end = end + len(piece)

    def in_place(self, page: Ints, address: RecordAddress) -> list[Bytes] | None:
        return self._pieces(page, address.state_class)

    def _gather(self, pieces: list[Any], payload: Bytes) -> None:
        np.concatenate(pieces, out=payload)

    def _rows(self, view: torch.Tensor) -> Any:
        return view.numpy()

    def _pieces(self, page: Ints, state_class: StateClass) -> list[Any]:
        columns = zip(page.tolist(), self._columns[state_class], strict=True)
        return [view[block] for block, column in columns for view in column]


class AcceleratorMemory(BlockMemory):
    """A `BlockMemory` for a GPU, on which it has never run.

    Pages cross through lanes, each of which is a pinned buffer with its own stream. Nothing is
    allocated on the device, which vLLM has filled. Records stay in ordinary memory, since PyTorch
    rounds pinned memory up to a power of two and never gives it back.
    """

    def __init__(self, groups: CacheGroups, tensors: Mapping[str, torch.Tensor], blocks: int):
        super().__init__(groups, tensors, blocks)
        self._device = next(iter(tensors.values())).device
        self._module = torch.get_device_module(self._device)
        self._lanes: SimpleQueue[tuple[Any, torch.Tensor]] = SimpleQueue()
        for _ in range(LANES):
            pinned = torch.empty(
                LANE_BYTES, dtype=torch.uint8, pin_memory=self._device.type != "cpu"
            )
            self._lanes.put((self._module.Stream(), pinned))
        self.fence()

    def fence(self) -> None:
        event = self._module.Event()
        event.record(self._module.current_stream(self._device))
        self._fence = event

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        for pieces, part in _lanefuls(self._pieces(page, address.state_class), payload):
            with self._lane() as (pinned, _):
                pinned.numpy()[: len(part)] = part
                torch._foreach_copy_(pieces, _cut_like(pinned, pieces), non_blocking=True)

    def in_place(self, page: Ints, address: RecordAddress) -> None:
        return None

    def side_stream(self) -> AbstractContextManager[object]:
        return self._lane()

    def _gather(self, pieces: list[Any], payload: Bytes) -> None:
        for some, part in _lanefuls(pieces, payload):
            with self._lane() as (pinned, wait):
                torch._foreach_copy_(_cut_like(pinned, some), some, non_blocking=True)
                wait()
                part[:] = pinned.numpy()[: len(part)]

    def _rows(self, view: torch.Tensor) -> torch.Tensor:
        return view

    @contextmanager
    def _lane(self) -> Iterator[tuple[torch.Tensor, Callable[[], None]]]:
        """Lends a lane's buffer, and a function that waits for its copies. It also waits on
        exit."""
        self._module.set_device(self._device)  # or this thread would open a context on the first
        stream, pinned = self._lanes.get()

        def wait() -> None:
            done = self._module.Event()
            done.record(stream)
            done.synchronize()

        try:
            stream.wait_event(self._fence)
            with self._module.stream(stream), torch.inference_mode():
                yield pinned, wait
            wait()
        finally:
            self._lanes.put((stream, pinned))


def _lanefuls(
    pieces: list[torch.Tensor], payload: Bytes
) -> Iterator[tuple[list[torch.Tensor], Bytes]]:
    """The pieces in runs that fit a lane's buffer, each with its part of the payload."""
    run: list[torch.Tensor] = []
    start = 0
    end = 0
    for whole in pieces:
        for piece in whole.split(LANE_BYTES) if len(whole) > LANE_BYTES else [whole]:
            if end + len(piece) - start > LANE_BYTES:
                yield run, payload[start:end]
                run = []
                start = end
            run.append(piece)
            end += len(piece)
    if run:
        yield run, payload[start:end]


def _cut_like(buffer: torch.Tensor, pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    sizes = [len(piece) for piece in pieces]
    return list(buffer[: sum(sizes)].split(sizes))


def open_memory(
    groups: CacheGroups, tensors: Mapping[str, torch.Tensor], blocks: int
) -> BlockMemory:
    is_host = all(tensor.device.type == "cpu" for tensor in tensors.values())
    return (BlockMemory if is_host else AcceleratorMemory)(groups, tensors, blocks)


def _views(
    group: CacheGroup, tensors: Mapping[str, torch.Tensor], blocks: int
) -> list[torch.Tensor]:
    """Returns views of the group's layers, each of shape [block, byte] and with dense rows."""
    views = []
    for layer, spec in group.specs.items():
        tensor = tensors.get(layer)
        if not isinstance(tensor, torch.Tensor) or len(tensor) % blocks:
            raise SetupError(f"the cache of {layer} is not a tensor that begins with its blocks")
        runs = _runs(tensor.unflatten(0, (blocks, -1)))
        if group.state_class is RECURRENT:  # what pads it is left over from other requests
            parts = zip(spec.shapes, spec.dtypes, strict=True)
            size_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
            runs = [run[:, :size_bytes] for run in runs]
        else:
            size_bytes = spec.unpadded_page_size_bytes
        if sum(run.shape[1] for run in runs) < size_bytes:
            raise SetupError(f"the cache of {layer} keeps part of its page outside its tensor")
        views += runs
    return views


def _runs(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The pieces that each block's elements lie in, whatever the order of the dimensions."""
    unit = tensor.element_size()
    steps = [(s * unit, n) for s, n in zip(tensor.stride()[1:], tensor.shape[1:], strict=True)]
    run_bytes = unit
    gaps = []
    for stride, count in sorted(step for step in steps if step[1] > 1):
        if stride == run_bytes:
            run_bytes *= count
        else:
            gaps.append(range(0, stride * count, stride))
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    shape = (len(tensor), run_bytes)
    strides = (tensor.stride(0) * unit, 1)
    first = int(tensor.storage_offset()) * unit
    return [raw.as_strided(shape, strides, first + sum(each)) for each in product(*gaps)]
