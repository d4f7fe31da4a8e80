"""Kimi Linear: Kimi Delta Attention, latent attention without positions, and experts.

Kimi K3's text model is the same, with fields that turn on attention residuals, latent experts, the
SiTU activation, a gate on latent attention, and a bound on the delta layers' decay.
"""

import math
from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Activation, ExpertScore
from warmturn.model import fields
from warmturn.model.decoder import Decoder, Hidden
from warmturn.model.delta import KimiDelta
from warmturn.model.experts import ExpertLatent, ExpertRouter, Experts
from warmturn.model.latent import LatentAttention
from warmturn.model.mtp import with_next_layer
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.residual import AttentionResiduals
from warmturn.model.settings import Settings

_DELTA_FIELDS = {
    *("kda_layers", "full_attn_layers", "num_heads", "head_dim", "short_conv_kernel_size"),
    *("gate_lower_bound", "use_full_rank_gate"),
}


def kimi_linear(config: PreTrainedConfig) -> Decoder:
    norm = RMSNorm(config.rms_norm_eps)
    dense = _mlp(config)
    experts = _experts(config, dense, norm)
    attention = _attention(config)
    mixers = {"linear_attention": _delta(config, norm), "full_attention": attention}
    decoder = Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, **mixers),
        fields.by_layer(config, "mlp_layer_types", sparse=experts, dense=dense),
        norm,
        hidden=Hidden.BEFORE_NORM,
        unused_layers=fields.mtp_layers(config),
    )
    decoder = with_next_layer(decoder, attention, experts)  # It has no attention residuals.
    if getattr(config, "attn_res_block_size", None) is None:
        return decoder
    run_layers = fields.size(config, "attn_res_block_size")
    residual = AttentionResiduals(decoder.hidden_size, len(decoder.mixers), run_layers, norm.eps)
    return replace(decoder, residual=residual)


def kimi_k3_settings(raw: Settings) -> Settings:
    """Transformers has no class for Kimi K3's wrapper, but can read the text model's config."""
    text = raw.get("text_config")
    if not isinstance(text, dict) or text.get("model_type") != "kimi_linear":
        raise SetupError("the config of a kimi_k3 needs a text_config of the type kimi_linear")
    return {"tie_word_embeddings": raw.get("tie_word_embeddings", False)} | text


def _attention(config: PreTrainedConfig) -> LatentAttention:
    fields.require(config, "attention_bias", False)
    fields.require(config, "mla_use_nope", True)
    fields.require(config, "num_key_value_heads", config.num_attention_heads)
    return LatentAttention(
        heads=fields.size(config, "num_attention_heads"),
        rank=fields.size(config, "kv_lora_rank"),
        key_dim=fields.size(config, "qk_nope_head_dim"),
        shared_dim=fields.size(config, "qk_rope_head_dim"),
        value_dim=fields.size(config, "v_head_dim"),
        query_rank=fields.optional_size(config, "q_lora_rank"),
        is_gated=bool(getattr(config, "mla_use_output_gate", False)),
    )


def _delta(config: PreTrainedConfig, norm: RMSNorm) -> Block:
    own = getattr(config, "linear_attn_config", None) or {}
    if unknown := own.keys() - _DELTA_FIELDS:
        raise SetupError(f"the linear_attn_config's {min(unknown)} is not supported")
    bound = own.get("gate_lower_bound")
    if bound is not None and not (isinstance(bound, int | float) and -math.inf < bound < 0):
        raise SetupError(f"the config's gate_lower_bound={bound!r} must be a number below 0")
    return KimiDelta(
        fields.size(config, "linear_num_heads"),
        fields.size(config, "linear_head_dim"),
        fields.size(config, "linear_conv_kernel_dim", least=2),
        norm,
        decay_bound=float(bound or 0),
        has_full_gate=bool(own.get("use_full_rank_gate")),
    )


def _mlp(config: PreTrainedConfig) -> Mlp:
    fields.require(config, "hidden_act", "silu", "swish", "situ")
    if config.hidden_act != "situ":
        return Mlp(config.intermediate_size, Activation.SILU)
    slope, limit = (
        unset if getattr(config, field, None) is None else fields.number(config, field)
        for field, unset in (("activation_situ_beta", 1.0), ("activation_situ_linear_beta", 0.0))
    )
    return Mlp(config.intermediate_size, Activation.SITU, slope=slope, limit=limit)


def _experts(config: PreTrainedConfig, dense: Mlp, norm: RMSNorm) -> Block:
    """They have the activation of the `dense` layers."""
    fields.require(config, "moe_router_activation_func", "sigmoid")
    fields.require(config, "topk_method", "noaux_tc")
    fields.require(config, "moe_layer_freq", 1)
    fields.require(config, "topk_group", config.n_group)  # so that no group is left out
    router = ExpertRouter(
        fields.size(config, "num_experts_per_tok"),
        bias="mlp.gate.e_score_correction_bias",
        score=ExpertScore.SIGMOID,
        normalise=config.norm_topk_prob,
        scale=fields.number(config, "routed_scaling_factor"),
    )
    latent = None
    if latent_width := fields.optional_size(config, "routed_expert_hidden_size"):
        name = "mlp.routed_expert_"
        latent = ExpertLatent(latent_width, f"{name}down_proj", f"{name}up_proj")
        if getattr(config, "latent_moe_use_norm", False):
            latent = replace(latent, norm=(f"{name}norm", norm))
    width = fields.size(config, "moe_intermediate_size")
    shared_width = width * fields.size(config, "n_shared_experts")
    return Experts(
        fields.size(config, "num_local_experts"),
        width,
        router,
        gate=partial(ops.Gate, activation=dense.activation, slope=dense.slope, limit=dense.limit),
        shared=replace(dense, width=shared_width, name="mlp.shared_experts"),
        latent=latent,
    )
