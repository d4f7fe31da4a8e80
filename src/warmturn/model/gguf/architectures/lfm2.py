"""LFM2, with or without experts. Its convolution layers have no KV heads."""

from warmturn.model.gguf.architectures.common import SIGMOID, Conversion
from warmturn.model.settings import Settings

_NAMES = {
    "token_embd_norm": "norm",  # Despite its name, it is the last norm.
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    **{f"shortconv.{each}": f"conv.{each}" for each in ("in_proj", "conv", "out_proj")},
    "exp_probs_b.bias": "mlp.expert_bias",
}


def lfm2(model: Conversion) -> Settings:
    return _convert(model, "lfm2", {"block_auto_adjust_ff_dim": False})


def lfm2_moe(model: Conversion) -> Settings:
    model.require("expert_gating_func", SIGMOID)
    experts = {
        "num_dense_layers": model.get("leading_dense_block_count", 0),
        "num_experts": model.get("expert_count"),
        "num_experts_per_tok": model.get("expert_used_count"),
        "moe_intermediate_size": model.inner_width("ffn_down_exps"),
        "use_expert_bias": model.has("exp_probs_b.bias"),
        "norm_topk_prob": model.get("expert_weights_norm", True),
    }
    return _convert(model, "lfm2_moe", experts)


def _convert(model: Conversion, model_type: str, fields: Settings) -> Settings:
    taps = model.get("shortconv.l_cache")
    config = model.config(
        model_type,
        layer_types=model.hybrid_layer_types("conv"),
        norm_eps=model.get("attention.layer_norm_rms_epsilon"),
        conv_L_cache=taps,
        conv_bias=model.has("shortconv.conv.bias"),
        **fields,
    )
    model.rename(_NAMES)
    model.reshape((-1, 1, taps), "conv.conv.weight")
    return config
