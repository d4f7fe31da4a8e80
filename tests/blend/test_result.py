"""What a blend computes, on every kind of rope, KV dtype and back end."""

import numpy as np
import pytest

from tests.support import models
from tests.support.blending import ask, chat, oracle_logprobs, request

ORDER = [2, 0, 1]
# With two sets of factors, transformers would take the short one for a token early in the prompt.
LONG_ROPE = models.FAMILIES["phi3"]["rope_parameters"].copy()
LONG_ROPE["short_factor"] = LONG_ROPE["long_factor"]


def logprobs(ticket):
    return np.array([score.logprob for score in ticket.output.scores])


@pytest.mark.parametrize(
    ("family", "overrides", "kernels", "share"),
    [
        ("llama", {}, "native", 0.15),
        ("llama", {}, "native", 0),
        ("llama", {}, "reference", 0.4),
        ("qwen3", {"rope_parameters": models.YARN}, "native", 0.15),
        ("glm4_moe", {}, "native", 0.15),  # Only half of each head turns.
        ("phi3", {"rope_parameters": LONG_ROPE}, "native", 0.15),
        ("deepseek_v3", {}, "native", 0.15),  # A latent, with an interleaved rope.
        ("llama", {"model_type": "smollm3", "no_rope_layers": [1, 1, 0]}, "native", 0.15),
    ],
)
def test_it_matches_a_blend_in_transformers(make_rig, tmp_path, family, overrides, kernels, share):
    model = models.make_model(family, **overrides).eval()
    rig = make_rig(models.save(model, tmp_path), kernels=kernels, max_num_batched_tokens=48)
    ticket = ask(rig, chat(ORDER), share)
    asked = request(rig, chat(ORDER), share)
    expected = oracle_logprobs(model, asked, ticket.reply, family == "deepseek_v3")
    assert logprobs(ticket) == pytest.approx(expected, abs=2e-4)
    cold = models.oracle_logprobs(model, ticket.history)[-len(expected) :]
    assert np.abs(expected - cold).max() > 4e-3  # So it would not do to ignore the field.


@pytest.mark.slow
def test_triton_blends_as_the_native_kernels_do_while_another_request_decodes(make_rig):
    """That one's next step is already on the device when the blend's begins."""
    tickets = []
    for kernels in ("native", "triton"):
        rig = make_rig("qwen2", kernels=kernels, max_num_seqs=4)
        decoding = rig.submit([5, 6, 7], max_tokens=9)
        rig.step(2)
        tickets.append((ask(rig, chat([0, 1], words=12), max_tokens=2), decoding))
    for native, triton in zip(*tickets, strict=True):
        assert logprobs(triton) == pytest.approx(logprobs(native), abs=2e-4)
    assert not tickets[1][0].report["exact"]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "fp8"])
def test_rounded_keys_move_with_little_more_than_their_own_error(make_rig, family, dtype):
    def errors(rig):
        asked = {"max_tokens": 8, "logit_bias": {40: 100}}
        return [logprobs(ask(rig, chat(ORDER), share, **asked)) for share in (0, False)]

    rounded, precise = (
        errors(make_rig(family, kv_cache_dtype=each)) for each in (dtype, "float32")
    )
    blended, cold = np.abs(np.subtract(rounded, precise)).mean(axis=1)
    assert blended < 3 * cold


@pytest.mark.parametrize("share", [1, 0.9999])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_recomputing_every_token_equals_a_cold_run(make_rig, share, dtype):
    """Just below 1, the parts are placed and measured, and then all of their tokens are chosen."""
    rig = make_rig("llama", kv_cache_dtype=dtype, max_num_batched_tokens=50)
    ask(rig, chat([0, 1, 2]))
    ticket = ask(rig, chat(ORDER), share)
    assert ticket.output.scores == ask(rig, chat(ORDER), False, "cold").output.scores
    assert "blended" not in ticket.report["reused"]
    assert ticket.report["exact"] == (share == 1)


def test_the_result_depends_on_neither_earlier_requests_nor_the_size_of_a_step(make_rig):
    first = ask(make_rig("llama"), chat(ORDER))
    rig = make_rig("llama", max_num_batched_tokens=7)
    ask(rig, chat([5, 1, 0, 6, 2]))
    later = ask(rig, chat(ORDER))
    assert later.report["reused"]["blended"] > 0 == first.cached
    assert later.output.scores == first.output.scores
