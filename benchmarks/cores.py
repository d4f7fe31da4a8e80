"""Simulates how evenly the native kernels' steps split over 8 to 64 cores.

Real steps are planned for that many threads, and each task is run and timed on one. The tasks are
then dealt out as `csrc/team.c` would deal them. The simulation leaves out the cost of barriers,
and the cores' competition for memory bandwidth.
"""

import argparse
import ctypes
import heapq
import itertools
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.random_weights import load_random, quantising_quickly
from setup import FLAGS, SOURCES, VARIANTS
from warmturn.cache.layout import StateClass
from warmturn.engine.options import EngineOptions
from warmturn.kernels import builtin
from warmturn.kernels.library import Library, libraries
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.step import PAGE_TOKENS, Chunk, PageTables

CORES = (8, 16, 32, 64)
DEPTH = 4096
# Each step's chunks, as (position, tokens). The chunks at DEPTH share a prefix of that length.
STEPS = {
    "decode": [(128, 1)],
    "decode 8": [(128, 1)] * 8,
    "deep decode": [(DEPTH, 1)],
    "deep decode 8": [(DEPTH, 1)] * 8,
    "prefill 512": [(0, 512)],
    "deep prefill 256": [(DEPTH, 256)],
    "deep decode, prefill 32": [(DEPTH, 1), (0, 32)],
}
# A few layers of each shape. The vocabulary is cut in the same ratio, so that it keeps its share.
MODELS = {
    "SmolLM2-1.7B": {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "vocab_size": 4096,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
    },
    "SmolLM3-3B": {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "vocab_size": 7168,
        "intermediate_size": 11008,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "hybrid": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "vocab_size": 24576,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 32,  # of Qwen3.5's 256, to save memory and time
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}
REAL_LAYERS = {"SmolLM2-1.7B": 24, "SmolLM3-3B": 36, "hybrid": 40}
# These ops run once whatever the number of layers, so their times are scaled down like the layers.
ONCE_A_STEP = ("Embed", "Angles", "Select")
COMMON = {"hidden_size": 2048, "max_position_embeddings": 2 * DEPTH, "tie_word_embeddings": True}


def build_library(folder):
    """The kernels for this processor, with `timed_team.c` in the place of `team.c`."""
    variant = libraries()[0].instruction_set
    compiler = ["cc", *FLAGS, *VARIANTS.get(variant, []), "-fPIC", f"-I{SOURCES}"]
    sources = [path for path in SOURCES.glob("*.c") if path.name != "team.c"]
    sources.append(Path(__file__).with_name("timed_team.c"))

    def compile_one(source):
        subprocess.run([*compiler, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor() as threads:
        objects = list(threads.map(compile_one, sources))
    subprocess.run([*compiler, "-shared", *objects, "-lm", "-o", folder / "timed.so"], check=True)
    functions = ctypes.CDLL(folder / "timed.so")
    functions.run_step = functions.run_timed_step
    return Library(functions, variant)


class TimedRunner(NativeRunner):
    """Runs steps on the library from `build_library`."""

    def __init__(self, program, pool, capacity, **options):
        super().__init__(program, pool, capacity, **options | {"threads": max(CORES)})
        self.kinds = [type(op).__name__ for op in program.ops]
        self.pool = pool
        self.filling = torch.randn(pool.shape[1], dtype=pool.dtype)
        pool[:] = self.filling

    def real_ns(self, chunks, repeats):
        """The least time that a step takes on two real threads."""
        ctypes.c_int64.in_dll(self._c, "claimed_members").value = 0
        times = []
        for _ in range(repeats):
            start = time.perf_counter_ns()
            self.run(chunks)
            times.append(time.perf_counter_ns() - start)
        return min(times)

    def jobs(self, chunks, cores, repeats):
        """For each job, its kind of op and its tasks' least times, in nanoseconds.

        A job is one call of `team_run`. The serial work between calls counts as a job of one task.
        """
        ctypes.c_int64.in_dll(self._c, "claimed_members").value = cores
        logs = []
        for _ in range(repeats):
            for chunk in chunks:  # Another recurrent state would choose other experts.
                self.pool[chunk.tables.recurrent.ravel().tolist()] = self.filling
            self.run(chunks)
            count = ctypes.c_int64.in_dll(self._c, "entry_count").value
            entries = (ctypes.c_int64 * 3 * count).in_dll(self._c, "entries")
            logs.append(np.array(entries))
        jobs = []
        for (op, _), tasks in itertools.groupby(np.min(logs, 0).tolist(), lambda each: each[:2]):
            jobs.append((self.kinds[op], [ns for _, _, ns in tasks]))
        return jobs


def makespan(tasks, cores):
    """The time until the last task ends.

    Each core starts on a contiguous share of the tasks, and then takes from the next cores' shares.
    """
    bounds = [len(tasks) * core // cores for core in range(cores + 1)]
    shares = [tasks[start:end][::-1] for start, end in itertools.pairwise(bounds)]
    free_at = [(0, core) for core in range(cores)]
    for _ in tasks:
        now, core = free_at[0]
        share = shares[core] or next(filter(None, shares[core:] + shares[:core]))
        heapq.heapreplace(free_at, (now + share.pop(), core))
    return max(free_at)[0]


def make_chunks(lengths, geometry, vocab_size):
    """Chunks of random tokens, over whatever the pool holds."""
    rng = np.random.default_rng(0)
    blocks = itertools.count()

    def pages(count, state_class):
        width = geometry.page_blocks(state_class)
        return np.fromiter(blocks, np.int32, count * width).reshape(count, width)

    prefix = pages(DEPTH // PAGE_TOKENS, StateClass.FULL)
    chunks = []
    for position, count in lengths:
        shared = prefix if position == DEPTH else prefix[:0]
        own = pages((position + count) // PAGE_TOKENS + 1 - len(shared), StateClass.FULL)
        tables = PageTables(
            np.concatenate([shared, own]),
            pages(1, StateClass.WINDOW),
            pages(1, StateClass.RECURRENT),
        )
        chunks.append(
            Chunk(rng.integers(vocab_size, size=count, dtype=np.int32), position, 1, tables, {})
        )
    return chunks


def report(name, runner, chunks, layers_share):
    """Prints a row for the step, and for each kind of op that takes 1% of it on the most cores."""
    repeats = 2 if sum(len(chunk.tokens) for chunk in chunks) > 100 else 4
    work = defaultdict(lambda: np.zeros(len(CORES)))
    spans = defaultdict(lambda: np.zeros(len(CORES)))
    serial = defaultdict(lambda: np.zeros(len(CORES)))
    for column, cores in enumerate(CORES):
        for kind, tasks in runner.jobs(chunks, cores, repeats):
            weight = layers_share if kind in ONCE_A_STEP else 1
            span = weight * makespan(tasks, cores)
            for key in (name, kind):
                work[key][column] += weight * sum(tasks)
                spans[key][column] += span
                serial[key][column] += span * (len(tasks) == 1)
    real_ns = runner.real_ns(chunks, repeats)
    for key in sorted(work, key=lambda key: -work[key][0]):
        if spans[key][-1] < 0.01 * spans[name][-1]:
            continue
        cells = [key if key == name else f"- {key}", f"{work[key][0] / work[name][0]:.1%}"]
        cells += [f"{each:.0%}" for each in work[key] / spans[key] / CORES]
        cells += [f"{serial[key][0] / whole:.2%}" for whole in (work[name][0], real_ns)]
        print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    arguments = parser.parse_args()
    options = EngineOptions(
        device="cpu", kernels="native", quantization="int4", device_cache="256MiB", max_num_seqs=8
    )
    print("Simulated. Under a number of cores is the share of their time for which they are busy.")
    header = ["Step, op", "Work", *map(str, CORES), "Serial, of work", "Of a real 2-thread step"]
    with tempfile.TemporaryDirectory() as temporary:
        library = build_library(Path(temporary))
        for model in arguments.models:
            (folder := Path(temporary, model)).mkdir()
            settings = COMMON | MODELS[model]
            with (
                patch.multiple(builtin, libraries=lambda: [library], NativeRunner=TimedRunner),
                quantising_quickly(),
            ):
                loaded = load_random(settings, folder, options)
            cache, _, runner = loaded.parts
            print(f"\n{model}, int4\n\n|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
            for name in arguments.steps:
                chunks = make_chunks(STEPS[name], cache.pool.geometry, settings["vocab_size"])
                report(name, runner, chunks, settings["num_hidden_layers"] / REAL_LAYERS[model])
            loaded.close()


if __name__ == "__main__":
    main()
