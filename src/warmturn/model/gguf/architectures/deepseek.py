"""DeepSeek V3, whose name llama.cpp also gives to Kimi K2 and GLM-4 MoE Lite, and GLM-4 MoE."""

from warmturn.errors import SetupError
from warmturn.model.gguf.architectures.common import SIGMOID, SOFTMAX, Conversion
from warmturn.model.gguf.tensors import decoded
from warmturn.model.settings import Settings

_LATENT_NAMES = {
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{each}_norm": f"self_attn.{each}_layernorm" for each in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}


def deepseek_v3(model: Conversion) -> Settings:
    latent = latent_fields(model)
    rope = model.rope(latent["qk_rope_head_dim"])
    # The file has a tenth of `mscale_all_dim`, and llama.cpp takes `mscale` to be the same.
    if strength := 10 * model.get("rope.scaling.yarn_log_multiplier", 0.0):
        rope |= {"mscale": strength, "mscale_all_dim": strength}
    config = model.config(
        "deepseek_v3", rope_parameters=rope, rope_interleave=True, **latent, **_stack_fields(model)
    )
    rename_latent(model)
    return config


def glm4_moe(model: Conversion) -> Settings:
    config = model.config(
        "glm4_moe",
        attention_bias=model.has_qkv_bias,
        use_qk_norm=model.has("attn_q_norm.weight"),
        **model.partial_rope(),
        **_stack_fields(model),
    )
    model.rename()
    return config


def latent_fields(model: Conversion) -> Settings:
    """The sizes of latent attention. Older files have them in the keys of ordinary attention."""
    rope_dim = model.get("rope.dimension_count")
    key_dim = model.get("attention.key_length_mla", 0) or model.get("attention.key_length")
    value_dim = model.get("attention.value_length_mla", 0) or model.get("attention.value_length")
    return {
        "num_key_value_heads": model.one_value("attention.head_count"),
        "head_dim": rope_dim,
        "q_lora_rank": model.inner_width("attn_q_b") or None,
        "kv_lora_rank": model.get("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
    }


def rename_latent(model: Conversion, names: dict[str, str] | None = None) -> None:
    """Newer files have the latent's expansion in two halves, and some have the whole as well."""
    model.rename(_LATENT_NAMES | (names or {}))
    for name, keys in model.named("k_b_proj.weight"):
        if name.replace("k_b_proj", "kv_b_proj") in model.tensors:
            del model.tensors[name]
            del model.tensors[name.replace("k_b_proj", "v_b_proj")]
        else:
            model.tensors[name] = decoded(keys)


def router_fields(model: Conversion, normalises: bool = False) -> Settings:
    """The fields of DeepSeek's router, and the sizes of its experts."""
    # Some files omit the function. A router with a bias for choosing always has a sigmoid.
    usual = SIGMOID if model.has("exp_probs_b.bias") else SOFTMAX
    if (model.get("expert_gating_func", 0) or usual) != SIGMOID:
        raise SetupError(
            f"{model.architecture}.expert_gating_func must be a sigmoid with a bias, as in "
            "DeepSeek V3; models such as DeepSeek V2 are not supported"
        )
    groups = model.get("expert_group_count", 0) or 1
    return {
        "n_routed_experts": model.get("expert_count"),
        "num_experts_per_tok": model.one_value("expert_used_count"),
        "moe_intermediate_size": model.one_value("expert_feed_forward_length"),
        "n_shared_experts": model.get("expert_shared_count"),
        "n_group": groups,
        "topk_group": model.get("expert_group_used_count") if groups > 1 else 1,
        "norm_topk_prob": model.get("expert_weights_norm", normalises),
        "routed_scaling_factor": model.get("expert_weights_scale", 0.0) or 1.0,
    }


def _stack_fields(model: Conversion) -> Settings:
    dense_layers = model.get("leading_dense_block_count", 0)
    return router_fields(model) | {"first_k_dense_replace": dense_layers}
