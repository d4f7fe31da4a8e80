"""Kimi Linear: Kimi Delta Attention, latent attention without positions, and experts."""

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation, ExpertScore
from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.delta import KimiDelta
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.latent import LatentAttention
from warmturn.model.parts import Block, Mlp, RMSNorm


def kimi_linear(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "q_lora_rank")
    fields.require(config, "attention_bias", False)
    fields.require(config, "mla_use_nope", True)
    fields.require(config, "moe_router_activation_func", "sigmoid")
    fields.require(config, "moe_layer_freq", 1)
    fields.require(config, "topk_group", config.n_group)  # so that no group is left out
    fields.require(config, "num_key_value_heads", config.num_attention_heads)
    norm = RMSNorm(config.rms_norm_eps)
    latent: Block = LatentAttention(
        heads=fields.size(config, "num_attention_heads"),
        rank=fields.size(config, "kv_lora_rank"),
        key_dim=fields.size(config, "qk_nope_head_dim"),
        shared_dim=fields.size(config, "qk_rope_head_dim"),
        value_dim=fields.size(config, "v_head_dim"),
    )
    delta = KimiDelta(
        fields.size(config, "linear_num_heads"),
        fields.size(config, "linear_head_dim"),
        fields.size(config, "linear_conv_kernel_dim", least=2),
        norm,
    )
    router = ExpertRouter(
        fields.size(config, "num_experts_per_tok"),
        bias="mlp.gate.e_score_correction_bias",
        score=ExpertScore.SIGMOID,
        normalise=config.norm_topk_prob,
        scale=fields.number(config, "routed_scaling_factor"),
    )
    width = fields.size(config, "moe_intermediate_size")
    shared_width = width * fields.size(config, "n_shared_experts")
    shared = Mlp(shared_width, Activation.SILU, name="mlp.shared_experts")
    sparse: Block = Experts(fields.size(config, "num_local_experts"), width, router, shared=shared)
    dense = Mlp(config.intermediate_size, Activation.SILU)
    return Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, linear_attention=delta, full_attention=latent),
        fields.by_layer(config, "mlp_layer_types", sparse=sparse, dense=dense),
        norm,
    )
