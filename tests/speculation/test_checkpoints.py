"""What a head's checkpoint decides, and which ones are refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import heads, models
from tests.support.rig import tokens
from warmturn.errors import SetupError
from warmturn.kernels.ops import Matrix

METHODS = ["eagle3", "dflash", "dspark"]
OTHER = {"name_or_path": "acme/other-8b", "architectures": ["LlamaForCausalLM"]}


@pytest.fixture
def serve(make_rig, tmp_path):
    def serve(method, config=None, model="llama", **settings):
        folder = heads.save_head(tmp_path / "head", method, **settings)
        return make_rig(model, speculative_config={"model": str(folder)} | (config or {}))

    return serve


@pytest.fixture
def embedding(folder_of):
    return load_file(folder_of("llama") / "model.safetensors")["model.embed_tokens.weight"]


@pytest.mark.parametrize(("method", "length"), [("eagle3", 3), ("dflash", 3), ("dspark", 4)])
def test_the_method_and_the_length_follow_from_the_checkpoint(method, length, serve):
    config = serve(method).loaded.options.speculation
    assert (config.method, config.longest_draft) == (method, length)


def test_the_length_is_the_one_that_it_was_trained_for(serve):
    training = {"proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 5}]}
    assert (
        serve("eagle3", speculators_config=training).loaded.options.speculation.longest_draft == 5
    )


@pytest.mark.parametrize(("bias", "length"), [(-20, 0), (20, 4)])
@pytest.mark.parametrize("adaptive", [False, True])
def test_dsparks_confidence_sets_its_length(bias, length, adaptive, serve):
    rig = serve(
        "dspark",
        {"adaptive": adaptive},
        edit=lambda tensors: tensors["confidence_head.proj.bias"].fill_(bias),
    )
    rig.run(tokens(10), max_tokens=20)
    assert [count for ((_, count),) in rig.steps[:4]] == [10, 1, 1 + length, 1 + length]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"transformer_layer_config": heads.LAYERS | {"hidden_size": 128}}, "hidden_size is 128"),
        ({"transformer_layer_config": heads.LAYERS | {"vocab_size": 999}}, "vocab_size is 999"),
        (
            {"eagle_aux_hidden_state_layer_ids": [1, 9], "aux_hidden_state_layer_ids": [1, 9]},
            r"layers \[1, 9\], but this model has 3",
        ),
        ({"verifier": OTHER | {"architectures": ["Qwen3ForCausalLM"]}}, "Qwen3ForCausalLM"),
    ],
)
def test_a_head_for_another_model_is_refused_by_name(method, settings, reason, serve):
    with pytest.raises(SetupError, match=f"another model, acme/other-8b: .*{reason}"):
        serve(method, **{"verifier": OTHER} | settings)


def test_a_model_of_the_same_shape_is_told_apart_by_the_heads_copy_of_its_weights(serve, embedding):
    def holding(weight):
        return lambda tensors: tensors.update({"embed_tokens.weight": weight})

    fine_tuned = embedding + torch.randn_like(embedding) * embedding.std() / 5
    assert serve("eagle3", verifier=OTHER, edit=holding(fine_tuned)).loaded.drafter
    with pytest.raises(SetupError, match="acme/other-8b: that model's weights are unlike"):
        serve("eagle3", verifier=OTHER, edit=holding(embedding.roll(1, 0)))
    with pytest.raises(SetupError, match="acme/other-8b: that model's weights are unlike"):
        serve("dflash", verifier=OTHER)  # by its lm_head


def test_weights_that_agree_outweigh_the_stated_architecture(serve, embedding):
    verifier = OTHER | {"architectures": ["Qwen3ForCausalLM"]}
    copy = {"embed_tokens.weight": embedding}
    assert serve("eagle3", verifier=verifier, edit=lambda t: t.update(copy)).loaded.drafter


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "llama_4_scaling_beta": 0.1},  # Ministral 3
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8},  # Phi-3
    ],
)
def test_a_rope_that_training_has_copied_from_the_model(rope, serve):
    rope = rope | {"rope_theta": 500.0, "original_max_position_embeddings": 512}
    layers = heads.LAYERS | {"rope_parameters": rope}
    rig = serve("eagle3", {"adaptive": False}, transformer_layer_config=layers)
    assert rig.run(tokens(10)).report["speculation"]["drafted"]


def test_steps_that_are_too_small_for_a_block_are_refused(make_rig, head_of):
    with pytest.raises(SetupError, match="--max-num-batched-tokens 5 or more"):
        make_rig("llama", speculative_config=head_of("dflash"), max_num_batched_tokens=4)


def test_a_model_on_this_machine_is_compared_by_its_own_weights(serve, folder_of, tmp_path):
    copy = shutil.copytree(folder_of("llama"), tmp_path / "copy")
    assert serve("dflash", verifier={"name_or_path": str(copy)}).loaded.drafter
    other = tmp_path / "other"
    model = models.load(copy)
    model.get_input_embeddings().weight.data.normal_()
    models.save(model, other)
    with pytest.raises(SetupError, match=f"another model, {other}"):
        serve("dflash", verifier={"name_or_path": str(other)})


def test_a_head_with_nothing_to_compare_gets_a_warning(serve, caplog):
    serve("eagle3", verifier=OTHER)
    assert "made for acme/other-8b" in caplog.text


def test_a_copy_of_the_models_embedding_takes_no_memory(serve, embedding):
    rig = serve("eagle3", edit=lambda tensors: tensors.update({"embed_tokens.weight": embedding}))
    assert rig.loaded.spec.recording.embedding in rig.loaded.drafter.head.program.operands(Matrix)


@pytest.mark.parametrize(
    ("method", "config", "settings", "message"),
    [
        ("dflash", {"method": "eagle3"}, {}, "its method is dflash, and not eagle3"),
        ("dflash", {"num_speculative_tokens": 4}, {}, "at most 3 tokens"),
        ("dflash", {"min_confidence": 0.5}, {}, "only for the method dspark"),
        ("dflash", {}, {"mask_token_id": None}, "mask_token_id"),
        ("dflash", {}, {"mask_token_id": 999}, "mask_token_id=999"),
        ("dspark", {}, {"markov_head_type": "lstm"}, "markov_head_type"),
        ("dspark", {}, {"markov_rank": 8}, r"but the config implies \(200, 8\)"),
        ("eagle3", {}, {"speculators_model_type": "peagle"}, "'peagle'; these are served"),
        ("eagle3", {}, {"edit": lambda tensors: tensors.pop("d2t")}, "needs a tensor d2t"),
        ("eagle3", {}, {"edit": lambda tensors: tensors["d2t"].add_(99)}, "outside the vocab"),
        ("eagle3", {}, {"edit": lambda tensors: tensors.pop("fc.weight")}, "lack fc.weight"),
        ("eagle3", {}, {"eagle_aux_hidden_state_layer_ids": [1, 1, 2]}, "distinct layers"),
        (
            "eagle3",
            {},
            {"speculators_model_type": None, "architectures": ["LlamaForCausalLMEagle3"]},
            "speculators convert",
        ),
    ],
)
def test_a_head_that_cannot_be_served_is_refused_with_the_cause(
    method, config, settings, message, serve
):
    with pytest.raises(SetupError, match=f"the drafter .*head cannot be used: .*{message}"):
        serve(method, config, **settings)


def test_stored_state_is_kept_apart_by_head_and_by_model(make_rig, head_of, folder_of, tmp_path):
    other = heads.save_head(tmp_path / "head", "eagle3", edit=lambda t: t["fc.weight"].mul_(2))
    pairs = [("llama", head_of("eagle3")), ("qwen2", head_of("eagle3"))]
    pairs.append(("llama", json.dumps({"model": str(other)})))
    rigs = [
        make_rig(model, speculative_config=config, host_cache="1MiB", kv_cache_dtype="bfloat16")
        for model, config in pairs
    ]
    assert len({rig.loaded.drafter.offload.codec.fingerprint for rig in rigs}) == 3


def test_a_head_that_is_given_as_the_model_is_refused_with_the_right_option(make_rig, tmp_path):
    with pytest.raises(SetupError, match=r"head \(dspark\), and not a model.*--speculative-config"):
        make_rig(heads.save_head(tmp_path, "dspark"))
