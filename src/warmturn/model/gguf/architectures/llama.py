"""Llama with Mistral and Mixtral, which llama.cpp gives its name, and SmolLM3 and the Qwens."""

from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.settings import Settings


def llama(model: Conversion) -> Settings:
    if experts := model.get("expert_count", 0):
        chosen = model.get("expert_used_count")
        config = model.config("mixtral", num_local_experts=experts, num_experts_per_tok=chosen)
    else:
        config = model.config("llama", **_biases(model))
    model.rename()
    model.unpair_rotary_rows()
    return config


def mistral3(model: Conversion) -> Settings:
    """It is Ministral 3 if its queries grow with their position, and otherwise Mistral."""
    rope = model.rope()
    if strength := model.get("rope.scaling.yarn_log_multiplier", 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
    if growth := model.get("attention.temperature_scale", 0.0):
        rope["llama_4_scaling_beta"] = growth
    model_type = "ministral3" if growth else "mistral"
    config = model.config(model_type, rope_parameters=rope, sliding_window=None)
    model.rename()
    model.unpair_rotary_rows()
    return config


def smollm3(model: Conversion) -> Settings:
    """Older files do not say which layers have no rope. It is every fourth."""
    usual = [(layer + 1) % 4 > 0 for layer in range(model.layers)]
    uses_rope = list(map(int, model.get("attention.rope_pattern", usual)))
    config = model.config("smollm3", no_rope_layers=uses_rope, **_biases(model))
    model.rename()
    model.unpair_rotary_rows()
    return config


def qwen2(model: Conversion) -> Settings:
    config = model.config("qwen2")
    model.rename()
    return config


def qwen3(model: Conversion) -> Settings:
    """It is also the text model of Qwen3-VL."""
    config = model.config("qwen3", attention_bias=_biases(model)["attention_bias"])
    model.rename()
    return config


def qwen3_moe(model: Conversion) -> Settings:
    config = model.config(
        "qwen3_moe",
        num_experts=model.get("expert_count"),
        num_experts_per_tok=model.get("expert_used_count"),
        moe_intermediate_size=model.tensors["blk.0.ffn_down_exps.weight"].shape[-1],
        norm_topk_prob=model.get("expert_weights_norm", True),
    )
    model.rename()
    return config


def _biases(model: Conversion) -> dict[str, bool]:
    return {
        "attention_bias": model.has_qkv_bias,
        "mlp_bias": "blk.0.ffn_up.bias" in model.tensors,
    }
