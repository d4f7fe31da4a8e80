"""How the native kernels share out attention, among requests and among threads, changes no bit."""

import numpy as np
import pytest
import torch

from tests.support.rig import tokens
from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.kv import KV_DTYPES
from warmturn.kernels.library import libraries
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.reference import ReferenceRunner
from warmturn.kernels.step import PAGE_TOKENS, Capacity, Chunk, PageTables

BLOCKS = 700


class Layer:
    """One layer of attention with one KV head, whose q, k and v are given."""

    def __init__(self, heads, dim, dtype="bfloat16", latent=False, window=0, first=0):
        kv_format = KvFormat.for_heads(dtype, [dim])
        self.given = ops.Buffer("given", (heads + 2) * dim).view
        q, k, v = self.given.split(heads * dim, dim, dim)
        mixed = q.like("mixed")
        summary = q.like("summary", 2)
        zeros = ops.Matrix(2, dim, lambda: iter([torch.zeros(2, dim)]))
        values = None if latent else v
        steps = (
            ops.Attention(mixed, q, k, values, 1, dim, dim**-0.5, window, 0, latent, first=first),
            ops.Matmul(summary, k, zeros),
        )
        self.program = ops.Program(steps, mixed, summary, 0, mixed, kv_format, self.given)
        block_bytes = PAGE_TOKENS * kv_format.size_bytes(dim if latent else 2 * dim)
        poison = torch.full((BLOCKS, block_bytes), 0xFF, dtype=torch.uint8)
        self.pool = poison.view(KV_DTYPES[dtype])
        self.rng = np.random.default_rng(0)
        self.free = self.rng.permutation(BLOCKS - 1).tolist()

    def chunk(self, pages, position, count):
        """The pages are extended to hold it."""
        while len(pages) * PAGE_TOKENS < position + count:
            pages.append(self.free.pop())
        table = np.array(pages, np.int32)[:, None]
        tables = PageTables(table, table, np.zeros((1, 0), np.int32))
        given = self.rng.normal(size=(count, self.given.width)).astype(np.float32)
        return Chunk(np.zeros(count, np.int32), position, 0, tables, {}, given=given)

    def run(self, steps, threads=1):
        """The outputs of all the steps' rows. With no threads, the reference kernels run them."""
        if threads:
            capacity = Capacity(max(sum(len(c.tokens) for c in step) for step in steps), 1)
            runner = NativeRunner(
                self.program, self.pool, capacity, library=libraries()[0], threads=threads
            )
        else:
            runner = ReferenceRunner(self.program, self.pool.clone())
        outputs = []
        for step in steps:
            runner.run(step)
            outputs.append(runner.hidden()[: sum(len(c.tokens) for c in step)].copy())
        runner.close()
        return np.concatenate(outputs)


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 1, "dim": 64},
        {"heads": 4, "dim": 40, "dtype": "float32", "first": 1},
        {"heads": 3, "dim": 24, "window": 300},
        {"heads": 2, "dim": 16, "window": 5, "dtype": "fp8"},
        {"heads": 7, "dim": 40, "dtype": "int8", "latent": True},
    ],
    ids=str,
)
def test_chunks_in_a_tree_of_prefixes_get_what_they_would_alone(shape):
    layer = Layer(**shape)
    sequences = []
    histories = []
    chunks = []
    for index in range(40):
        parent = sequences[layer.rng.integers(index)] if index % 13 else []
        pages = parent[: max(0, len(parent) - layer.rng.integers(4))]
        shared = len(pages) * PAGE_TOKENS
        own = int(layer.rng.integers(1, 120) if pages else layer.rng.integers(200, 700))
        histories.append([layer.chunk(pages, shared, own)])
        sequences.append(pages[: (shared + own) // PAGE_TOKENS])
        count = int(layer.rng.choice([1, 1, 1, 1, 2, 5, 37, 100]))
        chunks.append(layer.chunk(pages, shared + own, count))
    layer.run(histories)
    chunks = [chunks[index] for index in layer.rng.permutation(len(chunks))]

    alone = layer.run([[chunk] for chunk in chunks])
    np.testing.assert_allclose(alone, layer.run([chunks], threads=0), atol=1e-5, equal_nan=False)
    for threads in (1, 3, 64):
        assert np.array_equal(layer.run([chunks], threads), alone)


def test_spans_whose_partials_overflow_the_scratch_are_merged_in_waves():
    """Each of the 34 spans has 400 KB of partials, and two threads' scratch has room for 23."""
    layer = Layer(heads=96, dim=1024)
    layer.pool[:] = torch.randn(layer.pool.shape[1])
    layer.pool *= torch.linspace(0.5, 2, BLOCKS)[:, None]
    steps = [[layer.chunk([], 8500, 1), layer.chunk([], 300, 1)]]
    assert np.array_equal(layer.run(steps, threads=2), layer.run(steps))


def test_more_chunks_than_are_planned_together():
    layer = Layer(heads=2, dim=16)
    prefix = []
    layer.run([[layer.chunk(prefix, 0, 64)]])
    chunks = [layer.chunk(prefix.copy(), 64, 1) for _ in range(600)]
    assert np.array_equal(layer.run([chunks], 2), layer.run([[chunk] for chunk in chunks]))


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("family", ["llama", "all_three"])
def test_requests_on_one_prefix_decode_from_the_same_blocks(family, is_cached, make_rig):
    rig = make_rig(family, kernels="native", threads=2)
    if is_cached:
        rig.run(tokens(600), max_tokens=1)
    steps = []
    run = rig.kernels.run

    def recorded(chunks):
        steps.append([chunk.tables.full[: 600 // PAGE_TOKENS].tobytes() for chunk in chunks])
        return run(chunks)

    rig.kernels.run = recorded
    sent = [rig.submit(tokens(600) + tokens(5 + 9 * i, seed=i), max_tokens=12) for i in range(8)]
    rig.drain()
    together = [step for step in steps if len(step) == len(sent)]
    assert together
    assert all(len(set(step)) == 1 for step in together)
    cold = make_rig(family, kernels="native", enable_prefix_caching=False)
    for ticket in sent:
        assert ticket.output.scores == cold.run(ticket.prompt, max_tokens=12).output.scores


@pytest.mark.parametrize(("family", "quantization"), [("llama", "int4"), ("qwen3_5_moe", None)])
def test_a_model_gives_the_same_bits_on_64_threads(family, quantization, make_rig):
    def scores(threads):
        rig = make_rig(family, kernels="native", threads=threads, quantization=quantization)
        output = rig.run(tokens(600), max_tokens=3, score_prompt=True).output
        return output.prompt_scores + output.scores

    assert scores(64) == scores(1)
