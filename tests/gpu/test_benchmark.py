"""The GPU benchmark runs at a tiny shape in the interpreter, and its limits are right."""

import json
import re

import pytest

from benchmarks import gpu
from benchmarks.random_weights import _tensors
from warmturn.model.config import read_config
from warmturn.model.decoder import record
from warmturn.model.source import Source
from warmturn.model.weights import Weights

TINY = gpu.SHAPES["Qwen3.5-35B-A3B"] | {
    "vocab_size": 272,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def recorded(name, folder):
    (folder / "config.json").write_text(json.dumps(gpu.SHAPES[name]))
    config = read_config(folder)
    weights = Weights(_tensors("meta", Source(str(folder)), [], config))
    recording = record(config.decoder, weights, config.tied, "bfloat16")
    weights.check()
    return weights, recording


@pytest.mark.slow
def test_table_has_a_figure_from_each_side_and_a_limit(capsys):
    cells = (gpu.Cell(2, 2, 2), gpu.Cell(1, 4, 1))
    gpu.compare("tiny", TINY, cells, "cpu", 1, gpu.hardware_limits("cpu", 32))
    rows = re.findall(r"^\| (\w+) [^|]+(?:\| [\d.,]+ ){3}\|", capsys.readouterr().out, re.MULTILINE)
    assert rows == ["Decode", "Prefill"]


@pytest.mark.parametrize(("name", "billions"), [("Qwen3-8B", 8.2), ("Qwen3.5-35B-A3B", 34.7)])
def test_shapes_have_the_published_sizes(name, billions, tmp_path):
    weights, _ = recorded(name, tmp_path)
    assert round(weights.parameters / 1e9, 1) == billions


def test_decoding_is_limited_by_the_weights_read_and_prefill_by_the_products(tmp_path):
    _, recording = recorded("Qwen3-8B", tmp_path)
    decode, _, prefill = (gpu.least_step_s(recording, cell, 3e12, 4e14) for cell in gpu.CELLS)
    assert decode == pytest.approx(2 * 7.57e9 / 3e12, rel=0.01)  # All but the embedding is read.
    products = 6.95e9 - 0.15e9  # The last layer's MLP runs only for the last token.
    assert prefill == pytest.approx(4096 * (products + 36 * 4096 * 4096) / 4e14, rel=0.01)
