"""Nemotron-H, with or without experts. It has no rope, so its rows of Q and K may stay paired."""

from warmturn.model.gguf.architectures import deepseek
from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.gguf.architectures.mamba import rename_with_mamba
from warmturn.model.settings import Settings

_NAMES = {
    "attn_norm": "norm",
    **{f"attn_{each}": f"mixer.{each}_proj" for each in "qkv"},
    "attn_output": "mixer.o_proj",
    **{f"ffn_{each}": f"mixer.{each}_proj" for each in ("up", "down")},
    **{f"ffn_{each}_shexp": f"mixer.shared_experts.{each}_proj" for each in ("up", "down")},
    **{f"ffn_{each}_exps.weight": f"mixer.experts.{each}_proj" for each in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_LAYER_TYPES = {
    "ssm_in": "linear_attention",
    "attn_output": "full_attention",
    "ffn_gate_inp": "moe",
}


def nemotron_h(model: Conversion) -> Settings:
    kinds = [_layer_type(model, layer) for layer in range(model.layers)]
    eps = model.get("attention.layer_norm_rms_epsilon", 0.0)
    eps = eps or model.get("attention.layer_norm_epsilon")
    heads = model.get("ssm.time_step_rank")
    experts = {}
    if "moe" in kinds:
        experts = deepseek.router_fields(model) | {
            "moe_shared_expert_intermediate_size": model.inner_width("ffn_down_shexp"),
            "moe_latent_size": model.get("moe_latent_size", 0) or None,
        }
    config = model.config(
        "nemotron_h",
        layers_block_type=kinds,
        rope_parameters=None,
        rms_norm_eps=eps,
        layer_norm_epsilon=eps,
        intermediate_size=model.inner_width("ffn_down") or model.one_value("feed_forward_length"),
        mamba_num_heads=heads,
        mamba_head_dim=model.get("ssm.inner_size") // heads,
        n_groups=model.get("ssm.group_count"),
        ssm_state_size=model.get("ssm.state_size"),
        conv_kernel=model.get("ssm.conv_kernel"),
        use_conv_bias=model.has("ssm_conv1d.bias"),
        use_bias=model.has("ssm_in.bias"),
        **experts,
    )
    rename_with_mamba(model, "mixer", _NAMES)
    return config


def _layer_type(model: Conversion, layer: int) -> str:
    found = (
        kind for name, kind in _LAYER_TYPES.items() if model.has(f"{name}.weight", layer=layer)
    )
    return next(found, "mlp")
