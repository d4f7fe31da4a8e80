"""KV in `int8` and `fp8`: how it is rounded, and that every path to a hit keeps its bits."""

import random

import numpy as np
import pytest
import torch

from tests.support import trees
from tests.support.rig import tokens
from warmturn import LLM, SetupError
from warmturn.cache.kv_format import KvFormat
from warmturn.kernels import ops
from warmturn.kernels.kv import KV_DTYPES, KvPieces
from warmturn.kernels.library import libraries
from warmturn.kernels.native import NativeRunner
from warmturn.kernels.reference import ReferenceRunner
from warmturn.kernels.step import PAGE_TOKENS, Capacity, Chunk, PageTables
from warmturn.plan.sizing import planned_dtype, read_sizing

DTYPES = ["int8", "fp8"]
# Full KV beside a window and recurrent state; heads of two sizes, with shared KV; a latent.
FAMILIES = ["all_three", "gemma4", "kimi_linear"]
DIM = 40
PAGES = 9  # which is more than one of the native kernels' spans


def attend(x, dtype, latent, library=None):
    """Runs one head of attention, whose q, k and v are the columns of x. Returns its output and the
    pool."""
    kv_format = KvFormat.for_heads(dtype, [DIM])
    given = ops.Buffer("given", 3 * DIM).view
    q, k, v = given.split(DIM, DIM, DIM)
    mixed = given.like("mixed", DIM)
    summary = given.like("summary", 2)
    zeros = ops.Matrix(2, DIM, lambda: iter([torch.zeros(2, DIM)]))
    steps = (
        ops.Attention(mixed, q, k, None if latent else v, 1, DIM, 0.1, 0, 0, latent),
        ops.Matmul(summary, q, zeros),
    )
    program = ops.Program(steps, mixed, summary, 0, mixed, kv_format, given)
    block_bytes = PAGE_TOKENS * kv_format.size_bytes(DIM if latent else 2 * DIM)
    pool = torch.full((PAGES + 1, block_bytes), 0xFF, dtype=torch.uint8).view(KV_DTYPES[dtype])
    if library:
        runner = NativeRunner(program, pool, Capacity(len(x), 1), library=library, threads=1)
    else:
        runner = ReferenceRunner(program, pool)
    unused = np.zeros((1, 0), np.int32)
    tables = PageTables(np.arange(PAGES, dtype=np.int32)[:, None], unused, unused)
    runner.run([Chunk(np.zeros(len(x), np.int32), 0, 0, tables, {}, given=x)])
    output = runner.hidden().copy()
    runner.close()
    return output, pool


def inputs():
    """Values of many sizes, with a token of zeros and one whose values all lie between codes."""
    rng = np.random.default_rng(0)
    shape = (PAGES * PAGE_TOKENS - 5, 3 * DIM)
    x = (rng.normal(size=shape) * 2.0 ** rng.integers(-16, 2, shape)).astype(np.float32)
    x[3] = 0
    x[4, DIM:] = np.tile(np.r_[127, np.arange(DIM - 1) - 20.5], 2) / 64
    x[5, DIM:] = np.tile(np.r_[448, (np.arange(DIM - 1) - 20.5) / 512], 2) / 64
    return x


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", libraries(), ids=lambda library: library.instruction_set)
def test_native_kernels_store_the_reference_bytes_and_attend_alike(library, dtype, latent):
    output, pool = attend(inputs(), dtype, latent, library)
    expected, expected_pool = attend(inputs(), dtype, latent)
    assert torch.equal(pool.view(torch.uint8), expected_pool.view(torch.uint8))
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "error"), [("int8", 1 / 250), ("fp8", 1 / 27)])
def test_stored_keys_are_within_half_a_step(dtype, error):
    x = inputs()
    _, pool = attend(x, dtype, latent=False)
    positions = torch.arange(len(x))
    places = (positions // PAGE_TOKENS, 0 * positions, positions % PAGE_TOKENS)
    stored = KvPieces(pool, KvFormat(dtype, DIM), DIM, are_keys=True).read(places).numpy()
    keys = x[:, DIM : 2 * DIM]
    assert (np.abs(stored - keys) <= error * np.abs(keys).max(1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_models_stay_close_to_float32_on_both_kernels(family, dtype, make_rig):
    def logprobs(kernels, dtype):
        rig = make_rig(family, kernels=kernels, kv_cache_dtype=dtype, device_cache="2MiB")
        scores = rig.run(tokens(100), max_tokens=1, score_prompt=True).output.prompt_scores
        return np.array([score.logprob for score in scores])

    exact = logprobs("native", "float32")

    def error(kernels, dtype):
        return np.median(np.abs(logprobs(kernels, dtype) - exact))

    # With any KV but float32, some builds also round activations to bfloat16.
    rounding = error("native", "bfloat16") if hasattr(libraries()[0].functions, "has_pairs") else 0
    limit = {"int8": 0.03, "fp8": 0.15}[dtype]
    assert 0 < error("native", dtype) < limit + rounding
    assert 0 < error("reference", dtype) < limit


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_trees_match_cold_runs_through_lower_tiers(
    family, dtype, make_rig, tmp_path, monkeypatch
):
    monkeypatch.setattr("warmturn.offload.cost.ALLOWANCE_S", 30.0)  # so that it prefers to load
    shared = {"kernels": "native", "kv_cache_dtype": dtype}
    cold = make_rig(family, enable_prefix_caching=False, **shared)
    least_bytes = cold.pool.geometry.request_bytes(trees.LONGEST)
    prompt = tokens(150)
    for seed in range(2):  # The second is a restart, which finds the prompt on disk.
        options = trees.random_options(random.Random(seed), cold.pool.geometry)
        options |= {"device_cache": 2 * least_bytes, "host_cache": 2 * least_bytes}
        if family == "gemma4":
            options["window_offload"] = ["store", "rebuild"][seed]
        rig = make_rig(family, disk_dir=tmp_path, **shared, **options)
        rig.settle()
        ticket = rig.run(prompt)
        assert ticket.report["reused"] == ({"disk": 149} if seed else {})
        assert ticket.output.scores == cold.run(prompt).output.scores
        trees.assert_same_as_cold(trees.grow_tree(rig, random.Random(seed + 2), 8), cold)
        rig.close()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_planner_counts_the_servers_bytes(family, dtype, make_rig, folder_of):
    served = make_rig(family, kv_cache_dtype=dtype).pool.geometry.layout
    planned = read_sizing(str(folder_of(family)), planned_dtype(dtype)).layout
    assert planned.full_bytes_per_token == served.full_bytes_per_token
    assert planned.window_bytes_per_token == served.window_bytes_per_token


@pytest.mark.parametrize("dtype", DTYPES)
def test_pool_holds_nearly_twice_the_tokens(dtype, make_rig, folder_of):
    folder = folder_of("qwen3", head_dim=64)
    plain = make_rig(folder).loaded.limits.pool_tokens
    assert make_rig(folder, kv_cache_dtype=dtype).loaded.limits.pool_tokens > 1.9 * plain


def test_unknown_dtype_is_refused_with_the_choices(make_rig):
    with pytest.raises(SetupError, match="auto, bfloat16, float32, int8, fp8, not 'int4'"):
        make_rig("llama", kv_cache_dtype="int4")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_latent_in_int8_gets_a_warning(dtype, folder_of, caplog):
    with LLM(folder_of("kimi_linear"), kv_cache_dtype=dtype, device_cache="8MiB"):
        assert ("shares one scale" in caplog.text) == (dtype == "int8")
