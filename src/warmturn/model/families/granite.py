"""Granite, with scaled embeddings, residuals and logits. It may have experts, and Mamba-2."""

import math

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.mamba import Mamba2
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.residual import PlainResidual
from warmturn.model.rope import read_rope


def granite(config: PreTrainedConfig) -> Decoder:
    activation = fields.activation(config, "hidden_act")
    return _decoder(config, Mlp(config.intermediate_size, activation, config.mlp_bias))


def granite_moe(config: PreTrainedConfig) -> Decoder:
    return _decoder(config, _experts(config))


def granite_hybrid(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "normalization_function", "rmsnorm")
    mamba = Mamba2(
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
    mlp = _experts(config) if config.num_local_experts else _shared_mlp(config)
    fields.require(config, "position_embedding_type", "nope", "rope")
    return _decoder(config, mlp, config.position_embedding_type == "rope", linear_attention=mamba)


def _shared_mlp(config: PreTrainedConfig) -> Mlp:
    fields.require(config, "hidden_act", "silu", "swish")
    return Mlp(
        fields.size(config, "shared_intermediate_size"),
        Activation.SILU,
        name="shared_mlp",
        inputs=("input_linear",),
        output="output_linear",
    )


def _experts(config: PreTrainedConfig) -> Experts:
    fields.require(config, "hidden_act", "silu", "swish")
    return Experts(
        fields.size(config, "num_local_experts"),
        fields.size(config, "intermediate_size"),
        ExpertRouter(fields.size(config, "num_experts_per_tok"), "mlp.router"),
        shared=_shared_mlp(config) if getattr(config, "shared_intermediate_size", 0) else None,
    )


def _decoder(
    config: PreTrainedConfig, mlp: Block, has_rope: bool = True, **other_mixers: Block
) -> Decoder:
    fields.require(config, "position_embedding_type", "rope" if has_rope else "nope")
    heads, kv_heads, head_dim = fields.heads(config)
    full = AttentionLayer(
        heads,
        kv_heads,
        head_dim,
        scale=fields.number(config, "attention_multiplier"),
        rope=read_rope(config, head_dim) if has_rope else None,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    return Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, full_attention=full, **other_mixers),
        mlp,
        RMSNorm(config.rms_norm_eps),
        embedding_scale=fields.number(config, "embedding_multiplier"),
        residual=PlainResidual(fields.number(config, "residual_multiplier")),
        logit_scale=1 / fields.number(config, "logits_scaling"),
    )
