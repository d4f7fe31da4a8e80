"""Compiles a model's kernels for a GPU that is not there, and prints what the compiler made.

It is a program of its own, because Triton either compiles or interprets in one process. Its
arguments are an architecture and a JSON list of cases, each a folder, a KV dtype and a coding.
If the folder has a DFlash head in `head`, that is compiled instead of the model.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.gpu import CODINGS, random_codes
from warmturn.engine.budget import capacity
from warmturn.engine.models import spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.engine.speculation.dflash import DFlashHead
from warmturn.kernels import ops
from warmturn.kernels.gpu import blocks, lowering, sampling
from warmturn.kernels.gpu.buffers import is_precise
from warmturn.kernels.gpu.device import Target
from warmturn.kernels.gpu.runner import buckets
from warmturn.kernels.gpu.weights import pack
from warmturn.kernels.kv import KV_DTYPES
from warmturn.model.checkpoint import open_source
from warmturn.model.config import read_config
from warmturn.model.decoder import record
from warmturn.model.weights import Weights

# From NVIDIA's and AMD's tables of each architecture's limits.
SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64, "gfx950": 160}
STEP_ROWS = (1, 64, 1024, 8192)  # These reach each size of tile, with experts and without.
META = torch.device("meta")
# The family of a matrix instruction and its depth, but not how many rows and columns it has.
MATRIX_INSTRUCTIONS = (
    r"(wgmma)\.mma_async\S*?m\d+n\d+(k\d+)\.f32\.bf16",
    r"(mma\.sync)\S*?m\d+n\d+(k\d+)\S*\.f32\.bf16",
    r"(tcgen05)\.mma\S*?kind::(f16)",
    r"(v_mfma)_f32_(\d+x\d+x\d+)_bf16",
)


def use_target(architecture):
    if architecture.startswith("sm_"):
        found = GPUTarget("cuda", int(architecture[3:]), 32)
    else:
        found = GPUTarget("hip", architecture, 64)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: found,
    )
    triton.runtime.driver.set_active(driver)
    return Target(architecture, SHARED_KIB[architecture] << 10)


def head_of(model, source, kv_dtype):
    head = DFlashHead(source, model.config)
    tapped = record(model.config.decoder, Weights(), model.config.tied, kv_dtype, head.taps)
    recording = head.record(Weights(), False, tapped)
    return replace(model, recording=recording, head=head, head_of=model)


def context_of(folder, kv_dtype, coding, target):
    """A model's program and its context, whose tensors have no memory."""
    options = EngineOptions(
        kv_cache_dtype=kv_dtype, max_num_batched_tokens=8192, use_replayssm=True
    )
    model = spec_from_config(open_source(folder), read_config(Path(folder), None), options)
    if Path(folder, "head").exists():
        model = head_of(model, open_source(f"{folder}/head"), kv_dtype)
    program = model.recording.program
    for vector in program.operands(ops.Vector):
        vars(vector)["read"] = lambda: torch.empty(1)
    matrices = {}
    for matrix in program.operands(ops.Matrix):
        first_row = torch.empty(1, matrix.columns, dtype=torch.bfloat16)
        if coding:
            first_row = random_codes(CODINGS[coding], 1, matrix.columns, coding == "awq")
        matrices[matrix] = pack(
            replace(matrix, read=[first_row].__iter__), META, is_precise(program)
        )
    pool = torch.empty(1 << 20, model.geometry.block_bytes, dtype=torch.uint8, device=META)
    device = SimpleNamespace(torch_device=META, target=target)
    room = capacity(model, options, 1 << 17)
    return program, lowering.make_context(
        program, pool.view(KV_DTYPES[kv_dtype]), room, device, matrices
    )


def spilled_bytes(kernel):
    if "cubin" not in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe(kernel):
    assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    ir = kernel.asm["ttgir"]
    instructions = {
        " ".join(each) for form in MATRIX_INSTRUCTIONS for each in re.findall(form, assembly)
    }
    return {
        "name": kernel.name,
        "spilled_bytes": spilled_bytes(kernel),
        "shared_bytes": kernel.metadata.shared,
        "instructions": sorted(instructions),
        # How many neighbours along the sum a thread holds decides which go into one instruction.
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", ir))),
        "float_reductions": len(re.findall(r"\^bb0\(%\S+ f32", ir)),
        "may_fuse": bool(re.search(r"\b(contract|reassoc|fmuladd)\b", kernel.asm["llir"])),
    }


def main(architecture, cases):
    """`variants` has, for each op and each of its kernels, the forms that the kernel takes over all
    sizes of step."""
    target = use_target(architecture)
    kernels = {}
    variants = set()
    for folder, kv_dtype, coding in json.loads(cases):
        program, context = context_of(folder, kv_dtype, coding, target)
        by_launch = defaultdict(set)
        for bucket in (each for each in buckets(context.bucket) if each.rows in STEP_ROWS):
            own = replace(context, bucket=bucket)
            lowered = (launches for _, launches in lowering.lower(program.ops, own))
            sampled = sampling.allocate(program.logits.width, bucket.outputs, META)
            moves = blocks.example_launches(context.pool[0].nbytes)
            last = sampling.launch(program, own, sampled)
            groups = ([lowering.first_launch(own)], *lowered, [last], *([each] for each in moves))
            for number, launch in ((n, each) for n, group in enumerate(groups) for each in group):
                options = launch.options(target)
                kernel = launch.kernel.warmup(**launch.arguments, **options, grid=launch.grid)
                if kernel.hash not in kernels:
                    case = {
                        "case": f"{Path(folder).name} {kv_dtype} {coding}",
                        "is_precise": context.is_precise,
                    }
                    kernels[kernel.hash] = describe(kernel) | case
                by_launch[number, kernel.name].add(kernel.hash)
        variants |= {tuple(sorted(each)) for each in by_launch.values()}
    found = {"kernels": kernels, "variants": list(variants), "shared_bytes": target.shared_bytes}
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
