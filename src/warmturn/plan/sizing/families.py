"""For each `model_type`: its pattern of layers, what each keeps, and `transformers`' defaults."""

from collections.abc import Mapping
from typing import Any

from warmturn.plan.sizing import mixers, patterns
from warmturn.plan.sizing.mixers import Mixer
from warmturn.plan.sizing.patterns import (
    CONV,
    FULL,
    HEAVY,
    INDEXED,
    LINEAR,
    SHARED,
    SLIDING,
    SPARSE,
    Pattern,
)


class FamilySizing:
    """How to size one family: its pattern of layers, what each type keeps, and its defaults.

    A default of None says only that the family knows the field.
    """

    def __init__(self, pattern: Pattern, mixers: Mapping[str, Mixer], **defaults: Any):
        self.pattern = pattern
        self.mixers = mixers
        self.defaults = defaults

    def but(self, **defaults: Any) -> "FamilySizing":
        return FamilySizing(self.pattern, self.mixers, **(self.defaults | defaults))


_ATTENTION: dict[str, Mixer] = {FULL: mixers.attention, SLIDING: mixers.sliding}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": None}
_INDEXER = {"index_head_dim": 128, "index_topk": None}
_GEMMA = {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_QWEN = {"sliding_window": 4096, "max_window_layers": 28}

_LLAMA = FamilySizing(patterns.all_full, {FULL: mixers.attention})
_MISTRAL = FamilySizing(patterns.mistral, _ATTENTION, num_key_value_heads=8, sliding_window=4096)
_QWEN2 = FamilySizing(patterns.qwen2, _ATTENTION, num_key_value_heads=32, **_QWEN)
_DEEPSEEK = FamilySizing(patterns.all_full, {FULL: mixers.latent}, **_LATENT)
_LFM2 = FamilySizing(
    patterns.lfm2,
    {FULL: mixers.attention, CONV: mixers.short_conv},
    num_key_value_heads=8,
    conv_L_cache=3,
)
_GEMMA4 = FamilySizing(
    patterns.gemma4,
    {FULL: mixers.gemma4_global, SLIDING: mixers.sliding, SHARED: mixers.stateless},
    **_GEMMA | {"sliding_window": 512},
    global_head_dim=512,
    num_kv_shared_layers=0,
    per_layer_config=None,
)
_QWEN3_NEXT = FamilySizing(
    patterns.qwen3_next,
    _ATTENTION | {LINEAR: mixers.gated_delta},
    full_attention_interval=4,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_conv_kernel_dim=4,
)
_DEEPSEEK_V4 = FamilySizing(
    patterns.deepseek_v4,
    {
        SLIDING: mixers.latent_window,
        SPARSE: mixers.compressed_sparse,
        HEAVY: mixers.heavily_compressed,
    },
    **_INDEXER,
    head_dim=512,
    o_groups=8,
    sliding_window=128,
    compress_ratios=None,
    compress_rates={SPARSE: 4, HEAVY: 128},
)

FAMILIES = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "granitemoeshared": _LLAMA,
    "minimax_m2": _LLAMA.but(num_key_value_heads=8, head_dim=128),
    "qwen3_vl_text": _LLAMA.but(num_key_value_heads=32, head_dim=128),
    "qwen3_vl_moe_text": _LLAMA.but(num_key_value_heads=16),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "glm4_moe": _LLAMA.but(num_key_value_heads=8),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": _MISTRAL.but(sliding_window=None, head_dim=128),
    "mixtral": _MISTRAL.but(sliding_window=None),
    "phi3": FamilySizing(patterns.phi3, _ATTENTION, sliding_window=None),
    "qwen2": _QWEN2,
    "qwen2_moe": FamilySizing(patterns.qwen2_moe, _ATTENTION, num_key_value_heads=16, **_QWEN),
    "qwen3": _QWEN2.but(head_dim=128),
    "qwen3_moe": FamilySizing(patterns.qwen3_moe, _ATTENTION, num_key_value_heads=4, **_QWEN),
    "smollm3": FamilySizing(
        patterns.smollm3,
        _ATTENTION,
        num_key_value_heads=4,
        sliding_window=None,
        no_rope_layer_interval=4,
    ),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT.but(num_key_value_heads=4, sliding_window=None),
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "gemma2": FamilySizing(patterns.alternating, _ATTENTION, **_GEMMA),
    "gemma3_text": FamilySizing(
        patterns.gemma3,
        _ATTENTION,
        **_GEMMA,
        sliding_window_pattern=6,
        num_attention_heads=8,  # published configs leave out even these two
        max_position_embeddings=131072,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4.but(sliding_window=1024),
    "gpt_oss": FamilySizing(
        patterns.alternating, _ATTENTION, num_key_value_heads=8, head_dim=64, sliding_window=128
    ),
    "step3p5": FamilySizing(
        patterns.step,
        {FULL: mixers.step_attention, SLIDING: mixers.step_sliding},
        num_key_value_heads=8,
        head_dim=128,
        sliding_window=None,
        per_layer_config=None,
    ),
    "granitemoehybrid": FamilySizing(
        patterns.granite_hybrid,
        {FULL: mixers.attention, LINEAR: mixers.mamba2},
        mamba_n_heads=128,
        mamba_d_head="auto",
        mamba_expand=2,
        mamba_n_groups=1,
        mamba_d_state=256,
        mamba_d_conv=4,
    ),
    "nemotron_h": FamilySizing(
        patterns.nemotron_h,
        {
            FULL: mixers.attention,
            LINEAR: mixers.mamba2,
            "moe": mixers.stateless,
            "mlp": mixers.stateless,
        },
        hybrid_override_pattern=None,
        num_key_value_heads=8,
        head_dim=128,
        mamba_num_heads=128,
        mamba_head_dim=64,
        n_groups=8,
        ssm_state_size=128,
        conv_kernel=4,
        mamba_ssm_cache_dtype="float32",
    ),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "deepseek_v32": FamilySizing(
        patterns.all_indexed, {INDEXED: mixers.indexed}, **_LATENT, **_INDEXER
    ),
    "glm_moe_dsa": FamilySizing(
        patterns.glm_dsa,
        {INDEXED: mixers.indexed, FULL: mixers.sparse_latent},
        **_LATENT,
        **_INDEXER,
        index_topk_freq=1,
        index_skip_topk_offset=2,
    ),
    "deepseek_v4": _DEEPSEEK_V4,
    "deepseek_ref": _DEEPSEEK_V4,
    "kimi_linear": FamilySizing(
        patterns.kimi_linear,
        {FULL: mixers.kimi_latent, LINEAR: mixers.kimi_delta},
        **_LATENT,
        linear_attn_config=None,
        linear_num_heads=32,
        linear_head_dim=128,
        linear_conv_kernel_dim=4,
    ),
}

# Multimodal models, with the family of a `text_config` that does not name its own.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "step3p7": "step3p5",
}

# These models' conv state is counted as warmturn serve keeps it. Others' is in 16 bits, as in vLLM.
CONV_DTYPES = {"kimi_k3": "float32"}
