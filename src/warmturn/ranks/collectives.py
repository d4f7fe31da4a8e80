"""Runs a program's exchanges with torch.distributed: NCCL on GPUs, and gloo on CPUs. There, small
messages go through shared memory instead.

Values are only ever copied, so no collective can change a bit of them.
"""

import os
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from warmturn.kernels.ops import Exchange
from warmturn.kernels.step import PAGE_TOKENS, Chunk
from warmturn.ranks.exchanges import Broadcast, Gather, Merge, Receive
from warmturn.ranks.shared_memory import MESSAGE_BYTES, SharedSlots


class CollectiveError(Exception):
    """A collective has failed, most likely because of another rank."""


class Collectives:
    """One rank's side of every exchange.

    `counts` has the collectives so far, and the bytes that all ranks have received in them from
    other ranks. They are the same on every rank.
    """

    def __init__(self, rank: int, size: int, pool: Tensor):  # The pool is [block, byte].
        self._group: Any = None
        self._slots: SharedSlots | None = None
        self.counts = Counter(collectives=0, activation_bytes=0, layer_split_bytes=0)
        self._rank = rank
        self._size = size
        self._pool = pool
        self._chunks: list[Chunk] = []
        self._pages: dict[int, Tensor] = {}
        self._in_flight: dict[Broadcast, tuple[Any, Tensor]] = {}

    def connect(self, folder: Path, timeout_s: float) -> None:
        """Joins the other ranks. They meet in a folder, and listen on loopback alone. The group is
        not torch's default one, so that a process can have several models."""
        device = self._pool.device
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
            kind: Any = dist.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = dist.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=timeout_s)
        try:
            store = dist.FileStore(str(folder / "store"), self._size)  # type: ignore[attr-defined]
            store.set_timeout(options._timeout)
            self._group = kind(store, self._rank, self._size, options)
            self._barrier()  # NCCL connects only now.
            if device.type == "cpu":
                self._slots = SharedSlots(folder, self._rank, self._size, self._barrier)
        except RuntimeError as error:
            raise CollectiveError(str(error)) from error

    def abort(self) -> None:
        """Ends NCCL's kernels, which would wait for a dead rank. Gloo sees its socket close."""
        if self._group and self._pool.is_cuda:
            self._group.abort()

    def disconnect(self) -> None:
        self.abort()
        self._in_flight.clear()
        self._group = None
        if self._slots:
            self._slots.close()
            self._slots = None

    def begin_step(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        self._pages.clear()

    def run(self, op: Exchange, x: Tensor | None) -> None:
        try:
            match op:
                case Gather() if x is not None and len(x):
                    self._gather(op, x)
                case Merge() if x is not None:
                    self._merge(x)
                case Broadcast():
                    self._broadcast(op)
                case Receive():
                    self._receive(op.broadcast)
        except RuntimeError as error:
            raise CollectiveError(str(error)) from error

    def _barrier(self) -> None:
        self._group.allreduce([self._pool.new_zeros(1)]).wait()

    def _gather(self, op: Gather, x: Tensor) -> None:
        own = x.new_empty(len(x), op.width)
        for columns, place in op.places[self._rank]:
            own[:, place] = x[:, columns]
        self._count("activation_bytes", (self._size - 1) * self._size * own.nbytes)
        if self._slots and own.nbytes <= MESSAGE_BYTES:
            messages = self._slots.all_gather(own)
        else:
            messages = own.new_empty(self._size, *own.shape)
            self._group._allgather_base(messages.view(-1), own.view(-1)).wait()
        if op.even_places:
            for columns, place in op.even_places:
                by_rank = x[:, columns].view(len(x), self._size, -1)
                by_rank.copy_(messages[..., place].transpose(0, 1))
        else:
            for rank, places in enumerate(op.places):
                for columns, place in places:
                    x[:, columns] = messages[rank, :, place]

    def _merge(self, x: Tensor) -> None:
        """Adding zeros to the bits, as integers, keeps even the sign of a zero."""
        bits = x.contiguous().view(torch.int32)
        if self._slots and bits.nbytes <= MESSAGE_BYTES:
            self._count("activation_bytes", (self._size - 1) * self._size * bits.nbytes)
            bits = self._slots.all_gather(bits).sum(0, dtype=torch.int32)
        else:
            self._count("activation_bytes", (self._size - 1) * 2 * bits.nbytes)  # as in a ring
            self._group.allreduce([bits]).wait()
        x.copy_(bits.view(x.dtype))

    def _broadcast(self, op: Broadcast) -> None:
        pages = self._step_pages(op.window)
        message = self._pool.new_empty(len(pages), op.size_bytes)
        if op.owner == self._rank:
            for block, within, place in self._pieces(op):
                message[:, place] = self._pool[pages[:, block], within]
        self._count("layer_split_bytes", (self._size - 1) * message.nbytes)
        options = dist.BroadcastOptions()
        options.rootRank = op.owner
        self._in_flight[op] = self._group.broadcast([message], options), message

    def _receive(self, op: Broadcast) -> None:
        work, message = self._in_flight.pop(op)
        work.wait()
        if op.owner != self._rank:
            pages = self._step_pages(op.window)
            for block, within, place in self._pieces(op):
                self._pool[pages[:, block], within] = message[:, place]

    def _step_pages(self, window: int) -> Tensor:
        """The pages that the step can see, as [page, block]. One that is shared is listed once."""
        if window not in self._pages:
            tables = []
            for chunk in self._chunks:
                first = max(0, chunk.position - window + 1) if window else 0
                table = chunk.tables.window if window else chunk.tables.full
                tables.append(table[first // PAGE_TOKENS : -(-chunk.end // PAGE_TOKENS)])
            pages = np.concatenate(tables)
            _, distinct = np.unique(pages[:, 0], return_index=True)
            self._pages[window] = torch.from_numpy(pages[distinct]).to(self._pool.device).long()
        return self._pages[window]

    def _pieces(self, op: Broadcast) -> Iterator[tuple[int, slice, slice]]:
        """For each block of a page that has some of that KV: where in the block, and in a row of
        the message."""
        if op.offset is None:
            return
        done = 0
        while done < op.size_bytes:
            block, start = divmod(op.offset + done, self._pool.shape[1])
            count = min(op.size_bytes - done, self._pool.shape[1] - start)
            yield block, slice(start, start + count), slice(done, done + count)
            done += count

    def _count(self, kind: str, size_bytes: int) -> None:
        self.counts["collectives"] += 1
        self.counts[kind] += size_bytes
