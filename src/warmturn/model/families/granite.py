"""Granite 4 hybrid: Mamba-2 and attention, with scaled embeddings, residuals and logits."""

import math

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder
from warmturn.model.mamba import Mamba2
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.rope import read_rope


def granite_hybrid(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "num_local_experts", 0)
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "normalization_function", "rmsnorm")
    fields.require(config, "position_embedding_type", "nope", "rope")
    heads, kv_heads, head_dim = fields.heads(config)
    full = AttentionLayer(
        heads,
        kv_heads,
        head_dim,
        scale=fields.number(config, "attention_multiplier"),
        rope=read_rope(config, head_dim) if config.position_embedding_type == "rope" else None,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    mamba: Block = Mamba2(
        heads=fields.size(config, "mamba_n_heads"),
        head_dim=fields.size(config, "mamba_d_head"),
        groups=fields.size(config, "mamba_n_groups"),
        state_dim=fields.size(config, "mamba_d_state"),
        conv_taps=fields.size(config, "mamba_d_conv", least=2),
        conv_bias=config.mamba_conv_bias,
        bias=config.mamba_proj_bias,
        eps=config.rms_norm_eps,
        dt_limits=config.time_step_limit or (0.0, math.inf),
    )
    mlp = Mlp(
        config.shared_intermediate_size,
        Activation.SILU,
        name="shared_mlp",
        inputs=("input_linear",),
        output="output_linear",
    )
    return Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, linear_attention=mamba, full_attention=full),
        mlp,
        RMSNorm(config.rms_norm_eps),
        embedding_scale=fields.number(config, "embedding_multiplier"),
        residual_scale=fields.number(config, "residual_multiplier"),
        logit_scale=1 / fields.number(config, "logits_scaling"),
    )
