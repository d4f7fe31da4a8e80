"""The sizes against the caches that `transformers` fills, and against its defaults."""

import copy
import json
from dataclasses import astuple, replace

import pytest
import torch
from transformers import AutoConfig, AutoModel, DynamicCache, Step3p7TextModel

from tests.support import models
from warmturn.cache.kv_format import VALUE_BYTES
from warmturn.cache.layout import Layout, StateClass
from warmturn.engine.models import spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.errors import SetupError
from warmturn.model.checkpoint import open_source
from warmturn.model.config import read_config
from warmturn.model.families import FAMILIES as SERVED
from warmturn.plan.sizing import planned_dtype, read_sizing
from warmturn.plan.sizing.families import FAMILIES, WRAPPERS
from warmturn.pool.pages import Geometry

FULL, SLIDING, LINEAR = models.FULL, models.SLIDING, models.LINEAR
TOKENS = 128  # more than any window, and a whole number of compressed groups
BASE = models.COMMON | {"num_hidden_layers": 7, "moe_intermediate_size": 16}
MOE = {"num_experts": 2, "num_experts_per_tok": 1, "shared_expert_intermediate_size": 16}
ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
WINDOW = {"sliding_window": 9}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 5}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
}
INDEXER = {"index_head_dim": 10, "index_n_heads": 2, "index_topk": 4}
DELTA = {name: value for name, value in models.DELTA.items() if name != "model_type"}
GEMMA4 = WINDOW | {
    "head_dim": 16,
    "global_head_dim": 48,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": models.VOCAB,
    "hidden_size_per_layer_input": 8,
}
NEMOTRON = ROUTED | {
    "head_dim": 24,
    "mamba_num_heads": 8,
    "mamba_head_dim": 6,
    "n_groups": 2,
    "ssm_state_size": 10,
    "moe_shared_expert_intermediate_size": 16,
}
V4 = ROUTED | INDEXER | WINDOW | {"num_key_value_heads": 1, "head_dim": 128, "o_groups": 2}
V4 |= {"q_lora_rank": 16, "o_lora_rank": 16, "index_head_dim": 20}  # Every rate divides these.
STEP = ROUTED | WINDOW | {"head_dim": 24, "share_expert_dim": 16}
KDA = {"num_heads": 3, "head_dim": 16, "short_conv_kernel_size": 4}
CASES = [
    ("llama", {}),
    ("llama", {"num_key_value_heads": None, "head_dim": 24}),
    ("granite", {}),
    ("granitemoe", {}),
    ("granitemoeshared", {"shared_intermediate_size": 16}),
    ("minimax_m2", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 24}),
    ("qwen3_vl_text", {}),
    ("qwen3_vl_moe_text", MOE),
    ("lfm2", {"full_attn_idxs": [2, 5], "conv_L_cache": 4}),
    ("lfm2_moe", MOE | {"layer_types": ["conv"] * 5 + [FULL] * 2}),
    ("ministral", WINDOW | {"layer_types": [SLIDING] * 5 + [FULL] * 2, "head_dim": 24}),
    ("glm4_moe", ROUTED | {"head_dim": 24}),
    ("mistral", WINDOW),
    ("mistral", {"sliding_window": None}),
    ("ministral3", {}),
    ("mixtral", {"num_local_experts": 2}),
    ("phi3", WINDOW),
    ("qwen2", WINDOW),
    ("qwen2", QWEN_WINDOW),
    ("qwen2_moe", MOE | QWEN_WINDOW),
    ("qwen3", QWEN_WINDOW),
    ("qwen3_moe", MOE),
    ("qwen3_moe", MOE | QWEN_WINDOW),
    ("smollm3", WINDOW),
    ("smollm3", WINDOW | {"use_sliding_window": True}),
    ("smollm3", WINDOW | {"use_sliding_window": True, "no_rope_layers": [0, 0, 1, 1, 1, 0, 1]}),
    ("qwen3_next", MOE | DELTA),
    ("qwen3_5_text", DELTA | {"full_attention_interval": 3}),
    ("qwen3_5_moe_text", MOE | DELTA),
    ("gemma2", WINDOW),
    ("gemma3_text", WINDOW),
    ("gemma3_text", WINDOW | {"sliding_window_pattern": 3}),
    ("gemma4_text", GEMMA4),
    ("gemma4_unified_text", GEMMA4 | {"attention_k_eq_v": True}),
    ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True}),
    ("gemma4_text", GEMMA4 | {"num_hidden_layers": 9, "num_kv_shared_layers": 3}),
    ("gpt_oss", WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    (
        "step3p5",
        STEP
        | {"layer_types": [FULL, SLIDING, SLIDING] * 3, "num_nextn_predict_layers": 2}
        | {"num_attention_groups": 1, "attention_other_setting": {"num_attention_heads": 6}},
    ),
    (
        "granitemoehybrid",
        {"layer_types": ["mamba"] * 5 + ["attention"] * 2, "num_local_experts": 0}
        | {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 32},
    ),
    ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M*EM*"}),
    ("deepseek_v2", LATENT),
    ("deepseek_v3", LATENT),
    ("glm4_moe_lite", LATENT),
    ("deepseek_v32", LATENT | INDEXER),
    ("glm_moe_dsa", LATENT | INDEXER),
    ("glm_moe_dsa", LATENT | INDEXER | {"index_topk_freq": 3}),
    ("glm_moe_dsa", LATENT | INDEXER | {"index_topk_pattern": "FSSSSFS"}),
    ("deepseek_v4", V4),
    ("deepseek_v4", V4 | {"compress_ratios": [0, 0, 4, 128, 4, 128, 4, 0]}),
    ("deepseek_v4", V4 | {"compress_rate_csa": 2, "compress_rate_hca": 16}),
    ("kimi_linear", LATENT | MOE | {"linear_num_heads": 2, "linear_head_dim": 8}),
    (
        "kimi_linear",
        LATENT
        | MOE
        | {"linear_attn_config": KDA | {"full_attn_layers": [3, 7], "kda_layers": [1, 2, 4, 5, 6]}},
    ),
]
NOT_IN_TRANSFORMERS = {"deepseek_ref", "kimi_k2", "kimi_k3"}
# Each has its published widths of state, on the few layers of a tiny config.
WIDE_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
WIDE_INDEXED = models.INDEXED | WIDE_LATENT | {"index_head_dim": 128}
FRONTIER = {
    "glm-5": ("glm5", WIDE_INDEXED),
    "deepseek-v3.2": ("deepseek_v3", WIDE_INDEXED | {"model_type": "deepseek_v32"}),
    "deepseek-v4-flash": (
        "deepseek_v4",
        {"head_dim": 512, "index_head_dim": 128, "sliding_window": 128}
        | {"compress_rates": {models.CSA: 4, models.HCA: 128}},
    ),
    "v4 with padded slices": ("deepseek_v4", {}),
    "kimi-k3": ("kimi_k3", WIDE_LATENT),
}


def make_config(fields):
    return AutoConfig.for_model(**copy.deepcopy(fields))


def measure(config):
    """Runs a model, and weighs its cache: 16 bits a value, but 32 for the SSM state."""
    cache = DynamicCache(config=config)
    build = Step3p7TextModel if config.model_type == "step3p5" else AutoModel.from_config
    with torch.no_grad():
        build(config).eval()(torch.arange(TOKENS)[None], cache=cache, use_cache=True)
    full, window, recurrent, windows = 0, 0, 0, {None}
    for layer in cache.layers:
        if (keys := getattr(layer, "keys", None)) is not None:
            v_is_k = config.model_type == "deepseek_v4"  # which it stores twice all the same
            values = keys.numel() + (0 if v_is_k else layer.values.numel())
            if layer.is_sliding:
                window += 2 * values / keys.shape[-2]
                windows = {keys.shape[-2] + 1}
            else:
                full += 2 * values / TOKENS
        full += sum(2 * state.numel() / TOKENS for state in held(layer, "compressed_states"))
        # It keeps a column that no later token reads.
        recurrent += sum(2 * conv[..., 1:].numel() for conv in held(layer, "conv_states"))
        recurrent += sum(4 * state.numel() for state in held(layer, "recurrent_states"))
    return Layout(full, window, windows.pop(), recurrent)


def held(layer, name):
    return [state for state in getattr(layer, name, {}).values() if state is not None]


@pytest.mark.parametrize(("model_type", "fields"), CASES, ids=[name for name, _ in CASES])
def test_sizes_are_those_of_the_cache_that_transformers_fills(model_type, fields, size):
    fields = BASE | fields | {"model_type": model_type}
    config = make_config(fields)
    measured = measure(config)
    if model_type == "deepseek_v4":  # It keeps an open group's inputs, and the server their sums.
        measured = replace(measured, recurrent_bytes=size(fields).layout.recurrent_bytes)
    assert size(fields).layout == measured
    assert size(json.loads(config.to_json_string())).layout == measured  # as it saves it again


def test_every_family_has_a_case():
    assert {name for name, _ in CASES} == FAMILIES.keys() - NOT_IN_TRANSFORMERS


def test_every_family_that_is_served_can_be_sized():
    assert SERVED.keys() <= (FAMILIES | WRAPPERS).keys()


@pytest.mark.parametrize("model_type", sorted((FAMILIES | WRAPPERS).keys() - NOT_IN_TRANSFORMERS))
def test_absent_fields_take_the_defaults_of_transformers(model_type, size):
    bare = {"num_hidden_layers": 31, "num_attention_heads": 64, "hidden_size": 3072}
    if model_type == "nemotron_h":
        bare["hybrid_override_pattern"] = "M*"
    if model_type in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"):
        bare["use_sliding_window"] = True
    if model_type == "mistral3":  # whose text config must name its family
        bare["model_type"] = "mistral"
    fields = ({"text_config": bare} if model_type in WRAPPERS else bare) | {
        "model_type": model_type
    }
    filled = json.loads(make_config(fields).to_json_string(use_diff=False))
    assert size(fields).layout == size(filled).layout


@pytest.mark.parametrize("family", models.FAMILIES)
def test_sizes_are_the_servers_but_for_its_wider_conv_state(family, folder_of, make_rig):
    served = make_rig(family, kv_cache_dtype="float32").pool.geometry.layout
    planned = read_sizing(str(folder_of(family)), "float32").layout
    conv_values = {"qwen3_5": 2 * 192 * 3, "granite": 2 * 192 * 3, "all_three": 192 * 3}
    conv_values |= dict.fromkeys(["qwen3_5_moe", "qwen3_next", "kimi_linear"], 2 * 192 * 3)
    conv_values |= {"nemotron_h": 2 * 192 * 3, "lfm2": 2 * 64 * 2}
    widened = planned.recurrent_bytes + 2 * conv_values.get(family, 0)
    assert replace(planned, recurrent_bytes=widened) == served


@pytest.mark.parametrize("dtype", VALUE_BYTES)
@pytest.mark.parametrize("name", FRONTIER)
def test_sizes_of_the_frontier_models_are_exactly_the_servers(name, dtype, tmp_path):
    family, fields = FRONTIER[name]
    models.make_config(family, **fields).save_pretrained(tmp_path)
    options = EngineOptions(kv_cache_dtype=dtype)
    served = spec_from_config(open_source(str(tmp_path)), read_config(tmp_path, None), options)
    geometry = served.geometry
    planned = read_sizing(str(tmp_path), planned_dtype(dtype))
    assert planned.layout == geometry.layout
    pages = Geometry(planned.layout, planned.block_bytes, ())
    for kind in (StateClass.FULL, StateClass.WINDOW):
        assert pages.page_bytes(kind) == geometry.page_bytes(kind)
    if (name, dtype) == ("deepseek-v4-flash", "int8"):
        unpadded = planned.layout.size_bytes(StateClass.WINDOW, 32)
        assert pages.page_bytes(StateClass.WINDOW) > unpadded


@pytest.mark.parametrize("spelling", ["{}.0", '"{}"', '" {}.0"', "{}e0"])
def test_every_count_may_be_a_float_or_in_quotes(spelling, size):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4}}
    for model_type, fields in CASES:
        plain = BASE | fields | yarn | {"model_type": model_type}
        spelt = json.loads(json.dumps(plain), parse_int=lambda n: json.loads(spelling.format(n)))
        assert repr(size(spelt)) == repr(size(plain))


@pytest.mark.parametrize("junk", [None, 0, -1, True, 1.5, 10**30, "a\nb", [], [[]], {"a": []}])
def test_junk_in_any_field_is_ignored_or_refused_in_one_line(junk, size):
    refusals = []
    for model_type, fields in dict(CASES).items():
        fields = BASE | fields | {"model_type": model_type}
        for name in fields | FAMILIES[model_type].defaults | {"layer_types": 0, "rope_scaling": 0}:
            try:
                layout = size(fields | {name: junk}).layout
            except SetupError as error:
                refusals.append(str(error))
            else:
                assert all(type(n) is int and n >= 0 for n in astuple(layout) if n is not None)
    assert refusals
    assert not [message for message in refusals if "\n" in message]
