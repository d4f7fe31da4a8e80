"""Runs the ops of sparse attention on the Triton kernels, deep in sequences, without a model."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.gpu import OpRunner
from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.gpu.backend import open_device
from warmturn.kernels.kv import KV_DTYPES
from warmturn.kernels.reference import ReferenceRunner
from warmturn.kernels.step import PAGE_TOKENS, Capacity, Chunk, PageTables, Ring
from warmturn.model.graph import Entries, Graph

BLOCK_BYTES = 7 * PAGE_TOKENS  # Most slices cross from one block to the next.


class Sequence:
    """A sequence whose tokens' inputs are the rows of `x`. Its pages are shuffled, and every free
    block holds NaN. The last of the graph's ops gives the result."""

    def __init__(self, device, graph, given, x, rows):
        self.given = given
        self.x = x
        self.out = graph.ops[-1].out
        how = (graph.ring_floats, given, graph.kv_format, given)
        self.program = ops.Program(tuple(graph.ops), self.out, self.out, *how)
        parts = self.program.operands(ops.Part)
        self._window = max((each.window for each in parts), default=0)
        self._blocks = [
            max((self._end_block(each) for each in parts if bool(each.window) == slides), default=0)
            for slides in (False, True)
        ]
        state_blocks = -(-graph.recurrent_end // BLOCK_BYTES)
        pages = -(-len(x) // PAGE_TOKENS)
        shapes = [(pages, each) for each in self._blocks] + [(1, state_blocks)] * 3
        sizes = [a * b for a, b in shapes]
        numbers = (1 + torch.randperm(sum(sizes), dtype=torch.int32)).split(sizes)
        tables = [each.view(shape).numpy() for each, shape in zip(numbers, shapes, strict=True)]
        self.tables = PageTables(*tables[:3])
        self.spare_states = tables[3:]
        pool = torch.full((1 + sum(sizes), BLOCK_BYTES), 0xFF, dtype=torch.uint8)
        self.pool = pool.view(KV_DTYPES[graph.kv_format.dtype])
        room = Capacity(rows, 4, 1, 4, len(x), self._window, *self._blocks, state_blocks)
        self.runner = OpRunner(self.program, self.pool, room, open_device(device))
        self._reference = ReferenceRunner(self.program, self.pool)

    def _end_block(self, part):
        size_bytes = PAGE_TOKENS * self.program.kv_format.slice_bytes(part.width)
        return -(-(part.offset + size_bytes) // BLOCK_BYTES)

    def chunk(self, start, end, snapshots=None, **more):
        chunk = Chunk(np.zeros(end - start, np.int32), start, 0, self.tables, snapshots or {})
        return replace(chunk, **more)

    def _inputs(self, chunks):
        return torch.cat([self.x[each.position : each.end] for each in chunks])

    def run(self, *chunks):
        self.runner.begin(list(chunks))
        self.runner[self.given].copy_(self._inputs(chunks))
        self.runner[self.out].fill_(torch.nan)
        self.runner.run(*self.program.ops)
        return self.runner[self.out].cpu().clone()

    def by_reference(self, chunk, only=object):
        reference = self._reference
        reference._chunks = [chunk]
        reference._buffers = {}
        reference[self.given][:] = self._inputs([chunk])
        reference[self.out][:] = torch.nan
        for op in self.program.ops:
            if isinstance(op, only):
                reference._apply(op)
        return reference[self.out]

    def store_history(self, end):
        """The reference stores it, for both."""
        self.by_reference(self.chunk(0, end), only=ops.Store)
        self.runner.pool.view(torch.uint8).copy_(self.pool.view(torch.uint8))

    def has_the_references_pool(self):
        return self.runner.pool.cpu().view(torch.uint8).equal(self.pool.view(torch.uint8))

    def state(self, blocks=None):
        """The bytes of the recurrent state that the Triton kernels left in those blocks."""
        blocks = self.tables.recurrent if blocks is None else blocks
        return self.runner.pool.cpu().view(torch.uint8)[blocks[0]]


def new_graph(dtype):
    torch.manual_seed(0)
    return Graph(None, BLOCK_BYTES, KvFormat(dtype))


def latest_of(entries, rate):
    """For each token, the latest entry that it sees."""
    return entries[((torch.arange(len(entries) * rate) + 1) // rate - 1).clamp(min=0)]


def choosing(device, entries, top_k, dtype="bfloat16", rate=1, dim=12, heads=3, rows=4):
    """An indexer whose scores are exact in any format, and of so few values that many are equal."""
    graph = new_graph(dtype)
    given = ops.Buffer("given", dim + heads * dim + heads).view
    key, q, weights = given.split(dim, heads * dim, heads)
    part = graph.store(key, Entries(dim, rate))
    graph.add(ops.TopK(given.like("chosen", top_k), q, weights, part, key if rate > 1 else None))
    x = torch.randint(-1, 2, (entries * rate, given.width)).float()
    x[:, :dim] = latest_of(x[:entries, :dim], rate) * (448 if dtype == "fp8" else 127)
    return Sequence(device, graph, given, x, rows)


def attending(
    device, entries, dtype="bfloat16", rate=1, dim=24, values=None, top_k=0, window=0, heads=(0, 3)
):
    """Attention by a range of a model's 20 heads. With a window it has sinks. Each token chooses
    entries at random."""
    graph = new_graph(dtype)
    given = ops.Buffer("given", 22 * dim + top_k).view
    latest, recent, q, chosen = given.split(dim, dim, 20 * dim, top_k)
    x = torch.randn(entries * max(rate, 1), given.width).bfloat16().float()
    x[:, :dim] = latest_of(x[:entries, :dim], max(rate, 1))
    for position in range(len(x) if top_k else 0):
        numbers = torch.randperm((position + 1) // rate)[:top_k].sort().values
        x[position, chosen.start :] = torch.nan
        x[position, chosen.start : chosen.start + len(numbers)] = numbers
    first, end = heads
    op = ops.SparseAttention(
        given.like("mixed", (end - first) * (values or dim)),
        q.split(first * dim, (end - first) * dim)[1],
        dim**-0.5,
        graph.store(latest, Entries(dim, rate)) if rate else None,
        latest if rate > 1 else None,
        chosen if top_k else None,
        graph.store(recent, Entries(dim, window=window)) if window else None,
        ops.Vector(lambda: torch.arange(first, end) / 4 + 3) if window else None,
    )
    graph.add(op)
    return Sequence(device, graph, given, x, rows=128)


def compressing(device, tokens, rate, groups, dim=8):
    graph = new_graph("float32")
    given = ops.Buffer("given", 2 * groups * dim).view
    bias = torch.randn(rate * groups * dim)
    state = graph.state(1 + 3 * groups, dim, 128, noted_rows=2 * groups)
    values, gates = given.split(groups * dim, groups * dim)
    out = given.like("latest", dim)
    graph.add(ops.Compress(out, values, gates, ops.Vector(lambda: bias), rate, state))
    return Sequence(device, graph, given, 3 * torch.randn(tokens, given.width), tokens)


def check_choice(sequence):
    """Its last tokens choose as the reference does, and store the same bytes."""
    end = len(sequence.x)
    sequence.store_history(end - 2)
    chunk = sequence.chunk(end - 2, end)
    assert sequence.run(chunk).equal(sequence.by_reference(chunk))
    assert sequence.has_the_references_pool()


def check_ring(sequence):
    """Drafts of two tokens, of which the second is wrong, with the stored state far behind."""
    end = len(sequence.x)
    whole = sequence.run(sequence.chunk(0, end))
    state = sequence.state()
    stored_at = end - 7
    sequence.run(sequence.chunk(0, stored_at))
    for at in range(stored_at, end - 1):
        store_at = at if at + 2 - stored_at > 4 else stored_at
        right = sequence.x[at + 1].clone()
        sequence.x[at + 1] += 1
        found = sequence.run(sequence.chunk(at, at + 2, ring=Ring(0, stored_at, store_at)))
        sequence.x[at + 1] = right
        assert found[0].equal(whole[at])
        stored_at = store_at
    sequence.run(sequence.chunk(end - 1, end, ring=Ring(0, stored_at, end - 1)))
    sequence.run(sequence.chunk(end, end, ring=Ring(0, end - 1, end)))  # a flush
    assert sequence.state().equal(state)
