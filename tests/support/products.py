"""Runs one product with quantised weights on the native kernels."""

from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import torch

from tests.support.gguf_files import random_tensor
from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.step import Capacity, Chunk, PageTables
from warmturn.model.gguf.blocks import BLOCK_TYPES

COLUMNS = 256


def products(library, codes, *batches, threads=1, runner=NativeRunner):
    """The product of the weights with each batch of inputs."""
    x = ops.Buffer("x", COLUMNS).view
    y = x.like("y", len(codes))
    summary = ops.Buffer("summary", 2, per_output=True).view
    matmul = ops.Matmul(y, x, ops.Matrix(len(codes), COLUMNS, lambda: iter([codes])))
    program = ops.Program((matmul,), summary, summary, 0, y, KvFormat("bfloat16"), x)
    pool = torch.zeros(1, 16, dtype=torch.bfloat16)
    capacity = Capacity(max(map(len, batches)), 1)
    no_pages = np.zeros((1, 0), np.int32)
    tables = PageTables(no_pages, no_pages, no_pages)
    results = []
    with closing(runner(program, pool, capacity, library=library, threads=threads)) as kernels:
        for inputs in batches:
            tokens = np.zeros(len(inputs), np.int32)
            kernels.run([Chunk(tokens, 0, 0, tables, {}, given=inputs.numpy())])
            results.append(torch.tensor(kernels.hidden()[: len(inputs)]))
    return torch.cat(results)


def random_product(kind, terms=1):
    """Weights of one of GGUF's types, and inputs. Neither fills a whole number of tiles."""
    rng = np.random.default_rng(0)
    blocks = random_tensor((300, COLUMNS), gguf.GGMLQuantizationType[kind], rng)
    codes = BLOCK_TYPES[kind].read(torch.tensor(blocks))
    codes = replace(codes, coding=replace(codes.coding, terms=terms))
    return codes, torch.tensor(rng.standard_normal((107, COLUMNS), np.float32))
