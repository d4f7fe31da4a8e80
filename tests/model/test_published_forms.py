"""The frontier models, with the config fields, tensor names and formats of their releases.

Transformers saves them otherwise. The names are those that vLLM's loaders take.
"""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from tests.support import models
from tests.support.quantisers import FORMATS, fine_grained_fp8, modelopt_nvfp4, save_quantised
from tests.support.rig import tokens
from warmturn.errors import SetupError
from warmturn.model.config import read_config

V4_SHAPE = {"hidden_size": 128, "q_lora_rank": 64, "o_lora_rank": 32}
V4_SHAPE |= {"moe_intermediate_size": 64, "intermediate_size": 64}
V4_NAMES = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^hc_head\.hc": "hc_head",
    r"\.attn\.norm": ".attn.kv_norm",
}
V4_QUANTISED = re.compile(r"\.(w[123]|wq_[ab]|wo_[ab]|attn\.wkv)\.weight$")
V4_CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "compress_ratios": [4, 0, 128, 0],  # The last is the MTP layer's.
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
    "qk_rope_head_dim": 8,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
    "quantization_config": FORMATS["fp8 with powers of two"][1] | {"fmt": "e4m3"},
}


@pytest.fixture
def assert_parity(make_rig):
    def assert_parity(folder, oracle):
        rig = make_rig(folder, kv_cache_dtype="float32", max_num_batched_tokens=70, threads=2)
        ticket = rig.run(tokens(140), max_tokens=4, score_prompt=True)
        found = [score.logprob for score in ticket.output.prompt_scores + ticket.output.scores]
        assert np.abs(found - models.oracle_logprobs(oracle, ticket.history)).max() < 1e-3
        return set(rig.loaded.spec.weights.bytes_by_form)

    return assert_parity


def edit(folder, tensors=None, config=None):
    """Passes the folder's tensors and its config through those functions."""
    if tensors:
        edited = tensors(load_file(folder / "model.safetensors"))
        own = {name: each.contiguous().clone() for name, each in edited.items()}
        save_file(own, folder / "model.safetensors", {"format": "pt"})
    if config:
        path = folder / "config.json"
        path.write_text(json.dumps(config(json.loads(path.read_text()))))
    return folder


def fp8(weight):
    tensors, decoded = fine_grained_fp8(weight, "ue8m0")
    scale = tensors["weight_scale_inv"].to(torch.float8_e8m0fnu)
    return {"weight": tensors["weight"], "scale": scale}, decoded


def mxfp4(weight):
    tensors, decoded = FORMATS["mxfp4"][0](weight)
    scale = tensors["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": tensors["weight_packed"].view(torch.int8), "scale": scale}, decoded


def save_v4(folder, quantise_expert):
    """Returns the checkpoint as DeepSeek would publish it, and a folder of its decoded weights."""
    kinds = {"mlp_layer_types": ["hash_moe", "moe", "moe"], "compress_rates": None}
    rope = {"rope_parameters": models.YARN | {"factor": 16.0}}
    model = models.make_model("deepseek_v4", **V4_SHAPE, **kinds, **rope)
    published, decoded = (models.save(model, folder / each) for each in ("published", "decoded"))
    floats = load_file(decoded / "model.safetensors")
    stored = {"mtp.0.attn.wq_a.weight": torch.zeros(16, 64, dtype=torch.float8_e4m3fn)}
    for key, weight in floats.items():
        name = key
        for old, new in V4_NAMES.items():
            name = re.sub(old, new, name)
        if V4_QUANTISED.search(name):
            tensors, floats[key] = (quantise_expert if ".experts." in name else fp8)(weight)
            stored |= {name.removesuffix("weight") + last: each for last, each in tensors.items()}
        else:
            stored[name] = weight
    gone = ("layer_types", *kinds, *rope, "partial_rotary_factor")
    edit(published, lambda _: stored, lambda c: {k: c[k] for k in c.keys() - gone} | V4_CONFIG)
    return published, edit(decoded, lambda _: floats)


def test_deepseek_v4_with_experts_in_fp4(tmp_path, assert_parity):
    """Transformers reads the very same files."""
    folder, _ = save_v4(tmp_path, mxfp4)
    options = {"dtype": torch.float32, "quantization_config": FineGrainedFP8Config(dequantize=True)}
    oracle, loading = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not loading["missing_keys"]
    assert assert_parity(folder, oracle) == {"FP8", "MXFP4", "float32"}


def test_deepseek_v4_with_experts_in_nvfp4_as_nvidia_has_it(tmp_path, assert_parity):
    folder, decoded = save_v4(tmp_path, modelopt_nvfp4)
    scheme = V4_CONFIG["quantization_config"] | {"moe_quant_algo": "NVFP4"}
    edit(folder, config=lambda config: config | {"quantization_config": scheme})
    assert assert_parity(folder, models.load(decoded)) == {"FP8", "NVFP4", "float32"}


def test_deepseek_v4_all_in_fp8_as_sglang_has_it(tmp_path, assert_parity):
    folder, decoded = save_v4(tmp_path, fp8)
    edit(folder, config=lambda config: config | {"model_type": "deepseek_ref"})
    assert assert_parity(folder, models.load(decoded)) == {"FP8", "float32"}
    edit(folder, config=lambda c: {k: c[k] for k in c.keys() - {"routed_scaling_factor"}})
    with pytest.raises(SetupError, match="lacks routed_scaling_factor"):
        read_config(folder)


@pytest.mark.parametrize("expert", [-1, 6])
def test_deepseek_v4_table_that_names_no_expert_is_refused(expert, tmp_path, make_rig):
    model = models.make_model("deepseek_v4")
    model.model.layers[2].mlp.gate.tid2eid[200, 1] = expert
    with pytest.raises(SetupError, match="tid2eid must name experts from 0 to 5"):
        make_rig(models.save(model, tmp_path))


@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "deepseek_v32"])
def test_indexed_model_in_fp8_with_weights_that_go_unused(model_type, tmp_path, assert_parity):
    """Those are the MTP layer's, and in GLM the indexer of a layer that shares another's."""
    shape = {"hidden_size": 128, "q_lora_rank": 64, "kv_lora_rank": 64, "index_head_dim": 32}
    if model_type == "deepseek_v32":
        shape |= {"indexer_types": None, "rope_parameters": models.YARN | {"mscale_all_dim": 1.0}}
        shape |= models.GROUPED
    model = models.make_model("glm5", model_type=model_type, **shape)
    skips = ("embed", "lm_head", "gate.", "weights_proj")
    folder, decoded = save_quantised(model, "fp8", tmp_path, multiple=64, skips=skips)

    def with_unused(stored):
        assert stored["model.layers.2.self_attn.indexer.wk.weight"].dtype == torch.float8_e4m3fn
        last = {name: each for name, each in stored.items() if ".layers.2." in name}
        mtp = {name.replace(".2.", ".3.", 1): each for name, each in last.items()}
        mtp["model.layers.3.eh_proj.weight"] = torch.ones(128, 256)
        idle = {name.replace(".2.", ".1."): last[name] for name in last if ".indexer." in name}
        return idle | mtp | stored

    edit(folder, with_unused, lambda config: config | {"num_nextn_predict_layers": 1})
    assert "FP8" in assert_parity(folder, models.load(decoded))


def test_kimi_k3_with_experts_in_mxfp4_padded_rates_and_a_vision_tower(tmp_path, assert_parity):
    model = models.make_model("kimi_k3", moe_intermediate_size=64)
    skips = ("embed", "lm_head", "gate.", "self_attn", "_proj")
    folder, decoded = save_quantised(model, "mxfp4", tmp_path, multiple=32, skips=skips)

    def as_published(stored):
        rates = (name for name in stored if name.endswith("A_log"))
        padded = {name: torch.cat([stored[name], torch.full((30,), 9.0)]) for name in rates}
        vision = ("vision_tower.encoder.final_layernorm.weight", "mm_projector.post_norm.weight")
        return stored | padded | dict.fromkeys(vision, torch.ones(8))

    def scheme_in_text_config(config):
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
        return config

    edit(folder, as_published, scheme_in_text_config)
    assert assert_parity(folder, models.load(decoded)) == {"MXFP4", "float32"}
