"""Builds of the kernels other than the one that this machine would serve with."""

import ctypes
import mmap
import struct
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from setup import DOT_PRODUCTS, FLAGS, SOURCES
from tests.support import models
from tests.support.products import products, random_product
from tests.support.rig import tokens
from warmturn.kernels import builtin
from warmturn.kernels.library import Library, libraries
from warmturn.kernels.native import NativeRunner
from warmturn.model.gguf.blocks import BLOCK_TYPES

# For each family that chooses experts or entries, the fields with which a token takes them all.
WITH_CHOICES = {
    "gpt_oss": {"num_experts_per_tok": 6},
    "kimi_linear": {"num_experts_per_tok": 6},
    "kimi_k3": {"num_experts_per_token": 6},
    "deepseek_v3": {"num_experts_per_tok": 12, "topk_group": 4},
    "deepseek_v4": {"num_experts_per_tok": 6, "index_topk": 100},
}
FAMILIES = ["qwen2", "qwen3", "gemma3", "granite", "all_three", *WITH_CHOICES]
ADDRESS_TAKEN = 2  # as in replay.c


def compile_library(folder, *compiler, level="-O3"):
    path = folder / "kernels.so"
    sources = sorted(SOURCES.glob("*.c"))
    subprocess.run(
        [*compiler, *FLAGS, level, "-shared", "-fPIC", *sources, "-lm", "-o", path], check=True
    )
    return path


@pytest.fixture
def check(monkeypatch, make_rig, folder_of):
    """Parity with transformers, and a hit that is bit-identical to a cold run."""

    def check(library, family):
        monkeypatch.setattr(builtin, "libraries", lambda: [library])
        # Some builds round activations to bfloat16, which alone moves these two oracles by 0.06.
        sensitive = {"kimi_k3": 0.2, "deepseek_v3": 0.1}
        rounded = sensitive.get(family, 0.05) if hasattr(library.functions, "has_pairs") else 0.05
        for dtype, tolerance in (("float32", 1e-3), ("bfloat16", rounded)):
            # Rounded KV can tip a close choice, so there a token takes them all.
            takes_all = dtype == "bfloat16" and family in WITH_CHOICES
            folder = folder_of(family, **WITH_CHOICES[family]) if takes_all else folder_of(family)
            oracle = models.load(folder)
            options = {"kernels": "native", "kv_cache_dtype": dtype, "device_cache": "2MiB"}
            warm = make_rig(folder, threads=3, max_num_batched_tokens=77, **options)
            hit = warm.run(warm.run(tokens(270), max_tokens=3).history + tokens(9), max_tokens=3)
            cold = make_rig(folder, max_num_seqs=400, **options).run(
                hit.prompt, max_tokens=3, score_prompt=True
            )
            assert hit.cached == 272
            assert hit.output.scores == cold.output.scores
            found = [score.logprob for score in cold.output.prompt_scores + cold.output.scores]
            errors = np.abs(found - models.oracle_logprobs(oracle, cold.history))
            assert errors.max() < tolerance
            assert errors.mean() < 0.015  # transformers' own bfloat16 gives 0.016 for V3.

    return check


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("library", libraries(), ids=lambda library: library.instruction_set)
def test_each_build_that_this_processor_runs(library, family, check):
    check(library, family)


@pytest.mark.slow
def test_the_widest_vectors_and_tiles_on_any_processor(tmp_path, check):
    """The shapes of the AVX-512 build, in whatever instructions the compiler has. To optimise those
    fully takes minutes, and no release has them."""
    path = compile_library(tmp_path, "cc", "-DLANES=16", "-DTILE_ROWS=8", "-Wno-psabi", level="-O1")
    for family in FAMILIES:
        check(Library(ctypes.CDLL(path), "wide"), family)


@pytest.mark.opt_in
def test_clang(tmp_path, check):
    path = compile_library(tmp_path, "clang", "-march=native")
    for family in FAMILIES:
        check(Library(ctypes.CDLL(path), "clang"), family)


@pytest.mark.opt_in
@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "clang --target=aarch64-linux-gnu"])
def test_arm64_under_qemu(compiler, tmp_path, monkeypatch, check, make_rig):
    emulated = emulator(tmp_path, compiler, *DOT_PRODUCTS)
    monkeypatch.setattr(builtin, "NativeRunner", emulated)
    for family in FAMILIES:
        check(libraries()[-1], family)  # the baseline build packs weights as arm64 does

    def run(kernels, **options):
        rig = make_rig("all_three", kernels=kernels, device_cache="2MiB", **options)
        return rig, rig.run(tokens(20) * 3, max_tokens=24, temperature=0, score_prompt=True).output

    ngram = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    (_, plain), (_, reference) = (run(k, quantization="int4") for k in ("native", "reference"))
    rig, drafted = run("native", quantization="int4", speculative_config=ngram, use_replayssm=True)
    pairs = zip(plain.prompt_scores, reference.prompt_scores, strict=True)
    assert np.median([abs(ours.logprob - theirs.logprob) for ours, theirs in pairs]) < 0.03
    assert rig.counters["drafts"]
    assert drafted.scores == plain.scores


@pytest.mark.opt_in
def test_arm64_gives_the_same_bits_with_and_without_dot_products(tmp_path):
    compiler = "aarch64-linux-gnu-gcc"
    plain = emulator(tmp_path / "plain", compiler, cpu="cortex-a72")
    dots = emulator(tmp_path / "dots", compiler, *DOT_PRODUCTS, cpu="neoverse-n1")
    listing = ["aarch64-linux-gnu-objdump", "-d", tmp_path / "dots/kernels.so"]
    assert b"sdot" in subprocess.check_output(listing)
    for kind in BLOCK_TYPES:
        codes, inputs = random_product(kind)
        batches = inputs.split([1, 2, len(inputs) - 3])
        found = products(libraries()[-1], codes, *batches, runner=dots)
        assert torch.equal(found, products(libraries()[-1], codes, inputs, runner=plain))
        exact = inputs @ codes.decode().T
        assert (found - exact).norm() < exact.norm() * 0.007


def emulator(folder, compiler, *flags, cpu="max"):
    """Builds the kernels for arm64, and returns a kind of runner that runs them under qemu."""
    folder.mkdir(exist_ok=True)
    library, driver = compile_library(folder, *compiler.split(), *flags), folder / "replay"
    source = Path(__file__).with_name("replay.c")
    subprocess.run([*compiler.split(), f"-I{SOURCES}", source, "-ldl", "-o", driver], check=True)
    command = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", driver, library]
    return partial(Emulated, [*command, str(int(bool(flags)))])


class Emulated(NativeRunner):
    """Has `replay.c` run each step."""

    def __init__(self, command, program, pool, capacity, **options):
        super().__init__(program, pool, capacity, **options)
        self.command, self.pool, self.threads = command, pool, options["threads"]
        self.ring_count = capacity.rings
        self.names = [f"op_{type(op).__name__.lower()}".encode() for op in program.ops]
        self.stop_team, self._c = self._c.stop_team, self

    def run(self, chunks):
        self.tables = [
            t
            for c in chunks
            for t in (c.tables.full, c.tables.window, c.tables.recurrent, *c.snapshots.values())
        ]
        return super().run(chunks)

    def run_step(self, *_):
        metadata = [self._program, self._chunks, self._tokens, self._output_rows, self._snapshots]
        pages = set()
        for start, size in map(extent, [*self._kept, *metadata, self._step, *self.tables]):
            if size and start != self._step.scratch:
                pages.update(range(start - start % mmap.PAGESIZE, start + size, mmap.PAGESIZE))
        results = [extent(each) for each in (self.pool, *self._buffers.values())]
        results.append((self._rings, self.ring_count * self._ring_bytes))
        data = [numbers(len(pages))]
        data += [numbers(at, mmap.PAGESIZE) + ctypes.string_at(at, mmap.PAGESIZE) for at in pages]
        data += [numbers(extent(self._program)[0], len(self.names), extent(self._step)[0])]
        data += [name.ljust(32, b"\0") for name in self.names]
        data += [numbers(self.threads, len(results)), *(numbers(*each) for each in results)]
        for _ in range(20):
            replay = subprocess.run(self.command, input=b"".join(data), stdout=subprocess.PIPE)
            if replay.returncode != ADDRESS_TAKEN:
                break
        replay.check_returncode()
        output = replay.stdout
        for start, size in results:
            ctypes.memmove(start, output[:size], size)
            output = output[size:]


def numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def extent(memory):
    if isinstance(memory, torch.Tensor):
        return memory.data_ptr(), memory.nbytes
    if isinstance(memory, np.ndarray):
        return memory.ctypes.data, memory.nbytes
    return ctypes.addressof(memory), ctypes.sizeof(memory)
