"""Granite. Its tensors say whether it has experts and Mamba-2, which its name does not always."""

from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.gguf.architectures.mamba import rename_with_mamba
from warmturn.model.settings import Settings


def granite(model: Conversion) -> Settings:
    has_rope = model.get("rope.scaling.finetuned", True)  # llama.cpp borrows this key as a switch.
    fields = {
        "position_embedding_type": "rope" if has_rope else "nope",
        "attention_bias": model.has_qkv_bias,
        "attention_multiplier": model.get("attention.scale", 0.0) or model.head_dim**-0.5,
        "embedding_multiplier": model.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": model.get("residual_scale", 0.0) or 1.0,
        "logits_scaling": model.get("logit_scale", 0.0) or 1.0,
        "intermediate_size": model.inner_width("ffn_down_exps") or model.inner_width("ffn_down"),
    }
    has_experts = model.has("ffn_down_exps.weight")
    suffix = "_shexp" if has_experts else ""
    mixture = {
        "num_local_experts": model.get("expert_count") if has_experts else 0,
        "num_experts_per_tok": model.get("expert_used_count", 0),
        "shared_intermediate_size": model.inner_width(f"ffn_down{suffix}"),
    }
    names = {
        "ffn_gate_inp": "mlp.router",
        f"ffn_gate{suffix}": "shared_mlp.gate_proj",
        f"ffn_up{suffix}": "shared_mlp.up_proj",
        f"ffn_down{suffix}": "shared_mlp.output_linear",
    }
    if model.has("ssm_in.weight"):
        config = model.config("granitemoehybrid", **fields, **mixture, **_mamba_fields(model))
        rename_with_mamba(model, "mamba", names)
    elif has_experts:
        config = model.config("granitemoeshared", **fields, **mixture)
        model.rename(names)
    else:
        config = model.config("granite", mlp_bias=model.has("ffn_up.bias"), **fields)
        model.rename()
    model.unpair_rotary_rows()
    return config


def _mamba_fields(model: Conversion) -> Settings:
    heads = model.get("ssm.time_step_rank")
    width = model.get("ssm.inner_size")
    return {
        "layer_types": model.hybrid_layer_types("linear_attention"),
        "mamba_n_heads": heads,
        "mamba_d_head": width // heads,
        "mamba_expand": width // model.get("embedding_length"),
        "mamba_n_groups": model.get("ssm.group_count"),
        "mamba_d_state": model.get("ssm.state_size"),
        "mamba_d_conv": model.get("ssm.conv_kernel"),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
    }
