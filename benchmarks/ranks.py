"""What ranks cost on this machine, what they send, and an estimate from that for 8 GPUs.

    python -m benchmarks.ranks                       # times 1, 2 and 4 ranks, in turn
    python -m benchmarks.ranks --configs FILE ...    # counts for 8 ranks, from config.json files

docs/benchmarks.md gives the method.
"""

import argparse
import logging
import shutil
import statistics
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks import models
from warmturn.check.driver import Driver, new_salt
from warmturn.engine.options import EngineOptions
from warmturn.engine.startup import load
from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import buffer_shapes
from warmturn.kernels.step import PAGE_TOKENS, Capacity
from warmturn.model.config import read_config
from warmturn.model.decoder import record
from warmturn.model.weights import Weights
from warmturn.pool.pages import Geometry
from warmturn.ranks.exchanges import Broadcast, Gather, Merge
from warmturn.ranks.sharding import shard
from warmturn.request import Prompt, Request, Sampling

PROMPT_TOKENS = 512  # One step.
REPLY_TOKENS = 33

# What the estimate assumes. None of it has been measured.
GPUS = 8
MEMORY_BYTES_PER_S = 4e12  # Most of an H200's 4.8 TB/s. Each weight is taken to be one byte.
MULTIPLY_ADDS_PER_S = 250e12  # Half of its peak in bfloat16.
LINK_BYTES_PER_S = 360e9  # Most of NVLink's 450 GB/s into one GPU.
COLLECTIVE_S = 40e-6  # For each: a graph's launch, two copies and NCCL's call, all from Python.
STEP_TOKENS = 4096
CONTEXT_TOKENS = 32_768


def time_ranks(folder, sizes, rounds):
    """All counts of ranks are loaded at once, have the same threads in all, and take turns."""
    with ExitStack() as stack:
        drivers = {}
        for size in sizes:
            options = EngineOptions(device="cpu", device_cache="256MiB", tensor_parallel_size=size)
            loaded = stack.enter_context(closing(load(str(folder), options)))
            drivers[size] = stack.enter_context(closing(Driver(loaded)))
        ratios = defaultdict(list)
        for seed in range(rounds + 1):  # The first warms up.
            runs = {size: generate(each, seed, REPLY_TOKENS) for size, each in drivers.items()}
            for size, run in runs.items():
                if run.output.scores != runs[1].output.scores:
                    raise SystemExit(f"{size} ranks gave other log-probabilities than one")
                for kind, seconds in seconds_of(run).items() if seed else ():
                    ratios[size, kind].append(seconds / seconds_of(runs[1])[kind])
        one = seconds_of(runs[1])
        print(
            f"{folder.name}, 1 rank: prefill {PROMPT_TOKENS / one['prefill']:,.0f} tokens/s, "
            f"decode {1 / one['decode']:.1f} tokens/s"
        )
        for size in sizes[1:]:
            for kind, sent in sent_in_steps(drivers[size]).items():
                found = ratios[size, kind]
                print(
                    f"{folder.name}, {size} ranks, a step of {kind}: "
                    f"{statistics.median(found):.2f} times as long "
                    f"({min(found):.2f} to {max(found):.2f}); "
                    f"{sent['collectives']} collectives, {sent['activation_bytes']:,} bytes"
                )


def generate(driver, seed, reply_tokens):
    ids = np.random.default_rng(seed).integers(1000, 30000, PROMPT_TOKENS).tolist()
    sampling = Sampling(max_tokens=reply_tokens, temperature=0, ignore_eos=True, logprobs=0)
    return driver.run(Request(Prompt(ids), sampling, new_salt()))


def seconds_of(run):
    decode_s = (run.total_s - run.first_token_s) / (REPLY_TOKENS - 1)
    return {"prefill": run.first_token_s, "decode": decode_s}


def sent_in_steps(driver):
    """By the server's own counters, for one step of each kind."""

    def sent(reply_tokens):
        before = driver.loaded.ranks.status()
        generate(driver, 0, reply_tokens)
        after = driver.loaded.ranks.status()
        return Counter(
            {key: after[key] - before[key] for key in ("collectives", "activation_bytes")}
        )

    prefill = sent(1)
    return {"prefill": prefill, "decode": sent(2) - prefill}


def rows_of(view, tokens):
    """In a step of one sequence."""
    return (1 if view.buffer.per_output else tokens) * view.buffer.copies


def received_bytes(program, tokens):
    """The activations that one rank receives in a step, in the dtypes that they have on a GPU."""
    buffers = buffer_shapes(program, Capacity(tokens, 1))
    total = 0
    for op in program.ops:
        if isinstance(op, Gather | Merge):
            width = op.width if isinstance(op, Gather) else 2 * op.x.width // GPUS
            total += (GPUS - 1) * rows_of(op.x, tokens) * width * buffers[op.x.buffer].itemsize
    return total


def multiply_adds(program, tokens):
    """Of a step's products. For one token, it is also the number of weights that are read."""
    products = (op for op in program.ops if isinstance(op, ops.Matmul))
    return sum(rows_of(op.x, tokens) * op.weight.rows * op.weight.columns for op in products)


def broadcast_bytes(program, tokens):
    """The KV that is broadcast in a step of a sequence of that length."""
    broadcasts = (op for op in program.ops if isinstance(op, Broadcast))
    return sum(op.size_bytes * (op.window or tokens) // PAGE_TOKENS for op in broadcasts)


def count_and_estimate(path):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(path, Path(folder) / "config.json")
        config = read_config(Path(folder))
    recording = record(config.decoder, Weights(), config.tied, "bfloat16")
    whole = Geometry(recording.layout, recording.block_bytes, recording.recurrent_used)
    plain, split = (shard(recording, whole, GPUS, each) for each in (False, True))
    program = plain.programs[0]
    collectives = sum(isinstance(op, Gather | Merge) for op in program.ops)
    whole_bytes = sum(each.size_bytes for each in recording.program.operands(ops.Matrix))
    layers = len(recording.layers)
    kv_plain, kv_split = (
        each.geometry.layout.full_bytes_per_token / whole.layout.full_bytes_per_token
        for each in (plain, split)
    )
    sent_kv_bytes = broadcast_bytes(split.programs[0], CONTEXT_TOKENS)
    print(
        f"{path.stem}, counted for one of {GPUS} ranks: "
        f"{max(plain.matrix_bytes) / whole_bytes:.1%} of the matrices; "
        f"{collectives} collectives a step ({collectives / layers:.1f} a layer); "
        f"it receives {received_bytes(program, 1) / 1e6:.1f} MB in a decode and "
        f"{received_bytes(program, STEP_TOKENS) / 1e9:.1f} GB in a prefill of {STEP_TOKENS:,}\n"
        f"  full KV: {kv_plain:.1%}, or {kv_split:.1%} with --layer-split, which broadcasts "
        f"{sent_kv_bytes / 1e9:.2f} GB a step at {CONTEXT_TOKENS:,} tokens"
    )
    for kind, tokens, rate in (
        ("decode", 1, MEMORY_BYTES_PER_S),
        ("prefill", STEP_TOKENS, MULTIPLY_ADDS_PER_S),
    ):
        products_s = multiply_adds(program, tokens) / rate
        sending_s = collectives * COLLECTIVE_S + received_bytes(program, tokens) / LINK_BYTES_PER_S
        print(
            f"  ESTIMATE, a step of {kind}: {products_s * 1e3:.1f} ms of products and "
            f"{sending_s * 1e3:.1f} ms of collectives"
        )
    print(f"  ESTIMATE, broadcasts: {sent_kv_bytes / LINK_BYTES_PER_S * 1e3:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=["bench-delta", "bench-1b"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4], help="beside one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--configs", nargs="+", type=Path, help="count for these, and time nothing")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for path in options.configs or ():
        count_and_estimate(path)
    for name in () if options.configs else options.models:
        options.work.mkdir(parents=True, exist_ok=True)
        time_ranks(models.prepare(name, options.work), [1, *options.ranks], options.rounds)


if __name__ == "__main__":
    main()
