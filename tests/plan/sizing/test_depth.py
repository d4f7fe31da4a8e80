"""The position at which prefill is half as fast, against the weights that `transformers` makes."""

import pytest
import torch
import transformers

from warmturn.plan.sizing import read_sizing


@pytest.mark.parametrize(
    ("model_type", "per_position"),
    [
        ("llama", 32 * 32 * 256),
        ("gpt_oss", 18 * 64 * 128),
        ("qwen3_next", 12 * 16 * 512),
        ("deepseek_v3", 61 * 128 * 320),
    ],
)
def test_estimate_is_near_the_active_weights(model_type, per_position, tmp_path):
    config = transformers.AutoConfig.for_model(model_type)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config).layers
    active = sum(
        each.numel() * (config.num_experts_per_tok / len(each) if ".experts." in name else 1)
        for name, each in layers.named_parameters()
    )
    estimate = read_sizing(str(tmp_path)).doubling_tokens
    assert estimate == pytest.approx(active / per_position, rel=0.1)
