"""The device pool's memory. On CUDA, copies to and from the host run on streams of their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from warmturn.cache.keys import RecordAddress
from warmturn.cache.kv_format import SCALE_BYTES, KvFormat
from warmturn.cache.layout import StateClass
from warmturn.kernels.kv import KV_DTYPES
from warmturn.kernels.memory import reserve
from warmturn.kernels.step import PAGE_TOKENS, Bytes, Ints
from warmturn.pool.pages import Geometry

_OVERREAD_BYTES = 128  # the native kernels load whole vectors, which may pass the last block


def _split_like(payload: Bytes, parts: list[Bytes]) -> list[Bytes]:
    """Consecutive views of a payload, with the shapes of those parts."""
    pieces = np.split(payload, np.cumsum([part.size for part in parts[:-1]], dtype=np.intp))
    return [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]


class DeviceMemory:
    """The tensor behind the pool, and every copy within it or between it and the host."""

    def __init__(self, blocks: int, geometry: Geometry, kv_format: KvFormat, device: torch.device):
        self._geometry = geometry
        self._kv_format = kv_format
        self._is_host = device.type == "cpu"
        size_bytes = blocks * geometry.block_bytes
        if self._is_host:
            raw = torch.from_numpy(reserve(size_bytes + _OVERREAD_BYTES)[:size_bytes])
        else:
            raw = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self._raw = raw.view(blocks, geometry.block_bytes)
        self.tensor = self._raw.view(KV_DTYPES[kv_format.dtype])
        # On a CPU numpy does the copying, so that torch's threads never wake beside the kernels'.
        self._blocks: Any = self._raw.numpy() if self._is_host else self._raw

    def copy(self, sources: Ints, targets: Ints) -> None:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self._blocks[target] = self._blocks[source]

    def zero(self, page: Ints) -> None:
        self._blocks[page.tolist()] = 0

    def copy_tokens(self, source: Ints, target: Ints, count: int) -> None:
        """Copies the first `count` tokens of a page of window KV."""
        ours = self._gather(target)
        theirs = self._gather(source)
        parts = (self._kv(each, StateClass.WINDOW, count) for each in (ours, theirs))
        for into, out_of in zip(*parts, strict=True):
            into[:] = out_of
        self._scatter(target, ours)

    # For any thread, on pages that nothing else writes to meanwhile.

    def buffer(self, size_bytes: int) -> Bytes:
        """Allocates host memory for a record. It is not pinned, because PyTorch would round it up
        to a power of two and the host tier keeps it."""
        return np.empty(size_bytes, np.uint8)

    def read(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        """Copies a page into a payload. Whatever else its blocks hold is left over from other
        requests, and is not copied."""
        if self._is_partial(address):
            parts = self._kv(self._gather(page), address.state_class, address.end - address.start)
            for packed, part in zip(_split_like(payload, parts), parts, strict=True):
                packed[:] = part
            return
        blocks = self._gather(page, payload)
        if address.state_class is StateClass.RECURRENT:
            for block, used_bytes in zip(blocks, self._geometry.recurrent_used, strict=True):
                block[used_bytes:] = 0

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        if self._is_partial(address):
            blocks = np.zeros((len(page), self._geometry.block_bytes), np.uint8)
            parts = self._kv(blocks, address.state_class, address.end - address.start)
            for packed, part in zip(_split_like(payload, parts), parts, strict=True):
                part[:] = packed
            payload = blocks
        self._scatter(page, payload.reshape(len(page), self._geometry.block_bytes))

    def in_place(self, page: Ints, address: RecordAddress) -> list[Bytes] | None:
        if not (self._is_host and len(page)) or self._is_partial(address):
            return None
        runs: list[list[int]] = []
        for block in page.tolist():
            if runs and runs[-1][1] == block:
                runs[-1][1] += 1
            else:
                runs.append([block, block + 1])
        return [self._blocks[start:end].reshape(-1) for start, end in runs]

    def _is_partial(self, address: RecordAddress) -> bool:
        return address.state_class is not StateClass.RECURRENT and address.end % PAGE_TOKENS > 0

    def _kv(self, blocks: Bytes, state_class: StateClass, tokens: int) -> list[Bytes]:
        """Views of K as [head, dimension, token] and of any V as [head, token, dimension], and
        then of any scales of each, as [head, copy, token]."""
        shape = self._geometry.heads
        size = self._kv_format.value_bytes
        dim = shape.full_dim if state_class is StateClass.FULL else shape.window_dim
        halves = 1 if shape.is_latent else 2
        heads = blocks.reshape(-1, halves, PAGE_TOKENS * self._kv_format.size_bytes(dim))
        values, scales = np.split(heads, [PAGE_TOKENS * dim * size], axis=2)
        parts = [values[:, 0].reshape(-1, dim, PAGE_TOKENS * size)[:, :, : tokens * size]]
        if not shape.is_latent:
            parts.append(values[:, 1, : tokens * dim * size])
        if copies := self._kv_format.scales(dim):
            scales = scales.reshape(-1, halves, copies, PAGE_TOKENS * SCALE_BYTES)
            parts += [scales[:, half, :, : tokens * SCALE_BYTES] for half in range(halves)]
        return parts

    def _gather(self, page: Ints, into: Bytes | None = None) -> Bytes:
        size_bytes = self._geometry.block_bytes
        into = self.buffer(len(page) * size_bytes) if into is None else into
        blocks = into.reshape(len(page), size_bytes)
        if self._is_host:
            np.take(self._blocks, page, axis=0, out=blocks, mode="clip")
        else:
            with self._side_stream():
                torch.from_numpy(blocks).copy_(self._raw[page.tolist()], non_blocking=True)
        return blocks

    def _scatter(self, page: Ints, blocks: Bytes) -> None:
        if self._is_host:
            self._blocks[page] = blocks
            return
        with self._side_stream():
            source = torch.from_numpy(np.require(blocks, requirements="W"))
            self._raw[page.tolist()] = source.to(self._raw.device, non_blocking=True)

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        stream = torch.cuda.Stream(self._raw.device)
        stream.wait_stream(torch.cuda.default_stream(self._raw.device))
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
