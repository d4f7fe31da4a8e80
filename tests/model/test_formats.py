"""Quantised safetensors, against the libraries that write them."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import models, trees
from tests.support.quantisers import FORMATS, save_quantised
from tests.support.rig import tokens
from warmturn.errors import SetupError
from warmturn.model.checkpoint import read_tensors
from warmturn.model.config import read_config
from warmturn.model.source import Source
from warmturn.model.stored import list_tensors

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
SHAPES = {
    "qwen2": SHAPE,
    "qwen3_moe": SHAPE | {"moe_intermediate_size": 128},
    "deepseek_v3": {"hidden_size": 128, "kv_lora_rank": 128, "moe_intermediate_size": 128},
}


def save(family, name, folder):
    return save_quantised(models.make_model(family, **SHAPES[family]), name, folder)


def tensors_of(folder):
    source = Source(str(folder))
    return read_tensors(source, source.weight_files(), read_config(folder))


def assert_parity(make_rig, quantised, decoded, kernels):
    rig = make_rig(quantised, kernels=kernels, kv_cache_dtype="float32", max_num_batched_tokens=23)
    ticket = rig.run(tokens(60), max_tokens=4, score_prompt=True)
    found = [score.logprob for score in ticket.output.prompt_scores + ticket.output.scores]
    oracle = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    assert np.abs(found - models.oracle_logprobs(oracle, ticket.history)).max() < 1e-3


@pytest.mark.parametrize("name", FORMATS)
def test_weights_equal_the_oracles_and_stay_as_small(name, tmp_path, make_rig):
    quantised, decoded = save("qwen2", name, tmp_path)
    found, expected = tensors_of(quantised), list_tensors([decoded / "model.safetensors"])
    assert found.keys() == expected.keys()
    for key, stored in found.items():
        assert torch.equal(stored.read(), expected[key].read()), key
    down = found["layers.0.mlp.down_proj.weight"]
    assert torch.equal(down.read(slice(13, 90, 2)), down.read()[13:90:2])
    file = load_file(quantised / "model.safetensors")
    file_bits = 8 * sum(each.nbytes for key, each in file.items() if "0.mlp.down_proj" in key)
    assert down.coding.bits_per_weight * 128 * 256 < 1.1 * file_bits
    for kernels in ("native", "reference"):
        assert_parity(make_rig, quantised, decoded, kernels)


@pytest.mark.parametrize("name", ["fp8", "modelopt nvfp4", "gptq with act order"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_quantised_experts_and_latent_attention(family, name, tmp_path, make_rig):
    quantised, decoded = save(family, name, tmp_path)
    assert any(each.coding for key, each in tensors_of(quantised).items() if ".experts." in key)
    for kernels in ("native", "reference"):
        assert_parity(make_rig, quantised, decoded, kernels)
    cold, rng = make_rig(quantised, kernels="native", enable_prefix_caching=False), random.Random(0)
    rig = make_rig(quantised, kernels="native", **trees.random_options(rng, cold.pool.geometry))
    trees.assert_same_as_cold(trees.grow_tree(rig, rng), cold)


@pytest.mark.parametrize("name", ["modelopt nvfp4", "w8a16", "fp8 by row"])
def test_a_width_that_is_not_whole_blocks(name, tmp_path, make_rig):
    model = models.make_model("qwen2", **SHAPE | {"intermediate_size": 1056})
    quantised, decoded = save_quantised(model, name, tmp_path, multiple=32)
    down = tensors_of(quantised)["layers.0.mlp.down_proj.weight"]
    assert down.shape[1] % down.coding.block
    for kernels in ("native", "reference"):
        assert_parity(make_rig, quantised, decoded, kernels)


def test_modelopt_with_its_own_config_file(tmp_path, make_rig):
    quantised, decoded = save("qwen2", "modelopt fp8", tmp_path)
    config = json.loads((quantised / "config.json").read_text())
    own = {"quantization": config.pop("quantization_config")}
    (quantised / "hf_quant_config.json").write_text(json.dumps(own))
    (quantised / "config.json").write_text(json.dumps(config))
    assert_parity(make_rig, quantised, decoded, "native")


def test_quantization_option_leaves_quantised_weights_alone(tmp_path, make_rig):
    quantised, _ = save("qwen2", "w8a16", tmp_path)
    assert "int8" in str(tensors_of(quantised)["layers.1.mlp.up_proj.weight"].dtype)
    plain, again = (
        make_rig(quantised, kernels="reference", quantization=each).loaded.parts.kernels._matrices
        for each in (None, "int4")
    )
    widest = [
        next(held[0:512] for matrix, held in each.items() if matrix.rows == 512)
        for each in (plain, again)
    ]
    assert torch.equal(*widest)


UP = "model.layers.0.mlp.up_proj."


@pytest.mark.parametrize(
    ("name", "last", "change", "message"),
    [
        ("fp8", "weight_scale_inv", None, "lack the weight_scale of .*up_proj"),
        ("fp8", "weight_scale_inv", lambda t: t[:-1], "does not fit weights"),
        ("fp8", "weight", lambda t: (t.float() * torch.nan).to(t.dtype), "holds NaN"),
        ("gptq", "qzeros", None, "lack the qzeros"),
        ("gptq", "g_idx", torch.zeros_like, "groups of .* are not all of 32"),
        ("gptq", "g_idx", lambda t: t[:5], "g_idx is"),
        ("gptq", "scales", lambda t: t.flatten(), "up_proj"),
        ("awq", "qzeros", lambda t: t[:, :-1], "qzeros is"),
        ("modelopt nvfp4", "weight_scale_2", None, "lack the weight_scale_2"),
        ("w4a16", "weight_scale", lambda t: t[:-1], "weight_scale is"),
    ],
)
def test_a_damaged_layer_is_named(name, last, change, message, tmp_path, make_rig):
    path = save("qwen2", name, tmp_path)[0] / "model.safetensors"
    tensors = load_file(path)
    old = tensors.pop(UP + last)
    tensors |= {UP + last: change(old)} if change else {}
    save_file({key: each.contiguous().clone() for key, each in tensors.items()}, path)
    with pytest.raises(SetupError, match=message):
        make_rig(path.parent)


def test_a_bias_that_the_model_lacks_is_accepted_only_if_it_is_zero(tmp_path, make_rig):
    """AutoGPTQ saves those."""
    quantised, decoded = save("qwen2", "fp8", tmp_path)
    path = quantised / "model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    save_file(tensors | {UP + "bias": torch.zeros(256).half()}, path)
    assert_parity(make_rig, quantised, decoded, "native")
    save_file(tensors | {UP + "bias": torch.eye(256)[7].half()}, path)
    with pytest.raises(SetupError, match=r"up_proj\.bias, which the config does not explain"):
        make_rig(quantised)


def in_fp8_blocks(stack):
    """Gives the codes, the scales and the decoded weights, for blocks of 64 by 64."""
    experts, rows, columns = stack.shape
    scales = (1 + torch.rand(experts, -(-rows // 64), -(-columns // 64))) * stack.abs().max() / 448
    spread = scales.repeat_interleave(64, 1).repeat_interleave(64, 2)[:, :rows, :columns]
    codes = (stack / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


@pytest.mark.parametrize("layout", ["joined", "joined and transposed", "as in Step"])
def test_stacked_fp8_experts_whose_blocks_do_not_divide_them(layout, tmp_path, make_rig):
    model = models.make_model("qwen3_moe", hidden_size=96, moe_intermediate_size=96)
    quantised = models.save(model, tmp_path / "quantised")
    tensors = load_file(quantised / "model.safetensors")
    tensors = {key: each for key, each in tensors.items() if ".experts." not in key}
    turn = (lambda each: each.mT) if "transposed" in layout else (lambda each: each)
    for name, weight in model.named_parameters():
        if ".experts." not in name:
            continue
        stacks = {name: weight.data}
        if layout == "as in Step":
            prefix, _, last = name.partition("mlp.experts.")
            parts = last.split("_")[:-1]
            names = [f"{prefix}moe.{part}_proj.weight" for part in parts]
            stacks = dict(zip(names, weight.data.chunk(len(parts), 1), strict=True))
        for key, stack in stacks.items():
            tensors[key], tensors[f"{key}_scale_inv"], decoded = in_fp8_blocks(turn(stack))
            stack.copy_(turn(decoded))
    own = {key: each.contiguous().clone() for key, each in tensors.items()}
    save_file(own, quantised / "model.safetensors")
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    (quantised / "config.json").write_text(json.dumps(config))
    assert_parity(make_rig, quantised, models.save(model, tmp_path / "decoded"), "native")
