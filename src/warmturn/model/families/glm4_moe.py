"""GLM-4 MoE: grouped-query attention with a partial rope, and DeepSeek's experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.families import deepseek, llama
from warmturn.model.parts import RMSNorm


def glm4_moe(config: PreTrainedConfig) -> Decoder:
    full = replace(
        llama.attention(config, partial_rope=True),
        qk_norm=RMSNorm(config.rms_norm_eps) if config.use_qk_norm else None,
        qkv_bias=config.attention_bias,
    )
    mixers = fields.by_layer(config, full_attention=full)
    return deepseek.decoder(config, mixers, config.first_k_dense_replace)
