"""gpt-oss, whose experts llama.cpp transposes, and whose gate and up rows it separates."""

import torch
from torch import Tensor

from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.gguf.tensors import computed, of_expert
from warmturn.model.settings import Settings

_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    **{f"ffn_{each}_exps.bias": f"mlp.experts.{each}_proj_bias" for each in ("gate", "up", "down")},
}


def gpt_oss(model: Conversion) -> Settings:
    rope = model.rope()
    model.require("rope.freq_base_swa", rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # Older files omit it, but every gpt-oss has this.
    config = model.config(
        "gpt_oss",
        rope_parameters=rope,
        layer_types=model.sliding_layer_types(period=2),
        sliding_window=model.get("attention.sliding_window"),
        attention_bias=model.has_qkv_bias,
        intermediate_size=model.inner_width("ffn_down_exps"),
        num_local_experts=model.get("expert_count"),
        num_experts_per_tok=model.get("expert_used_count"),
    )
    model.rename(_NAMES)
    # The family takes a stack to be transposed, but reads a single expert's matrix as it is.
    for name, stack in model.named("experts.gate_proj", "experts.up_proj", "experts.down_proj"):
        del model.tensors[name]
        prefix, _, matrix = name.rpartition(".")
        for expert in range(stack.shape[0]):
            model.tensors[f"{prefix}.{expert}.{matrix}.weight"] = of_expert(stack, expert)
    for name, gate in model.named("gate_proj_bias"):
        del model.tensors[name]
        up = model.tensors.pop(name.replace("gate_proj", "up_proj"))
        both = computed(_interleaved, gate, up, shape=(gate.shape[0], 2 * gate.shape[-1]))
        model.tensors[name.replace("gate_proj", "gate_up_proj")] = both
    return config


def _interleaved(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate, up], -1)
