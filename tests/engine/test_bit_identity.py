"""On the native kernels a token's logits depend only on the tokens before it."""

import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import seed as with_seed
from hypothesis import strategies as st

from tests.support import models, trees
from tests.support.rig import Rig, tokens


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"), models.in_dtypes("bfloat16", "float32", mostly_slow=True)
)
def test_random_trees_match_lone_cold_runs(family, kv_cache_dtype, make_rig, folder_of):
    shared = {"kernels": "native", "kv_cache_dtype": kv_cache_dtype}
    cold, cached = make_rig(family, enable_prefix_caching=False, **shared), []

    @with_seed(f"{family} {kv_cache_dtype}")
    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def check(rng):
        rig = Rig(folder_of(family), **shared, **trees.random_options(rng, cold.pool.geometry))
        try:
            sent = trees.grow_tree(rig, rng)
        finally:
            rig.close()
        trees.assert_same_as_cold(sent, cold)
        cached.extend(ticket.cached for ticket, _ in sent if ticket.output.report)

    check()
    assert any(cached)


@pytest.mark.parametrize("family", models.FAMILIES_MOSTLY_SLOW)
def test_random_trees_match_lone_cold_runs_through_lower_tiers(family, make_rig, tmp_path):
    cold, loaded = make_rig(family, kernels="native", enable_prefix_caching=False), 0
    for seed in range(6):
        rng, least_bytes = random.Random(seed), cold.pool.geometry.request_bytes(trees.LONGEST)
        options = trees.random_options(rng, cold.pool.geometry) | {"device_cache": least_bytes}
        options |= {
            "host_cache": 2 * least_bytes,
            "disk_dir": tmp_path,
            "disk_cache": 9 * least_bytes,
        }
        if family in ("gemma3", "gemma4", "gpt_oss", "mistral", "step3p7"):
            options["window_offload"] = ["auto", "store", "rebuild"][seed % 3]
        rig = make_rig(family, kernels="native", **options)
        trees.assert_same_as_cold(trees.grow_tree(rig, random.Random(seed // 2), 20), cold)
        loaded += sum(tier.loaded_bytes.total() for tier in rig.offload.tiers)
        assert not any(tier.faults["damaged"] for tier in rig.offload.tiers)
        rig.close()
    assert loaded


@pytest.mark.parametrize("family", ["llama", "all_three", "granite"])
def test_preemption_changes_nothing(family, make_rig):
    cold = make_rig(family, kernels="native", enable_prefix_caching=False)
    rig = make_rig(family, kernels="native", device_cache=2 * cold.pool.geometry.request_bytes(130))
    options = {"max_tokens": 200, "temperature": 1, "seed": 1}
    sent = [(rig.submit(tokens(20, seed), **options), options) for seed in range(4)]
    rig.drain()
    assert rig.counters["preemptions"] > 0
    assert rig.counters["recomputed_after_preemption"] > 0
    assert all(len(ticket.reply) == 200 for ticket, _ in sent)
    trees.assert_same_as_cold(sent, cold)


@pytest.mark.parametrize("window", [None, 300])
def test_long_contexts_do_not_depend_on_how_attention_is_shared_out(window, tmp_path, make_rig):
    family = ("gemma3", {"sliding_window": window}) if window else ("llama", {})
    folder = models.save(models.make_model(family[0], **family[1]), tmp_path)
    runs = [
        make_rig(folder, kernels="native", threads=threads, max_num_batched_tokens=chunk)
        .run(tokens(1100), score_prompt=True)
        .output
        for threads, chunk in [(1, 512), (2, 1), (5, 7), (3, 61)]
    ]
    assert all(
        (run.prompt_scores, run.scores) == (runs[0].prompt_scores, runs[0].scores) for run in runs
    )


@pytest.mark.parametrize("family", ["gemma3", "granite", "all_three"])
def test_reference_kernels_stay_within_tolerance_and_say_so(family, make_rig):
    shared, rng = {"kernels": "reference", "kv_cache_dtype": "float32"}, random.Random(1)
    cold = make_rig(family, enable_prefix_caching=False, **shared)
    options = trees.random_options(rng, cold.pool.geometry) | {"threads": 1}
    sent = trees.grow_tree(make_rig(family, **shared, **options), rng)
    trees.assert_same_as_cold(sent, cold, exact=False)
    finished = [ticket for ticket, _ in sent if ticket.output.report]
    assert {(ticket.cached > 0, ticket.report["exact"]) for ticket in finished} == {
        (False, True),
        (True, False),
    }


@pytest.mark.parametrize("kv_cache_dtype", ["bfloat16", "int8"])
def test_token_that_is_not_finite_spoils_no_earlier_tokens_state(
    kv_cache_dtype, tmp_path, make_rig
):
    model = models.make_model("qwen2")
    model.get_input_embeddings().weight.data[7] = torch.nan
    options = {"kernels": "native", "kv_cache_dtype": kv_cache_dtype}
    rig = make_rig(models.save(model, tmp_path), **options)
    prefix = list(range(10, 20))
    failed = rig.submit([*prefix, 7, 8])
    rig.drain()
    assert "not finite" in str(failed.error)
    fork = rig.run([*prefix, 9])
    assert fork.cached == len(prefix)
    assert fork.output.scores == rig.run([*prefix, 9], salt="cold").output.scores
