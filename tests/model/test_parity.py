"""Log-probabilities against transformers in float32."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import models
from tests.support.models import CSA, FULL, HCA, LINEAR, SLIDING, load
from tests.support.rig import tokens
from warmturn.cache.layout import StateClass
from warmturn.errors import SetupError
from warmturn.model import stored as storage
from warmturn.model.config import read_config
from warmturn.model.source import Source

PROMPT = tokens(301)  # longer than the window and an attention span, and not whole pages
ORIGINAL = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama with odd sizes": (
        "llama",
        {
            "hidden_size": 42,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "intermediate_size": 37,
        },
    ),
    "llama with gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 4}),
    "linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e3, "factor": 4.0}},
    ),
    "yarn rope": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
    "llama3 rope": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **ORIGINAL,
            }
        },
    ),
    "qwen2 with windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
    ),
    "gemma3 scaled and capped": (
        "gemma3",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 2.0},
    ),
    "gemma3 with only windows": ("gemma3", {"layer_types": [SLIDING] * 3, "sliding_window": 2}),
    "qwen3_5 with odd sizes": (
        "qwen3_5",
        {
            "linear_key_head_dim": 10,
            "linear_value_head_dim": 12,
            "linear_conv_kernel_dim": 2,
            "attention_bias": True,
        },
    ),
    "qwen3_5 with real head sizes": (
        "qwen3_5",
        {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256},
    ),
    "granite with rope and biases": (
        "granite",
        {
            "position_embedding_type": "rope",
            "mamba_proj_bias": True,
            "mamba_conv_bias": False,
            "mamba_n_heads": 2,
        },
    ),
    "granite with limited steps": ("granite", {"time_step_limit": (0.1, 0.2)}),
    "granite without attention": ("granite", {"layer_types": [LINEAR] * 3}),
    "granite without mamba": ("granite", {"layer_types": [FULL] * 3}),
    "qwen3_next with raw routing weights": ("qwen3_next", {"norm_topk_prob": False}),
    "gpt_oss that clamps": ("gpt_oss", {"swiglu_limit": 0.5, "num_experts_per_tok": 6}),
    "gemma4 with experts, and keys for values": (
        "gemma4",
        {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 40,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "kimi_linear with real head sizes": (
        "kimi_linear",
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "linear_head_dim": 128},
    ),
    "kimi_linear with a latent for its queries": ("kimi_linear", {"q_lora_rank": 16}),
    "kimi_k3 with real head sizes and bounds": (
        "kimi_k3",
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "attn_res_block_size": 12}
        | {"linear_attn_config": models.K3_DELTA | {"head_dim": 128, "gate_lower_bound": -5.0}}
        | {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
    ),
    "kimi_k3 with odd sizes, a stream for each layer, and no norm or cap": (
        "kimi_k3",
        {"hidden_size": 42, "attn_res_block_size": 1, "routed_expert_hidden_size": 21}
        | {"latent_moe_use_norm": False, "activation_situ_linear_beta": None},
    ),
    "qwen3_moe with dense layers, windows and raw routing weights": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": 33, "norm_topk_prob": False},
    ),
    "qwen3_vl with experts": ("qwen3_moe", {"model_type": "qwen3_vl_moe_text"}),
    "ministral": (
        "mistral",
        {"model_type": "ministral", "layer_types": [SLIDING, FULL, SLIDING], "head_dim": 24},
    ),
    "mistral3": ("mistral", {"wrapper": "mistral3", "sliding_window": None}),
    "ministral3 in mistral3": (
        "mistral",
        {"wrapper": "mistral3", "model_type": "ministral3", "sliding_window": None, "head_dim": 16}
        | {"rope_parameters": models.YARN | {"llama_4_scaling_beta": 0.3}},
    ),
    "phi3 with a window": ("phi3", {"rope_parameters": None, "sliding_window": 33}),
    "phi3 with a window that never slides": ("phi3", {"sliding_window": 8192}),
    "lfm2 with biases and its width as stated": (
        "lfm2",
        {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
    ),
    "lfm2 with experts": (
        "lfm2",
        {"model_type": "lfm2_moe", "num_dense_layers": 1, "routed_scaling_factor": 1.5}
        | {"num_experts": 6, "moe_intermediate_size": 40},
    ),
    "deepseek_v3 with plain queries and rope in halves": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": None}
        | {"n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "deepseek_v32": (
        "deepseek_v3",
        {"model_type": "deepseek_v32", **models.INDEXER, "index_topk": 100},
    ),
    "glm5 with real head sizes": (
        "glm5",
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
        | {"num_attention_heads": 20, "num_key_value_heads": 20},
    ),
    "deepseek_v4 with real head sizes and rates": (
        "deepseek_v4",
        {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128}
        | {"compress_rates": None, "sliding_window": 128, "index_n_heads": 64},
    ),
    "deepseek_v4 with odd sizes": (
        "deepseek_v4",
        {"hidden_size": 1044, "hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "head_dim": 24}
        | {"num_attention_heads": 3, "o_groups": 3, "o_lora_rank": 7, "index_head_dim": 10}
        | {"compress_rates": {CSA: 3, HCA: 7}, "layer_types": [HCA, CSA, CSA], "sliding_window": 2}
        | {"scoring_func": "sigmoid", "mlp_layer_types": ["moe"] * 3, "rope_parameters": None},
    ),
    "deepseek_v4 with only windows, and one stream": (
        "deepseek_v4",
        {"layer_types": [SLIDING] * 3, "hc_mult": 1, "tie_word_embeddings": True},
    ),
    "kimi_k25": ("deepseek_v3", {"wrapper": "kimi_k25", "n_group": 1, "topk_group": 1}),
    "glm4_moe_lite": ("deepseek_v3", {"model_type": "glm4_moe_lite", "rope_parameters": None}),
    "nemotron_h with plain experts in groups, and limited steps": (
        "nemotron_h",
        models.GROUPED
        | {"moe_latent_size": None, "hybrid_override_pattern": "EM*-M", "use_bias": True}
        | {"time_step_limit": (0.1, 0.2)},
    ),
    "plain granite": ("llama", {"model_type": "granite", "mlp_bias": True, **models.MULTIPLIERS}),
    "granite with no shared expert": (
        "granite_moe",
        {"model_type": "granitemoe", "shared_intermediate_size": 0},
    ),
    "granite with mamba and experts": ("granite", {"num_local_experts": 6}),
    "step3p7 with a scaled rope": (
        "step3p7",
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 32.0,
                **ORIGINAL,
            }
        },
    ),
}


@pytest.fixture(params=["native", "reference"])
def assert_parity(request, make_rig):
    def assert_parity(folder, oracle, prompt=PROMPT):
        options = {"kv_cache_dtype": "float32", "max_num_batched_tokens": 100, "threads": 2}
        rig = make_rig(folder, kernels=request.param, **options)
        ticket = rig.run(prompt, max_tokens=12, score_prompt=True)
        found = [score.logprob for score in ticket.output.prompt_scores + ticket.output.scores]
        expected = models.oracle_logprobs(oracle, ticket.history)
        assert np.abs(found - expected).max() < 1e-3
        assert expected.std() > 0.1, "the model is too flat to tell"

    return assert_parity


@pytest.mark.parametrize(("family", "dtype"), models.in_dtypes("bfloat16", "float16", "float32"))
def test_family(family, dtype, tmp_path, assert_parity):
    models.save(models.make_model(family).to(getattr(torch, dtype)), tmp_path)
    assert_parity(tmp_path, load(tmp_path))


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_option(variant, tmp_path, assert_parity):
    family, overrides = VARIANTS[variant]
    models.save(models.make_model(family, **overrides), tmp_path)
    assert_parity(tmp_path, load(tmp_path))


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "kimi_linear"])
def test_weights_read_in_many_pieces(family, folder_of, assert_parity, monkeypatch):
    monkeypatch.setattr(storage, "_READ_ELEMENTS", 700)
    assert_parity(folder_of(family), load(folder_of(family)))


def test_gpt_oss_with_experts_in_mxfp4(tmp_path, assert_parity):
    """The oracle's weights are those that transformers itself unpacks."""
    model, generator = models.make_model("gpt_oss"), torch.Generator().manual_seed(0)
    path = models.save(model, tmp_path) / "model.safetensors"
    stored = load_file(path)
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, groups, generator=generator, dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            del stored[name]
    save_file({name: tensor.clone() for name, tensor in stored.items()}, path, {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_parity(tmp_path, model)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"])
def test_text_model_in_a_sharded_multimodal_wrapper(family, tmp_path, assert_parity):
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "gemma3":
        vision |= {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 16,
        }
    elif family == "gemma4":
        vision |= {"num_hidden_layers": 1, "position_embedding_size": 4, "head_dim": 8}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
    text = models.make_config(family).to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = models.randomise(AutoModelForImageTextToText.from_config(config))
    models.save(model.bfloat16(), tmp_path, max_shard_size="60KB")
    names = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(names.values())) > 2
    assert any("language_model" in name for name in names)
    assert_parity(tmp_path, load(tmp_path, AutoModelForImageTextToText))


def test_gemma4_unified(tmp_path, assert_parity):
    text = models.COMMON | {"head_dim": 16, "global_head_dim": 32, "sliding_window": models.WINDOW}
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    text |= {"final_logit_softcapping": 3.0, "tie_word_embeddings": True}
    vision = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
    config = AutoConfig.for_model("gemma4_unified", text_config=text, vision_config=vision)
    models.save(models.randomise(AutoModelForImageTextToText.from_config(config)), tmp_path)
    assert any("vision_embedder" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_parity(tmp_path, load(tmp_path, AutoModelForImageTextToText))


@pytest.mark.parametrize("scale", [1, 2])
def test_tied_model_that_also_stores_a_head(scale, tmp_path, assert_parity):
    path = models.save(models.make_model("llama"), tmp_path) / "model.safetensors"
    stored = load_file(path)
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"] * scale
    save_file({name: tensor.clone() for name, tensor in stored.items()}, path, {"format": "pt"})
    assert_parity(tmp_path, load(tmp_path))


def test_granite_with_published_layer_names(tmp_path, assert_parity):
    path = models.save(models.make_model("granite"), tmp_path) / "config.json"
    config = json.loads(path.read_text()) | {"layer_types": ["mamba", "attention", "mamba"]}
    path.write_text(json.dumps(config))
    assert_parity(tmp_path, load(tmp_path))


@pytest.mark.parametrize("family", ["mixtral", "nemotron_h", "granite_moe", "step3p7"])
def test_weights_named_as_transformers_holds_them(family, tmp_path, assert_parity):
    """By default it saves them under the names that they were published with."""
    model = models.make_model(family)
    assert_parity(models.save(model, tmp_path, save_original_format=False), model)


@pytest.mark.parametrize("width", [32, 40, 64])  # two of them make one of the matrices square
def test_qwen3_vl_with_experts_transposed_as_published(width, tmp_path, assert_parity):
    model = models.make_model(
        "qwen3_moe", model_type="qwen3_vl_moe_text", moe_intermediate_size=width
    )
    models.save(model, tmp_path)
    stored = {
        n: (w.mT if ".experts." in n else w).contiguous() for n, w in model.state_dict().items()
    }
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    assert_parity(tmp_path, model)


def edit_config(folder, edit):
    path = folder / "config.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def test_kimi_k3_oracle_is_kimi_linear_without_its_additions(tmp_path):
    """Transformers vouches for all that the two have in common."""
    theirs = models.make_model("kimi_linear", q_lora_rank=32, n_shared_experts=2)
    stored = load_file(models.save(theirs, tmp_path) / "model.safetensors")
    delta = models.K3_DELTA | {"use_full_rank_gate": False, "gate_lower_bound": None}
    additions = ("mla_use_output_gate", "attn_res_block_size", "routed_expert_hidden_size")
    ours = models.make_model(
        "kimi_k3",
        linear_attn_config=delta,
        hidden_act="silu",
        routed_scaling_factor=theirs.config.routed_scaling_factor,
        **dict.fromkeys(additions),
    )
    for name, weight in ours.named_parameters():
        name = name.removeprefix("language_model.").replace("0.mlp.", "0.block_sparse_moe.")
        found = stored.pop(name)
        weight.data = found.flatten() if name.endswith("A_log") else found
    assert not stored
    found, expected = (models.oracle_logprobs(each, PROMPT) for each in (ours, theirs))
    assert np.abs(found - expected).max() < 1e-4


def test_kimi_k2_with_an_mtp_layer(tmp_path, assert_parity):
    model = models.make_model("deepseek_v3")
    path = models.save(model, tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"model.layers.3.eh_proj.weight": torch.ones(64, 128)}, path)
    edit_config(tmp_path, lambda c: c | {"model_type": "kimi_k2", "num_nextn_predict_layers": 1})
    assert_parity(tmp_path, model)


def test_wrapped_text_config_with_a_count_in_quotes(tmp_path, assert_parity):
    model = models.make_model("mistral", wrapper="mistral3")
    models.save(model, tmp_path)
    edit_config(tmp_path, lambda c: c | {"text_config": c["text_config"] | {"hidden_size": "64"}})
    assert_parity(tmp_path, model)


def test_step3p7_with_a_flat_config(tmp_path, assert_parity):
    def flatten(config):
        text = config["text_config"]
        for name in ("n_routed_experts", "mlp_layer_types"):
            del text[name]
        return text | {"model_type": "step3p7", "num_experts": 6, "first_k_dense_replace": 1}

    model = models.make_model("step3p7")
    edit_config(models.save(model, tmp_path), flatten)
    assert_parity(tmp_path, model)
    edit_config(tmp_path, lambda config: config | {"rope_parameters": None})
    with pytest.raises(SetupError, match="lacks rope_theta"):
        read_config(tmp_path)


def test_step3p7_with_the_field_names_that_it_was_published_with(tmp_path, assert_parity):
    """Its lists go on into the MTP layer."""
    text = models.COMMON | {
        "model_type": "step3p5",
        "num_attention_groups": 2,
        "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2},
        "num_nextn_predict_layers": 1,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING],
        "rope_theta": [1e4, 5e6, 1e4, 1e4],
        "partial_rotary_factors": [1.0, 0.5, 1.0, 1.0],
        "swiglu_limits": [0.0, 0.0, 0.7, 0.0],
        "moe_layers_enum": "1,2",
        "moe_num_experts": 6,
        "moe_top_k": 2,
    }
    kept = ("head_dim", "sliding_window", "share_expert_dim", "moe_intermediate_size")
    kept += ("moe_router_scaling_factor", "swiglu_limits_shared")
    text |= {name: models.FAMILIES["step3p7"][name] for name in kept}
    del text["num_key_value_heads"]
    model = models.make_model("step3p7")
    edit_config(models.save(model, tmp_path), lambda config: config | {"text_config": text})
    assert_parity(tmp_path, model)


def test_longrope_is_short_only_if_no_sequence_can_outgrow_it(folder_of, make_rig, tmp_path):
    """State from one set of factors must not be taken for the other's."""
    options = {"kv_cache_dtype": "float32", "disk_dir": tmp_path, "disk_cache": "8MiB"}
    prompt = tokens(50)
    expected = models.oracle_logprobs(load(folder_of("phi3")), prompt)
    errors = []
    for longest in (64, 65):
        rig = make_rig("phi3", max_model_len=longest, **options)
        assert not rig.run(prompt, max_tokens=2).cached
        scores = rig.run(prompt, max_tokens=0, score_prompt=True).output.prompt_scores
        errors.append(np.abs([score.logprob for score in scores] - expected).max())
        rig.close()
    assert errors[0] < 1e-3 < errors[1]


@pytest.mark.slow
def test_smollm2(assert_parity):
    folder = Source(models.SMOLLM2).weight_files()[0].parent
    assert_parity(folder, load(folder), tokens(70))


@pytest.mark.parametrize("family", ["gemma3", "granite", "all_three"])
def test_bfloat16_kv_stays_close(family, folder_of, make_rig):
    ticket = make_rig(family).run(PROMPT, max_tokens=0, score_prompt=True)
    found = [score.logprob for score in ticket.output.prompt_scores]
    assert (
        1e-5 < np.abs(found - models.oracle_logprobs(load(folder_of(family)), PROMPT)).max() < 0.05
    )


@pytest.mark.parametrize(
    ("family", "state_class"),
    [
        *(("all_three", each) for each in StateClass),
        ("granite", StateClass.RECURRENT),
        ("lfm2", StateClass.RECURRENT),
        ("nemotron_h", StateClass.RECURRENT),
        ("kimi_linear", StateClass.FULL),
        ("kimi_linear", StateClass.RECURRENT),
    ],
)
def test_zeroing_a_class_changes_the_output(family, state_class, make_rig):
    """Without this the other tests could pass on models that ignore their state."""
    rig = make_rig(family)
    # LFM2's state is only its last few inputs, so it would be forgotten over a long new turn.
    prompt = rig.run(tokens(100)).history + tokens(1 if family == "lfm2" else 20)
    intact = make_rig(family).run(prompt)
    for holding in rig.cache.prefix_cache.state.nodes.values():
        for span in (
            holding.full,
            holding.window,
            holding.checkpoint and holding.checkpoint.recurrent,
        ):
            if span and span.state_class is state_class:
                rig.memory.tensor[span.table.ravel().tolist()] = 0
    damaged = rig.run(prompt)
    assert damaged.cached > 100
    top = damaged.output.scores[0].top
    # A token that has left the top is at most as likely as the last one there.
    shifts = [dict(top).get(token, top[-1][1]) - was for token, was in intact.output.scores[0].top]
    assert max(map(abs, shifts)) > 1e-2
