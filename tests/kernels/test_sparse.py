"""The native ops of sparse attention, against the reference, in any step and on any threads."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.kv import KV_DTYPES
from warmturn.kernels.library import libraries
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.reference import ReferenceRunner
from warmturn.kernels.step import PAGE_TOKENS, Capacity, Chunk, PageTables
from warmturn.model.graph import Entries, Graph
from warmturn.model.weights import Weights

BLOCK_BYTES = 11 * PAGE_TOKENS  # so that entries cross from block to block
PAGE_BLOCKS = 40


def start_graph(dtype, *widths):
    """A graph, and views of those widths that each step is given."""
    graph = Graph(Weights(), BLOCK_BYTES, KvFormat(dtype))
    graph.given = ops.Buffer("given", sum(widths)).view
    return graph, *graph.given.split(*widths)


def run(graph, out, given, cuts, threads):
    """The rows of `out`, from steps that end at the cuts. With no threads, the reference runs."""
    summary = out.like("summary", 2)
    zeros = ops.Matrix(2, graph.given.width, lambda: iter([torch.zeros(2, graph.given.width)]))
    steps = (*graph.ops, ops.Matmul(summary, graph.given, zeros))
    program = ops.Program(steps, out, summary, 0, out, graph.kv_format, graph.given)
    pages = -(-len(given) // PAGE_TOKENS)
    blocks = np.random.default_rng(0).permutation(2 * pages * PAGE_BLOCKS).astype(np.int32)
    tables = PageTables(*blocks.reshape(2, pages, PAGE_BLOCKS), np.zeros((1, 0), np.int32))
    pool = torch.full((len(blocks) + 1, BLOCK_BYTES), 0xFF, dtype=torch.uint8)
    pool = pool.view(KV_DTYPES[graph.kv_format.dtype])
    if threads:
        capacity = Capacity(len(given), 1)
        runner = NativeRunner(program, pool, capacity, library=libraries()[0], threads=threads)
    else:
        runner = ReferenceRunner(program, pool)
    rows = []
    for start, end in pairwise([0, *cuts, len(given)]):
        tokens = np.zeros(end - start, np.int32)
        runner.run([Chunk(tokens, start, 0, tables, {}, given=given[start:end])])
        rows.append(runner.hidden()[: end - start].copy())
    runner.close()
    return np.concatenate(rows), pool.view(torch.uint8)


@pytest.mark.parametrize("top_k", [1, 100, 1500])
@pytest.mark.parametrize(("heads", "first"), [(1, 0), (37, 0), (2, 1)])
def test_top_k_takes_the_best_and_of_equal_scores_the_earliest(heads, first, top_k):
    """Small whole numbers make every sum exact, and most scores equal to some other."""
    dim, length = 6, 3300
    graph, q, weights, key = start_graph("bfloat16", heads * dim, heads, dim)
    chosen = q.like("chosen", top_k)
    graph.add(ops.TopK(chosen, q, weights, graph.store(key, Entries(dim, first=first)), None))
    given = np.random.default_rng(1).integers(-2, 3, (length, graph.given.width)).astype(np.float32)
    keys = given[:, -dim:]
    rows = [0, top_k - 1, top_k, top_k + 1, 2000, length - 4, length - 3, length - 2, length - 1]
    # The last steps are short, so each of their rows is cut into ranges.
    for threads in (1, 3):
        found, _ = run(graph, chosen, given, [length - 4, length - 3, length - 1], threads)
        for row in rows:
            seen = keys[min(first, row) : row + 1]
            products = given[row, : q.width].reshape(heads, dim) @ seen.T
            scores = given[row, q.width : -dim] @ np.maximum(products, 0)
            best = sorted(range(len(seen)), key=lambda at, scores=scores: (-scores[at], at))[:top_k]
            assert found[row, : len(best)].tolist() == sorted(best)


@pytest.mark.parametrize("dtype", KV_DTYPES)
@pytest.mark.parametrize(("rate", "top_k"), [(1, 130), (3, 20), (4, 0), (50, 0)])
def test_attention_equals_the_reference_and_does_not_depend_on_the_step(rate, top_k, dtype):
    heads, dim, index_dim = 21, 37, 5
    graph, q, latest, recent, index_q, weights, key = start_graph(
        dtype, heads * dim, dim, dim, 32 * index_dim, 32, index_dim
    )
    chosen = q.like("chosen", top_k) if top_k else None
    own_key, own_entry = (key, latest) if rate > 1 else (None, None)
    if chosen:
        keys = graph.store(key, Entries(index_dim, rate))
        graph.add(ops.TopK(chosen, index_q, weights, keys, own_key))
    part = graph.store(latest, Entries(dim, rate))
    window = graph.store(recent, Entries(dim, window=110))
    sinks = ops.Vector(lambda: torch.linspace(-2, 6, heads))
    out = q.like("mixed", heads * (dim - 4))
    graph.add(ops.SparseAttention(out, q, 0.3, part, own_entry, chosen, window, sinks))
    given = np.random.default_rng(2).normal(size=(230, graph.given.width)).astype(np.float32)

    expected, expected_pool = run(graph, out, given, [61], threads=0)
    whole, pool = run(graph, out, given, [], threads=1)
    assert np.abs(whole - expected).max() < 1e-4
    assert torch.equal(pool, expected_pool)
    pieces, _ = run(graph, out, given, [1, 2, 33, 99, 100, 101, 227, 229], threads=3)
    assert np.array_equal(pieces, whole)


def test_a_heads_result_does_not_depend_on_the_heads_beside_it():
    dim = 24
    graph, q, entry = start_graph("float32", 40 * dim, dim)
    part = graph.store(entry, Entries(dim))
    out = q.like("mixed", 2 * q.width)
    together, first, rest = out.split(q.width, 3 * dim, 37 * dim)
    for to, own in zip((together, first, rest), (q, *q.split(3 * dim, 37 * dim)), strict=True):
        graph.add(ops.SparseAttention(to, own, 0.3, part))
    given = np.random.default_rng(3).normal(size=(120, graph.given.width)).astype(np.float32)
    found, _ = run(graph, out, given, [119], threads=2)
    assert np.array_equal(*np.split(found, 2, axis=1))
