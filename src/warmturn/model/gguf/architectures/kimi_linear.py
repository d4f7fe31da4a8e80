"""Kimi Linear, whose layers of Kimi Delta Attention have no KV heads."""

from warmturn.model.gguf.architectures import deepseek
from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.settings import Settings

_NAMES = {
    **{f"ssm_conv1d_{each}": f"self_attn.{each}_conv1d" for each in "qkv"},
    **{f"ssm_{each}": f"self_attn.{each}_proj" for each in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
}


def kimi_linear(model: Conversion) -> Settings:
    router = deepseek.router_fields(model, normalises=True)
    router["num_local_experts"] = router.pop("n_routed_experts")
    taps = model.get("ssm.conv_kernel")
    config = model.config(
        "kimi_linear",
        rope_parameters=None,
        layer_types=model.hybrid_layer_types("linear_attention"),
        first_k_dense_replace=model.get("leading_dense_block_count", 0),
        linear_num_heads=model.one_value("attention.head_count"),
        linear_head_dim=model.get("kda.head_dim"),
        linear_conv_kernel_dim=taps,
        **deepseek.latent_fields(model),
        **router,
    )
    deepseek.rename_latent(model, _NAMES)
    model.restore_decay_rates()
    model.reshape((1, 1, -1, 1), "A_log")
    model.reshape((-1, 1, taps), "conv1d.weight")
    return config
