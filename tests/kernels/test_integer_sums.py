"""Products with integer codes are exact even where their sums are as large as they can be."""

import numpy as np
import pytest
import torch

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.coding import Codes, Scaling
from warmturn.kernels.library import libraries
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.step import Capacity, Chunk, PageTables
from warmturn.model.gguf.blocks import BLOCK_TYPES

COLUMNS = 256


@pytest.mark.parametrize("library", libraries(), ids=lambda each: each.instruction_set)
@pytest.mark.parametrize("kind", ["Q3_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K"])
def test_extreme_codes_times_extreme_activations(kind, library):
    coding = BLOCK_TYPES[kind].coding
    # All, none, and each half of every four columns, since a lane may sum its halves apart.
    patterns = torch.tensor([[1, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1]])
    patterns = patterns.repeat(1, COLUMNS // 4)
    blocks = COLUMNS // coding.block
    scales = torch.ones(4, blocks, 1 + (coding.scaling is Scaling.MINIMUM), dtype=torch.float16)
    factors = None
    if coding.scaling is Scaling.FACTORS:
        factors = torch.ones(4, blocks, coding.block // coding.group, dtype=torch.int8)
    codes = Codes(coding, (patterns * (2**coding.bits - 1)).to(torch.int8), scales, factors)
    inputs = patterns * 254.0 - 127

    x = ops.Buffer("x", COLUMNS).view
    y = x.like("y", 4)
    summary = ops.Buffer("summary", 2, per_output=True).view
    matmul = ops.Matmul(y, x, ops.Matrix(4, COLUMNS, lambda: iter([codes])))
    program = ops.Program((matmul,), summary, summary, 0, y, KvFormat("bfloat16"), x)
    pool = torch.zeros(1, 16, dtype=torch.bfloat16)
    runner = NativeRunner(program, pool, Capacity(4, 1), library=library, threads=1)
    no_pages = np.zeros((1, 0), np.int32)
    tables = PageTables(no_pages, no_pages, no_pages)
    runner.run([Chunk(np.zeros(4, np.int32), 0, 0, tables, {}, given=inputs.numpy())])
    assert runner.hidden()[:4].tolist() == (inputs @ codes.decode().T).tolist()
    runner.close()
