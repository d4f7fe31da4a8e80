"""On the Triton kernels, turns, forks and restores give the bits of lone cold runs.

The interpreter is slow, so its trees are small. A GPU gets those of the native kernels' tests.
"""

import inspect
import random

import pytest

pytest.importorskip("triton")

import triton

from tests.support import models, mtp, trees
from tests.support.gpu import Attending, check_attention_over_spans, check_product_in_each_tile
from tests.support.gpu_sparse import check_choice, check_ring, choosing, compressing
from tests.support.rig import tokens
from warmturn.cache.checkpoint import Rank
from warmturn.kernels.gpu import attention, compress, matmul, recurrent, topk
from warmturn.request import Prompt

SMALL_TREE = {"requests": 8, "new_tokens": (2, 9, 42), "replies": (1, 3), "longest": 60}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}


def on_triton(make_rig, model, **options):
    return make_rig(model, kernels="triton", max_num_seqs=4, max_model_len=512, **options)


def hits(sent):
    return sum(ticket.cached > 0 for ticket, _ in sent if ticket.output.report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "numerics", "warm"),
    [
        ("all_three", {}, {}),
        ("kimi_linear", {"kv_cache_dtype": "fp8"}, {"use_replayssm": True}),
        ("granite", {"kv_cache_dtype": "float32"}, {"speculative_config": NGRAM}),
        ("gpt_oss", {"quantization": "int4"}, {"window_offload": "store"}),
    ],
)
def test_random_trees_match_lone_cold_runs(family, numerics, warm, make_rig, device, tmp_path):
    """Each tree grows twice, and the second server has only the first one's disk."""
    cold = on_triton(make_rig, family, enable_prefix_caching=False, **numerics)
    sizes = SMALL_TREE if device == "cpu" else {}
    room_bytes = 3 * cold.pool.geometry.request_bytes(sizes.get("longest", trees.LONGEST))
    options = numerics | warm | {"device_cache": room_bytes, "disk_dir": tmp_path}
    first = on_triton(make_rig, family, max_num_batched_tokens=31, **options)
    sent = trees.grow_tree(first, random.Random(7), **sizes)
    for seed in range(8, 12):  # The tree's shape depends on how fast the disk's threads are.
        if hits(sent) < 4:
            sent += trees.grow_tree(first, random.Random(seed), **sizes)
    first.close()
    second = on_triton(make_rig, family, **options)
    second.offload.note_prefill(1000, 1000)  # so that loading beats recomputing on any device
    ticket, sampling = max(sent, key=lambda each: len(each[0].history))
    restored = second.run([*ticket.history, 7], **sampling)
    assert restored.report["reused"].get("disk")
    assert hits(sent) >= 4
    assert all(ticket.report["exact"] for ticket, _ in sent if ticket.output.report)
    trees.assert_same_as_cold([*sent, (restored, sampling)], cold)


@pytest.mark.slow
def test_mtp_head_changes_no_bit(make_rig, tmp_path):
    mtp.save_with_head(tmp_path)
    config = {"method": "mtp", "adaptive": False, "num_speculative_tokens": 2}
    rig = on_triton(make_rig, tmp_path, speculative_config=config)
    options = {"max_tokens": 4}
    sent = [(rig.run(tokens(6), **options), options)]
    assert rig.counters["drafted_tokens"]
    trees.assert_same_as_cold(sent, on_triton(make_rig, tmp_path, enable_prefix_caching=False))


def check_fork_with_a_ring(make_rig, device):
    """A fork resumes from a checkpoint in mid-chunk, and then decodes with its state lagging. It is
    in float32, since rounding to bfloat16 would hide most differences in the last bit."""
    rig = on_triton(make_rig, "all_three", kv_cache_dtype="float32", use_replayssm=True)
    rig.run(Prompt(tokens(9), {5: Rank.MESSAGE}), max_tokens=1)
    options = {"max_tokens": 4, "logprobs": 20}
    fork = rig.run([*tokens(9)[:5], 3, 4], **options)
    if fork.cached != 5:
        raise RuntimeError("the fork did not resume at the checkpoint")
    cold = on_triton(make_rig, "all_three", kv_cache_dtype="float32", enable_prefix_caching=False)
    trees.assert_same_as_cold([(fork, options)], cold)


def check_attention(make_rig, device):
    check_attention_over_spans(Attending(device))


def check_product(make_rig, device):
    check_product_in_each_tile(device)


def check_ties(make_rig, device):
    check_choice(choosing(device, 150, top_k=5))


def check_compressor(make_rig, device):
    check_ring(compressing(device, 12, rate=4, groups=2))


@pytest.mark.slow
def test_fork_within_a_compressed_group_matches_a_cold_run(make_rig, tmp_path):
    """The fork is past the top-k and the window, and its decodes cross the end of the group."""
    layers = {"num_hidden_layers": 1, "layer_types": [models.CSA], "mlp_layer_types": ["moe"]}
    model = models.make_model("deepseek_v4", **layers, index_topk=2, sliding_window=8)
    folder = models.save(model, tmp_path)
    rig = on_triton(make_rig, folder, kv_cache_dtype="fp8", use_replayssm=True)
    rig.run(Prompt(tokens(15), {14: Rank.MESSAGE}), max_tokens=1)
    options = {"max_tokens": 3, "logprobs": 20}
    fork = rig.run([*tokens(15)[:14], 3], **options)
    assert fork.cached == 14
    cold = on_triton(make_rig, folder, kv_cache_dtype="fp8", enable_prefix_caching=False)
    trees.assert_same_as_cold([(fork, options)], cold)


def test_fork_from_mid_chunk_matches_a_cold_run(make_rig, device):
    check_fork_with_a_ring(make_rig, device)


PLANTED = {
    "a prefill that does not close its spans": (
        check_attention,
        (attention, "_over_keys", "(tile + 1) % (SPAN // BLOCK_K) == 0", "tile < 0"),
    ),
    "values that are masked only by page": (
        check_attention,
        (attention, "_over_keys", "is_value = has_token", "is_value = has_page"),
    ),
    "a small tile that adds in another order": (
        check_product,
        (matmul, "matmul", "range(0, weight.columns, DEPTH)", "range(*ORDER[TOKENS == 16])"),
    ),
    "a snapshot of the convolution one token early": (
        check_fork_with_a_ring,
        (recurrent, "conv", "tl.load(saves + 2 * save) -", "tl.load(saves + 2 * save) - 1 -"),
    ),
    "a ring that rounds otherwise than the token did": (
        check_fork_with_a_ring,
        (recurrent, "scan", "_written(matrix * kept, key, ", "(matrix * kept + key * "),
    ),
    "ties that go to the later entry": (
        check_ties,
        (topk, "_keep", "tl.cumsum(is_tie, 0)", "tl.cumsum(is_tie, 0, reverse=True)"),
    ),
    "a compressor that does not note its first draft": (
        check_compressor,
        (compress, "_walk", "token >= first_noted", "token > first_noted"),
    ),
}


@pytest.mark.slow
@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("bug", PLANTED)
def test_planted_bug_is_caught(bug, make_rig, device, monkeypatch, tmp_path):
    check, (module, name, right, wrong) = PLANTED[bug]
    source = inspect.getsource(getattr(module, name).fn)
    assert source.count(right) == 1
    path = tmp_path / "planted.py"
    path.write_text(source.replace(right, wrong))
    monkeypatch.setattr(module, "ORDER", [(0, 512, 64), (448, -1, -64)], raising=False)
    monkeypatch.setattr(module, name, None)  # so that the right one is put back
    exec(compile(path.read_text(), path, "exec"), vars(module))
    with pytest.raises(AssertionError):
        check(make_rig, device)
