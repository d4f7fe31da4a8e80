"""Any number of ranks gives the bits of one. The ranks are real processes."""

import random

import numpy as np
import pytest

from tests.support import heads, models, mtp, trees
from tests.support.gguf_files import write_llama
from tests.support.quantisers import save_quantised
from tests.support.rig import tokens
from warmturn.engine import startup
from warmturn.model.checkpoint import open_source
from warmturn.ranks.shared_memory import MESSAGE_BYTES

# Dense, experts with windows and sinks, two recurrences, a latent, and two sparse attentions.
KINDS = ("llama", "gpt_oss", "all_three", "granite", "deepseek_v3", "glm5", "deepseek_v4")
# Of the others, these have ranks in a later test.
TESTED_BELOW = ("gemma3", "gemma4", "qwen2", "qwen3_5", "qwen3_5_moe")
OTHERS = [each for each in models.FAMILIES if each not in KINDS + TESTED_BELOW]
TWO = {"tensor_parallel_size": 2}
FOUR = {"tensor_parallel_size": 4}
SPLIT = {"layer_split": True}


def converse(rig):
    """Two prompts in one batch, and then a next turn and a fork that resume inside pages."""
    first, other = (rig.submit(tokens(n), max_tokens=3, score_prompt=True) for n in (70, 9))
    rig.drain()
    turn = rig.run(first.history + tokens(5), max_tokens=2)
    fork = rig.run(first.prompt[:45] + tokens(3), max_tokens=2, temperature=1, seed=1)
    assert turn.cached >= 70
    rig.close()
    return [(each.output.prompt_scores, each.output.scores) for each in (first, other, turn, fork)]


def assert_same(make_rig, model, *ranks, **shared):
    expected = converse(make_rig(model, kernels="native", **shared))
    for each in ranks:
        assert converse(make_rig(model, kernels="native", **shared, **each)) == expected, each


@pytest.mark.parametrize("family", KINDS)
def test_one_two_and_four_ranks_give_the_same_bits(family, make_rig):
    assert_same(make_rig, family, TWO, FOUR)


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_every_other_family_does_too(family, make_rig):
    assert_same(make_rig, family, TWO)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm5", "deepseek_v4", "gemma4"])
def test_layer_split_changes_no_bit(family, make_rig):
    assert_same(make_rig, family, FOUR | SPLIT)


@pytest.mark.parametrize("family", ["all_three", "glm5"])
def test_ranks_need_not_divide_the_heads(family, make_rig):
    assert_same(make_rig, family, {"tensor_parallel_size": 3})


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", {"quantization": "int4", "kv_cache_dtype": "int8"}),
        ("glm5", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
    ],
)
def test_quantised_while_loading(family, options, make_rig):
    assert_same(make_rig, family, FOUR | SPLIT, **options)


@pytest.mark.parametrize("name", ["fp8", "w4a16 with zero points", "gptq with act order", "gguf"])
def test_quantised_checkpoints(name, make_rig, tmp_path):
    """Three ranks cut a matrix inside the blocks of rows that share scales, or a packed word."""
    if name == "gguf":
        kinds = {"attn_q": "Q4_K", "attn_v": "Q6_K"}
        path = tmp_path / "model.gguf"
        write_llama(path, lambda key: kinds.get(key.split(".")[-1], "Q8_0"))
    else:
        model = models.make_model("qwen2", hidden_size=128, intermediate_size=256, head_dim=32)
        path, _ = save_quantised(model, name, tmp_path)
    assert_same(make_rig, path, {"tensor_parallel_size": 3})


def test_every_rank_reads_the_files_that_rank_0_found(make_rig, folder_of, monkeypatch):
    """A name on the hub can come to mean a newer commit while rank 0 is downloading."""
    found = open_source(str(folder_of("llama")))
    monkeypatch.setattr(startup, "open_source", lambda *_: found)
    assert_same(make_rig, folder_of("llama", rms_norm_eps=0.1), TWO)


def test_messages_that_are_too_large_for_shared_memory_go_through_gloo(make_rig, folder_of):
    folder = folder_of("llama", hidden_size=1024, num_hidden_layers=1)
    assert MESSAGE_BYTES < 300 * 1024 // 4 * 4
    one, four = (
        make_rig(folder, kernels="native", **ranks).run(tokens(300), 1).output.scores
        for ranks in ({}, FOUR)
    )
    assert four == one


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("all_three", TWO | {"use_replayssm": True}),
        ("gemma3", FOUR | SPLIT | {"window_offload": "rebuild"}),
        ("deepseek_v4", TWO | SPLIT),
    ],
)
def test_random_trees_through_a_small_pool_and_a_tier(family, options, make_rig):
    cold = make_rig(family, kernels="native", enable_prefix_caching=False)
    probe = make_rig(family, kernels="native", **options)
    least_bytes = probe.pool.geometry.request_bytes(trees.LONGEST)
    probe.close()
    rig = make_rig(family, kernels="native", device_cache=least_bytes, host_cache="8MiB", **options)
    trees.assert_same_as_cold(trees.grow_tree(rig, random.Random(1), 16, replies=(1, 4, 9)), cold)
    assert rig.tier("host").loaded_bytes.total()


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_speculation(method, make_rig, tmp_path):
    mtp.save_with_head(tmp_path)
    config = {"method": method, "adaptive": False}
    config |= {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": str(tmp_path)}}.get(
        method, {}
    )
    rig = make_rig(tmp_path, kernels="native", speculative_config=config, **TWO)
    sent = trees.grow_tree(rig, random.Random(0), 5, replies=(4, 12))
    trees.assert_same_as_cold(sent, make_rig(tmp_path, kernels="native"))
    assert rig.counters["drafted_tokens"] > 0


def test_a_head_drafts_as_on_one_rank(make_rig, tmp_path):
    """The second turn rereads a token, whose window KV is on another rank."""
    config = {"model": str(heads.save_head(tmp_path, "eagle3")), "adaptive": False}
    found = []
    for ranks in ({}, TWO | {"layer_split": True}):
        rig = heads.watched(make_rig("gemma3", speculative_config=config, **ranks))
        prompt = rig.run(tokens(60), 5).history + tokens(9)
        ticket, drafts = heads.drafted(rig, prompt, max_tokens=6)
        found.append((ticket.cached, ticket.output.scores, drafts))
    assert found[0] == found[1]


def test_reference_kernels_stay_within_tolerance(make_rig):
    shared = {"kernels": "reference", "kv_cache_dtype": "float32"}
    one, two = (
        make_rig("kimi_linear", **shared, **ranks).run(tokens(40), 3, score_prompt=True).output
        for ranks in ({}, TWO)
    )
    found, expected = ([s.logprob for s in each.prompt_scores + each.scores] for each in (two, one))
    assert np.abs(np.subtract(found, expected)).max() < 1e-4


@pytest.mark.slow
def test_triton_kernels_in_their_interpreter(make_rig, folder_of):
    """They sample on each rank, and run ahead on tokens that the host has yet to see."""
    pytest.importorskip("triton", minversion="3.6")
    folder = folder_of("llama", num_hidden_layers=1, num_key_value_heads=1)
    shared = {"kernels": "triton", "max_num_batched_tokens": 8, "max_num_seqs": 2}
    one, two = (
        make_rig(folder, **shared, **ranks).run(tokens(6), 3, temperature=1, seed=2).output.scores
        for ranks in ({}, TWO | SPLIT)
    )
    assert two == one
