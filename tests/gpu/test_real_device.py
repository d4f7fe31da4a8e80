"""Whole models on a GPU, with its defaults. The interpreter would take minutes for each."""

import logging

import numpy as np
import pytest

from tests.support import models
from tests.support.rig import Rig, tokens

pytestmark = pytest.mark.opt_in

# Between them they have each class of state, latent and sparse attention, sinks, experts and
# each scan.
FAMILIES = ["llama", "all_three", "gpt_oss", "deepseek_v3", "kimi_linear", "granite"]
FAMILIES += ["glm5", "deepseek_v4"]
PROMPT = tokens(301)


def logprobs(ticket):
    return np.array([each.logprob for each in ticket.output.prompt_scores + ticket.output.scores])


@pytest.mark.parametrize("family", FAMILIES)
def test_parity_with_transformers_in_float32(family, folder_of, make_rig):
    rig = make_rig(family, kernels="triton", kv_cache_dtype="float32")
    ticket = rig.run(PROMPT, score_prompt=True)
    expected = models.oracle_logprobs(models.load(folder_of(family)), ticket.history)
    assert np.abs(logprobs(ticket) - expected).max() < 1e-3


@pytest.mark.parametrize("family", ["llama", "all_three"])
def test_parity_with_transformers_on_the_tensor_cores(family, folder_of, make_rig):
    """The limit is that of `warmturn check` for 16 bits."""
    ticket = make_rig(family, kernels="triton").run(PROMPT, score_prompt=True)
    expected = models.oracle_logprobs(models.load(folder_of(family)), ticket.history)
    assert np.abs(logprobs(ticket) - expected).mean() < 0.08


@pytest.mark.parametrize(
    "options",
    [
        {"cpu_offload_gb": 1},
        {"offload_group_size": 1},
        {"use_replayssm": True},
        {"host_cache": "8MiB"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_second_turn_has_the_bits_of_a_plain_cold_run(options, make_rig):
    warm = make_rig("all_three", kernels="triton", **options)
    prompt = warm.run(PROMPT).history + tokens(9)
    if "host_cache" in options:
        warm.engine.reset_cache()
    hit = warm.run(prompt)
    assert hit.cached > len(PROMPT)
    assert hit.output.scores == make_rig("all_three", kernels="triton").run(prompt).output.scores


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_auto_takes_the_gpu_after_its_self_test(quantization, folder_of, device, caplog):
    caplog.set_level(logging.INFO)
    rig = Rig(folder_of("qwen3_5_moe"), device="auto", quantization=quantization)
    rig.close()
    assert rig.loaded.backend.device_name == device, caplog.text
    assert "Self-test: passed" in caplog.text
