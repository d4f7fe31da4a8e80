"""Heads that `speculators` has made and saved give the drafts that it gives."""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import heads, models
from tests.support.models import FULL, SLIDING, VOCAB
from tests.support.rig import Rig, tokens

PROMPT = tokens(70)
LONG_PROMPT = tokens(290)  # It has two spans of attention, and takes several steps.
DRAFT = 3
QWEN3 = {"model_type": "qwen3", "use_sliding_window": True}
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": [FULL]}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN["original_max_position_embeddings"] = 512
EAGLE = {"norm_before_residual": False, "ttt_steps": DRAFT}
BLOCK = {"block_size": 4, "mask_token_id": 1}
# The model's family, the method, changes to the head's layers, and its training's arguments.
CASES = {
    "eagle3": ("llama", "eagle3", ONE_LAYER, EAGLE),
    "eagle3 with a window": ("gemma3", "eagle3", {}, EAGLE | {"norm_before_fc": True}),
    "eagle3.1": (
        "all_three",
        "eagle3",
        QWEN3,
        EAGLE | {"fc_norm": True, "norm_output": True, "norm_before_residual": True},
    ),
    "eagle3 with all tokens": (
        "qwen2",
        "eagle3",
        ONE_LAYER | {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
        EAGLE | {"draft_vocab_size": VOCAB, "target_layer_ids": [1, 3]},
    ),
    "dflash": ("llama", "dflash", {}, BLOCK | {"draft_vocab_size": VOCAB}),
    "dflash with a window": (
        "all_three",
        "dflash",
        QWEN3 | {"layer_types": [SLIDING, SLIDING], "attention_bias": True},
        BLOCK | {"sliding_window_non_causal": True, "sample_from_anchor": True},
    ),
    "dspark": ("all_three", "dspark", {}, BLOCK | {"markov_rank": 16}),
    "dspark gated": (
        "llama",
        "dspark",
        ONE_LAYER,
        BLOCK
        | {"markov_rank": 24, "markov_head_type": "gated", "confidence_head_with_markov": False},
    ),
    "dspark rnn": (
        "llama",
        "dspark",
        ONE_LAYER,
        BLOCK | {"markov_rank": 8, "markov_head_type": "rnn", "sample_from_anchor": False},
    ),
    "dspark without its heads": (
        "llama",
        "dspark",
        ONE_LAYER,
        BLOCK | {"markov_rank": 0, "enable_confidence_head": False},
    ),
}
FLOAT32 = {"kv_cache_dtype": "float32", "max_num_batched_tokens": 100, "max_num_seqs": 2}


def prompt_of(name):
    return LONG_PROMPT if name in ("eagle3.1", "dflash") else PROMPT


def hidden_states(folder, ids, layers):
    """The inputs of those layers. As in vLLM, the one after the last is from before the norm."""
    model = models.load(folder)
    sites = [*model.model.layers, model.model.norm]
    found = {}
    for layer in layers:
        sites[layer].register_forward_pre_hook(
            lambda _, inputs, layer=layer: found.update({layer: inputs[0][0]})
        )
    models.oracle_logprobs(model, ids)
    return torch.cat([found[layer] for layer in layers], dim=1)


@pytest.fixture(scope="module")
def oracle(request, folder_of, tmp_path_factory):
    """The folder that has each case's head, and the drafts after each length of its history."""
    if not (packages := request.config.getoption("--speculators")):
        pytest.skip("give --speculators, as `.ci/run` does")
    folder = tmp_path_factory.mktemp("speculators")
    cases = {}
    for name, (family, method, layers, arguments) in CASES.items():
        arguments = {"draft_vocab_size": 200, "target_layer_ids": [0, 1, 2]} | arguments
        plain = Rig(folder_of(family), kernels="native", **FLOAT32)
        ids = plain.run(prompt := prompt_of(name), max_tokens=4).history
        plain.close()
        cases[name] = {
            "model": str(folder_of(family)),
            "method": method,
            "layers": heads.LAYERS | layers,
            "arguments": arguments,
            "ids": torch.tensor(ids),
            "hidden": hidden_states(folder_of(family), ids, arguments["target_layer_ids"]),
            "ends": [len(prompt) + 2, len(prompt) + 3],  # The first step decodes without a draft.
            "count": DRAFT,
        }
    torch.save(cases, folder / "cases.pt")
    script = find_spec("tests.support.speculators_oracle").origin
    paths = [str(Path(packages).resolve()), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-P", script, folder], env=environment, check=True)
    return folder, torch.load(folder / "drafts.pt")


def serve(name, oracle, make_rig, kernels, **config):
    config |= {"model": str(oracle[0] / name), "adaptive": False, "num_speculative_tokens": DRAFT}
    rig = make_rig(CASES[name][0], kernels=kernels, speculative_config=config, **FLOAT32)
    return heads.watched(rig)


def check_logits(name, kernels, oracle, make_rig):
    _, method, _, arguments = CASES[name]
    config = {"min_confidence": 0} if method == "dspark" else {}
    rig = serve(name, oracle, make_rig, kernels, **config)
    ticket = rig.run(prompt_of(name), max_tokens=7)
    assert ticket.report["speculation"]["accepted"] == 0
    rows = np.array(rig.biased or rig.drafts)
    if method != "eagle3" and not rig.biased:
        first = 0 if arguments.get("sample_from_anchor", method == "dspark") else 1
        rows = rows.reshape(-1, 4, rows.shape[1])[:, first : first + DRAFT].reshape(
            -1, rows.shape[1]
        )
    expected = np.concatenate([each["logits"] for each in oracle[1][name].values()])
    assert np.abs(rows[: len(expected)] - expected).max() < 1e-3
    assert np.std(expected) > 0.1


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_draft_logits_match(name, kernels, oracle, make_rig):
    check_logits(name, kernels, oracle, make_rig)


@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark", "dspark gated", "dspark rnn"])
def test_the_model_checks_the_oracles_tokens_for_as_long_as_it_is_confident(name, oracle, make_rig):
    """DSpark's threshold is set so that its first draft just has two tokens of three."""
    drafts = oracle[1][name]
    confidences = next(iter(drafts.values())).get("confidences")
    least = 0 if confidences is None else 0.999 * float(confidences[:2].prod())
    config = {"min_confidence": least} if least else {}
    rig = serve(name, oracle, make_rig, "native", **config)
    checked = {}
    run = rig.kernels.run

    def recorded(chunks):
        checked[chunks[0].position + 1] = chunks[0].tokens[1:].tolist()
        return run(chunks)

    rig.kernels.run = recorded
    rig.run(prompt_of(name), max_tokens=7)
    for end, draft in drafts.items():
        chances = draft.get("confidences", torch.ones(DRAFT)).cumprod(0).tolist()
        length = len(list(takewhile(lambda chance: chance >= least, chances)))
        assert checked[end] == draft["tokens"][:length].tolist()
    assert len(checked[min(drafts)]) == (2 if name.startswith("dspark") else DRAFT)
