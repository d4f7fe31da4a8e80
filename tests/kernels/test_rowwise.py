"""Rows that are wide enough for the native kernels to cut them into strips."""

import numpy as np
import pytest
import torch

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.library import libraries
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.step import Capacity, Chunk, PageTables

WIDTH = 5001
GIVEN = ops.Buffer("given", 2 * WIDTH).view
X, GATE = GIVEN.split(WIDTH, WIDTH)
LOGITS = ops.Buffer("logits", WIDTH, per_output=True).view
SUMMARY = LOGITS.like("summary", 2)


def run(given, *steps):
    """Runs those ops, and then takes x as the logits."""
    zeros = ops.Matrix(2, WIDTH, lambda: iter([torch.zeros(2, WIDTH)]))
    steps += (ops.Matmul(X.like("unused", 2), X, zeros), ops.Select(LOGITS, X))
    steps += (ops.LogSumExp(SUMMARY, LOGITS, 0.0),)
    program = ops.Program(steps, LOGITS, SUMMARY, 0, X, KvFormat.for_heads("float32", [8]), GIVEN)
    rows = len(given)
    runner = NativeRunner(
        program, torch.zeros(1, 1), Capacity(rows, rows), library=libraries()[0], threads=3
    )
    tables = PageTables(*[np.zeros((1, 0), np.int32)] * 3)
    logits = runner.run([Chunk(np.zeros(rows, np.int32), 0, rows, tables, {}, given=given)])
    runner.close()
    return logits


@pytest.fixture
def given():
    return np.random.default_rng(0).normal(size=(6, 2 * WIDTH)).astype(np.float32)


def test_log_total_and_first_best_token_are_found_across_strips(given):
    given[1, [3000, 3001, 4500]] = 50
    given[2, WIDTH - 1] = 200
    given[3, :4200] = -np.inf
    given[4, :2100] = -np.inf
    given[4, 7] = np.nan
    given[5] = np.nan
    logits = run(given)
    expected = torch.from_numpy(given[:, :WIDTH]).double().logsumexp(1)
    np.testing.assert_allclose(logits.log_totals, expected, rtol=2e-7)
    assert logits.best[:4].tolist() == given[:4, :WIDTH].argmax(1).tolist()
    assert logits.best.max() < WIDTH


@pytest.mark.parametrize("gates", [1, 3, 1667, WIDTH])
def test_each_gate_covers_its_own_columns_across_strips(gates, given):
    logits = run(given, ops.Gate(X, GATE.split(gates)[0], ops.Activation.IDENTITY))
    factors = given[:, WIDTH : WIDTH + gates].repeat(WIDTH // gates, 1)
    assert np.array_equal(logits.values, given[:, :WIDTH] * factors)
