"""Step-3.5 and 3.7. Full attention turns half of each head, and only its rope is scaled."""

from warmturn.errors import SetupError
from warmturn.model.gguf.architectures.common import SIGMOID, Conversion
from warmturn.model.settings import Settings


def step(model: Conversion) -> Settings:
    model.require("expert_gating_func", 0, SIGMOID)
    kinds = model.sliding_layer_types()
    heads = dict(zip(kinds, model.by_layer("attention.head_count"), strict=True))
    if [heads[kind] for kind in kinds] != model.by_layer("attention.head_count"):
        raise SetupError("step35.attention.head_count must be the same in layers of one type")
    full_rope: Settings = model.rope() | {"partial_rotary_factor": 0.5}
    for field in full_rope.keys() & {"short_factor", "long_factor"}:  # The file pads them.
        full_rope[field] = full_rope[field][: model.head_dim // 4]
    sliding_rope = {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", 10_000.0)}
    is_sparse = [model.has("ffn_gate_inp.weight", layer=layer) for layer in range(model.layers)]
    config = model.config(
        "step3p5",
        pad_token_id=0,  # Nothing uses it, but transformers requires one.
        allow_global_per_layer_attribute_access=True,  # Its check of LongRoPE needs this.
        layer_types=kinds,
        sliding_window=model.get("attention.sliding_window"),
        num_attention_heads=heads["full_attention"],
        num_sliding_attention_heads=heads.get("sliding_attention"),
        rope_parameters={"full_attention": full_rope, "sliding_attention": sliding_rope},
        mlp_layer_types=["sparse" if each else "dense" for each in is_sparse],
        n_routed_experts=model.get("expert_count"),
        num_experts_per_tok=model.get("expert_used_count"),
        moe_intermediate_size=model.inner_width("ffn_down_exps"),
        share_expert_dim=model.inner_width("ffn_down_shexp"),
        moe_router_scaling_factor=model.get("expert_weights_scale", 0.0) or 1.0,
        norm_expert_weight=model.get("expert_weights_norm", False),
        swiglu_limits=model.by_layer("swiglu_clamp_exp", 0.0),
        swiglu_limits_shared=model.by_layer("swiglu_clamp_shexp", 0.0),
    )
    model.rename({"attn_gate": "self_attn.g_proj"})
    model.unshift_norms("norm.weight")
    return config
