"""Runs single ops on the Triton kernels, and makes quantised weights of every form."""

from dataclasses import replace

import numpy as np
import torch

from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.coding import INT4, INT8, Codes, Coding, Scaling
from warmturn.kernels.gpu import lowering, metadata
from warmturn.kernels.gpu.backend import open_device
from warmturn.kernels.gpu.buffers import is_precise
from warmturn.kernels.gpu.runner import buckets
from warmturn.kernels.gpu.weights import pack
from warmturn.kernels.kv import KV_DTYPES
from warmturn.kernels.reference import ReferenceRunner
from warmturn.kernels.step import PAGE_TOKENS, Capacity, Chunk, PageTables
from warmturn.model.formats.fp4 import LEVELS, MXFP4
from warmturn.model.gguf.blocks import BLOCK_TYPES

NO_PAGES = np.zeros((1, 0), np.int32)
NO_TABLES = PageTables(NO_PAGES, NO_PAGES, NO_PAGES)
LONG = 540  # More than two spans.
_NVFP4 = Coding("", 4, LEVELS, group=16, block=64, scale_dtype=torch.float32)
CODINGS = {name: each.coding for name, each in BLOCK_TYPES.items()} | {
    "int4": INT4,
    "int8": INT8,
    "mxfp4": MXFP4,
    "fp8": Coding("", 8, is_float=True, block=128, scale_dtype=torch.float32),
    "nvfp4": replace(_NVFP4, scaling=Scaling.E4M3),
    "nvfp4 with a divisor": replace(_NVFP4, scaling=Scaling.E4M3_OVER_SCALE),
    "awq": Coding("", 4, zero=8, block=128, scale_dtype=torch.float16, scaling=Scaling.ZERO_POINT),
}


def random_codes(coding, rows, columns, is_reordered=False):
    """Any codes, scales and factors that are finite."""

    def random_bytes(*shape, is_fp8):
        drawn = torch.randint(-128, 128, shape, dtype=torch.int8)
        return torch.where(drawn & 127 == 127, 0, drawn) if is_fp8 else drawn

    blocks = -(-columns // coding.block)
    codes = random_bytes(rows, blocks * coding.block, is_fp8=coding.is_float)
    scaling = coding.scaling
    has_second = scaling.name in ("MINIMUM", "ZERO_POINT", "FACTOR_PAIRS", "FACTOR_NIBBLES")
    scales = (torch.rand(rows, blocks, 1 + has_second) + 0.5).to(coding.scale_dtype)
    factors = None
    if scaling >= Scaling.FACTORS:
        count = coding.block // coding.group * (2 if scaling is Scaling.FACTOR_PAIRS else 1)
        factors = random_bytes(rows, blocks, count, is_fp8=scaling >= Scaling.E4M3)
    order = torch.randperm(codes.shape[1], dtype=torch.int32) if is_reordered else None
    codes = codes if coding.bits == 8 else codes & (1 << coding.bits) - 1
    return Codes(coding, codes, scales, factors, order)


class OpRunner:
    """Launches a program's ops one at a time, with no graph, so that a test can look between."""

    def __init__(self, program, pool, capacity, device):
        self.device = device
        where = device.torch_device
        matrices = {
            each: pack(each, where, is_precise(program)) for each in program.operands(ops.Matrix)
        }
        self.pool = pool.view(torch.uint8).to(where, copy=True).view(pool.dtype)
        self.context = lowering.make_context(program, self.pool, capacity, device, matrices)
        self._buckets = buckets(capacity)

    def begin(self, chunks, splits=True):
        context = self.context
        host = np.zeros(len(context.step.data), np.int32)
        metadata.describe(chunks, context.bucket.window, len(context.partials) * splits, host)
        context.step.data.copy_(torch.from_numpy(host))
        self._counts = [sum(len(c.tokens) for c in chunks), sum(c.outputs for c in chunks)]
        bucket = next(each for each in self._buckets if each.rows >= self._counts[0])
        self.context = replace(context, bucket=bucket)
        self.device.compute.launch(lowering.first_launch(self.context))

    def run(self, *program_ops):
        for _, launches in lowering.lower(program_ops, self.context):
            for launch in launches:
                self.device.compute.launch(launch)

    def __getitem__(self, view):
        rows = self._counts[view.buffer.per_output] * view.buffer.copies
        return self.context.buffers[view.buffer][:rows, view.start : view.start + view.width]


def program_of(program_ops, given, kv_dtype="float32", head_dim=16):
    out = program_ops[-1].out if hasattr(program_ops[-1], "out") else given
    kv_format = KvFormat.for_heads(kv_dtype, [head_dim])
    return ops.Program(tuple(program_ops), out, out, 0, given, kv_format, given)


def plain_step(program, device, x, position=0, token_ids=None):
    """Runs a program without state, and returns its last view."""
    runner = OpRunner(program, torch.zeros(1, 16), Capacity(len(x), 1), open_device(device))
    token_ids = np.zeros(len(x), np.int32) if token_ids is None else token_ids
    runner.begin([Chunk(token_ids, position, 0, NO_TABLES, {})])
    if program.given.buffer in runner.context.buffers:
        runner[program.given].copy_(x)
    runner.run(*program.ops)
    return runner[program.logits].cpu()


def check_product_in_each_tile(device, coding=None):
    torch.manual_seed(0)
    weights = random_codes(CODINGS[coding], 130, 512) if coding else torch.randn(130, 512)
    x = ops.Buffer("x", 512).view
    matrix = ops.Matrix(130, 512, lambda: iter([weights]))
    program = program_of([ops.Matmul(x.like("y", 130), x, matrix)], x, "bfloat16")
    inputs = torch.randn(200, 512)
    whole = plain_step(program, device, inputs)
    for rows in (slice(199, 200), slice(3, 19), slice(101, 171)):
        assert plain_step(program, device, inputs[rows]).equal(whole[rows])


class Attending:
    """One attention op on a sequence whose q, k and v are random, and whose pages are shuffled."""

    def __init__(self, device, heads=1, kv_heads=1, dim=24, dtype="bfloat16", **flags):
        torch.manual_seed(0)
        latent = flags.get("latent", False)
        window = flags.pop("window", 0)
        self.given = ops.Buffer("given", (heads + 2 * kv_heads) * dim).view
        q, k, v = self.given.split(heads * dim, kv_heads * dim, kv_heads * dim)
        if flags.pop("sinks", False):
            flags["sinks"] = ops.Vector(lambda: torch.arange(heads) + 4.0)
        how = (kv_heads, dim, dim**-0.5, window, 0)
        self.op = ops.Attention(q.like("mixed"), q, k, None if latent else v, *how, **flags)
        self.program = program_of([self.op], self.given, dtype, dim)
        self.x = torch.randn(LONG, self.given.width).bfloat16().float()
        blocks = kv_heads * (1 if latent else 2)  # A block holds one piece.
        pages = -(-LONG // PAGE_TOKENS)
        table = 1 + torch.randperm(pages * blocks, dtype=torch.int32).view(pages, blocks).numpy()
        self.tables = PageTables(*((NO_PAGES, table) if window else (table, NO_PAGES)), NO_PAGES)
        size = (1 + table.size, PAGE_TOKENS * self.program.kv_format.size_bytes(dim))
        self.pool = torch.full(size, 0xFF, dtype=torch.uint8).view(KV_DTYPES[dtype])
        sizes = {"full_blocks": 0 if window else blocks, "window_blocks": blocks if window else 0}
        room = Capacity(LONG, 2, context=LONG, window=window, **sizes)
        self.runner = OpRunner(self.program, self.pool, room, open_device(device))

    def chunk(self, start, end):
        given = self.x[start:end].numpy()
        return Chunk(np.zeros(end - start, np.int32), start, 0, self.tables, {}, given=given)

    def run(self, *ranges, splits=True):
        self.runner.begin([self.chunk(*each) for each in ranges], splits)
        self.runner[self.given].copy_(torch.cat([self.x[slice(*each)] for each in ranges]))
        self.runner[self.op.out].fill_(torch.nan)
        self.runner.run(self.op)
        return self.runner[self.op.out].cpu().clone()

    def by_reference(self, start, end):
        reference = ReferenceRunner(self.program, self.pool)
        reference._chunks = [self.chunk(start, end)]
        reference[self.given][:] = self.x[start:end]
        reference._apply(self.op)
        return reference[self.op.out]


def check_attention_over_spans(attending):
    """The reference stores the history. The rest is computed in one chunk, and then again."""
    start = 490
    attending.by_reference(0, start)
    attending.runner.pool.view(torch.uint8).copy_(attending.pool.view(torch.uint8))
    whole = attending.run((start, LONG))
    torch.testing.assert_close(whole, attending.by_reference(start, LONG), atol=0.01, rtol=0)
    for ranges in [[(LONG - 1, LONG)], [(495, 496), (505, 530)]]:
        expected = torch.cat([whole[first - start : end - start] for first, end in ranges])
        assert attending.run(*ranges).equal(expected)
    assert attending.run((512, 513), splits=False).equal(whole[512 - start][None])
