"""Every kernel compiles for each GPU at the shapes of real models, with no GPU at hand.

`--configs DIR` compiles for each published `config.json` in a folder instead.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.support import models
from tests.support.models import FULL, LINEAR, SLIDING
from warmturn.errors import SetupError
from warmturn.kernels import gpu
from warmturn.model.config import read_config

pytestmark = pytest.mark.slow


def sizes(hidden, inner, heads, kv_heads, vocabulary, **more):
    return more | {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


def delta(value_heads):
    dims = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    return dims | heads | {"layer_types": [LINEAR, FULL, LINEAR]}


# Each model's widths, on the few layers of its family's tiny config.
SHAPES = {
    "Llama-3.1-8B": ("llama", sizes(4096, 14336, 32, 8, 128256)),
    "Qwen3.5-27B": ("qwen3_5", sizes(5120, 17408, 24, 4, 248320, **delta(48))),
    "Qwen3.5-35B-A3B": (
        "qwen3_5_moe",
        sizes(2048, 512, 16, 2, 248320, **delta(32), num_experts=256, num_experts_per_tok=8)
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    ),
    "Gemma-4-26B-A4B": (
        "gemma4",
        sizes(2816, 2112, 16, 8, 262144, head_dim=256, global_head_dim=512, sliding_window=1024)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
        | {"moe_intermediate_size": 704, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss-120b": (
        "gpt_oss",
        sizes(2880, 2880, 64, 8, 201088, head_dim=64, sliding_window=128)
        | {"num_local_experts": 128, "num_experts_per_tok": 4},
    ),
    "Nemotron-3-Nano": (
        "nemotron_h",
        sizes(2688, 1856, 32, 2, 131072, head_dim=128, n_routed_experts=128, num_experts_per_tok=6)
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
        | {"moe_latent_size": None},
    ),
    "Step-3.7-Flash": (
        "step3p7",
        sizes(4096, 11264, 64, 8, 128896, head_dim=128, num_sliding_attention_heads=96)
        | {"n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 1280}
        | {
            "share_expert_dim": 1280,
            "sliding_window": 512,
            "layer_types": [SLIDING, FULL, SLIDING],
        },
    ),
    "Kimi-K3": (
        "kimi_k3",
        sizes(7168, 33792, 96, 96, 163840, q_lora_rank=1536, routed_expert_hidden_size=3584)
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
        | {"num_experts": 896, "num_experts_per_token": 16, "moe_intermediate_size": 3072}
        | {"linear_attn_config": models.K3_DELTA | {"num_heads": 96, "head_dim": 128}},
    ),
    "Kimi-Linear-48B": (
        "kimi_linear",
        sizes(2304, 9216, 32, 32, 163840, linear_num_heads=32, linear_head_dim=128)
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
        | {"num_local_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 1024},
    ),
    "GLM-5": (
        "glm5",
        sizes(6144, 12288, 64, 64, 154880, q_lora_rank=2048, first_k_dense_replace=3)
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048},
    ),
    "DeepSeek-V4-Flash": (
        "deepseek_v4",
        sizes(4096, 2048, 64, 1, 129280, head_dim=512, partial_rotary_factor=0.125)
        | {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128}
        | {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
        | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
        | {"compress_rates": {models.CSA: 4, models.HCA: 128}},
    ),
    "Ministral-3-8B": (
        "mistral",
        sizes(4096, 14336, 32, 8, 131072, head_dim=128, sliding_window=None)
        | {
            "model_type": "ministral3",
            "rope_parameters": models.YARN | {"llama_4_scaling_beta": 0.1},
        },
    ),
}
# Beside bfloat16 throughout: a model, its KV dtype and its weights' coding.
QUANTISED = [
    ("Llama-3.1-8B", "int8", "Q4_K"),
    ("Llama-3.1-8B", "fp8", "fp8"),
    ("Llama-3.1-8B", "float32", "awq"),
    ("gpt-oss-120b", "bfloat16", "mxfp4"),
    ("GLM-5", "int8", None),
]
PRODUCTS = ("matmul", "attend", "score_entries", "attend_to_entries")
MERGES = ("merge_spans", "merge_entry_spans")
POOLING = ("compress", "compress_segments")
HOT = {*PRODUCTS, *MERGES, *POOLING, "scan", "conv", "select_entries", "merge_ranges"}


def save_with_head(model, folder):
    """The head has the model's widths, and a layer with each kind of mask on its blocks."""
    shutil.copytree(model, folder)
    layers = SHAPES[model.name][1] | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
    layers |= {"use_sliding_window": True, "sliding_window": 2048}
    head = {"transformer_layer_config": layers, "aux_hidden_state_layer_ids": [0, 1]}
    (folder / "head").mkdir()
    (folder / "head/config.json").write_text(json.dumps(head | {"mask_token_id": 0}))


@pytest.fixture(scope="module")
def cases(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for name, (family, overrides) in SHAPES.items():
        models.make_config(family, **overrides).save_pretrained(root / name)
    save_with_head(root / "Llama-3.1-8B", root / "DFlash")
    found = [(name, "bfloat16", None) for name in (*SHAPES, "DFlash")] + QUANTISED
    for path in Path(request.config.getoption("--configs") or root).glob("*.json"):
        name = f"published-{path.stem}"
        (root / name).mkdir()
        shutil.copy(path, root / name / "config.json")
        try:
            read_config(root / name, None)
        except SetupError:  # It is not served.
            continue
        found.append((name, "bfloat16", None))
    return [(str(root / name), *rest) for name, *rest in found]


@pytest.fixture(scope="module", params=["sm_80", "sm_90", "sm_100", "gfx942", "gfx950"])
def compiled(request, cases):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compiling", request.param, json.dumps(cases)]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, env=variables, cwd=root))


def named(compiled, *names):
    found = [each for each in compiled["kernels"].values() if each["name"] in names]
    assert found
    return found


def test_every_kernel_that_is_launched_has_been_compiled(compiled):
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"\b(?:Launch|tiled)\(\s*(?:\w+\.)?(\w+),", source)) - {"kernel"}
    assert {each["name"] for each in compiled["kernels"].values()} == launched


def test_every_kernel_fits_in_shared_memory(compiled):
    limit = compiled["shared_bytes"]
    assert [each for each in compiled["kernels"].values() if each["shared_bytes"] > limit] == []


def test_products_run_on_tensor_cores(compiled):
    products = [each for each in named(compiled, *PRODUCTS) if not each["is_precise"]]
    assert [each for each in products if not each["instructions"]] == []


def test_hot_kernels_do_not_spill(compiled):
    hot = [each for each in named(compiled, *HOT) if not each["is_precise"]]
    assert [each for each in hot if each["spilled_bytes"]] == []


def test_variants_that_must_agree_add_in_the_same_order(compiled):
    """Only products have variants. They use one instruction, fed in one order, and no other sum."""
    groups = [[compiled["kernels"][key] for key in keys] for keys in compiled["variants"]]
    several = [group for group in groups if len(group) > 1]
    assert {each["name"] for group in several for each in group} == {"matmul"}
    for group in several:
        orders = {(*each["instructions"], *each["operand_widths"]) for each in group}
        assert len(orders) == 1, group
    without_sums = named(compiled, "matmul", *MERGES, *POOLING)
    assert not any(each["float_reductions"] for each in without_sums)
    assert all(each["float_reductions"] for each in named(compiled, "norm"))  # It can see one.
    fusing = [each for each in named(compiled, *HOT) if each["may_fuse"]]
    assert [each for each in fusing if not each["is_precise"]] == []  # A float32 dot has FMAs.
