"""Gemma 3 and Gemma 4. A file's rope is that of its layers of full attention."""

from warmturn.errors import SetupError
from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.settings import Settings

_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4_NAMES = _NAMES | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{
        f"ffn_{each}_exps.weight": f"experts.{each}_proj"
        for each in ("gate", "up", "down", "gate_up")
    },
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_LAYERS_OF_27B = 62
_UNROTATED = 1e20  # A frequency that is divided by more than this stands for none.


def gemma3(model: Conversion) -> Settings:
    """No file states the attention scale. Only in the 27B model is it not that of a head's size."""
    window = model.get("attention.sliding_window", 0)
    scalar = model.head_dim
    if model.layers == _LAYERS_OF_27B:
        scalar = model.get("embedding_length") // model.one_value("attention.head_count")
    kinds = model.sliding_layer_types(period=6) if window else ["full_attention"] * model.layers
    config = model.config(
        "gemma3_text",
        layer_types=kinds,
        sliding_window=window or None,
        query_pre_attn_scalar=scalar,
        **_shared_fields(model, model.rope()),
    )
    model.rename(_NAMES)
    model.unshift_norms("norm.weight")
    return config


def gemma4(model: Conversion) -> Settings:
    kinds = model.sliding_layer_types()
    if kinds[-1] != "full_attention":  # Transformers would change it.
        model.require("attention.sliding_window_pattern")
    kv_heads = model.by_layer("attention.head_count_kv")
    sliding_dim = model.get("attention.key_length_swa")
    model.require("rope.dimension_count_swa", sliding_dim)
    widths = model.by_layer("feed_forward_length")
    full_layers = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
    experts = model.get("expert_count", 0)
    config = model.config(
        "gemma4_text",
        layer_types=kinds,
        sliding_window=model.get("attention.sliding_window"),
        head_dim=sliding_dim,
        num_key_value_heads=kv_heads[kinds.index("sliding_attention")],
        per_layer_config={
            layer: {"head_dim": model.head_dim, "num_key_value_heads": kv_heads[layer]}
            for layer in full_layers
        },
        attention_k_eq_v=not model.has("attn_v.weight", "attn_qkv.weight", layer=full_layers[0]),
        num_kv_shared_layers=model.get("attention.shared_kv_layers", 0),
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        hidden_size_per_layer_input=model.get("embedding_length_per_layer_input"),
        vocab_size_per_layer_input=model.tensors["token_embd.weight"].shape[0],
        enable_moe_block=bool(experts),
        num_experts=experts,
        top_k_experts=model.get("expert_used_count", 0),
        moe_intermediate_size=model.inner_width("ffn_down_exps"),
        **_shared_fields(model, _proportional_rope(model)),
    )
    model.rename(_GEMMA4_NAMES)
    return config


def _shared_fields(model: Conversion, full_rope: Settings) -> Settings:
    sliding_rope = {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", 10_000.0)}
    return {
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": sliding_rope},
        "final_logit_softcapping": model.get("final_logit_softcapping", 0.0) or None,
    }


def _proportional_rope(model: Conversion) -> Settings:
    """The file divides the first frequencies by 1, and the rest by so much that they vanish."""
    rope = model.rope()
    divisors = rope.get("long_factor", [])
    rotated = divisors.count(1.0)
    if 2 * len(divisors) != model.head_dim or any(each < _UNROTATED for each in divisors[rotated:]):
        raise SetupError("the file's rope_freqs are not those of a proportional rope")
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": rotated / len(divisors),
    }
