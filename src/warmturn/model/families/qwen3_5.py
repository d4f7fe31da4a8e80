"""Qwen3.5 and Qwen3-Next: Gated DeltaNet and gated attention, with or without experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder, Names
from warmturn.model.delta import GatedDelta
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.mtp import Fusion, with_head
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.rope import read_rope


def qwen3_5(config: PreTrainedConfig) -> Decoder:
    return _decoder(config, Mlp(config.intermediate_size, Activation.SILU))


def qwen3_5_moe(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "norm_topk_prob", True)
    return _decoder(config, _experts(config, normalise=True))


def qwen3_next(config: PreTrainedConfig) -> Decoder:
    return _decoder(config, _experts(config, config.norm_topk_prob), by_key_head=True)


def _experts(config: PreTrainedConfig, normalise: bool) -> Experts:
    fields.require(config, "mlp_only_layers", [])
    fields.require(config, "decoder_sparse_step", 1)
    shared_width = fields.size(config, "shared_expert_intermediate_size")
    return Experts(
        fields.size(config, "num_experts"),
        fields.size(config, "moe_intermediate_size"),
        ExpertRouter(fields.size(config, "num_experts_per_tok"), normalise=normalise),
        shared=Mlp(
            shared_width, Activation.SILU, name="mlp.shared_expert", switch="mlp.shared_expert_gate"
        ),
    )


def _decoder(config: PreTrainedConfig, mlp: Block, by_key_head: bool = False) -> Decoder:
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "output_gate_type", "silu", "swish")
    fields.require(config, "attn_output_gate", True)
    norm = RMSNorm(config.rms_norm_eps, offset=1.0)
    heads, kv_heads, head_dim = fields.heads(config)
    full = AttentionLayer(
        heads,
        kv_heads,
        head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(config, head_dim, partial=True),
        qk_norm=norm,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        gated=True,
    )
    delta: Block = GatedDelta(
        key_heads=fields.size(config, "linear_num_key_heads"),
        value_heads=fields.size(config, "linear_num_value_heads"),
        key_dim=fields.size(config, "linear_key_head_dim"),
        value_dim=fields.size(config, "linear_value_head_dim"),
        conv_taps=fields.size(config, "linear_conv_kernel_dim", least=2),
        norm=RMSNorm(config.rms_norm_eps),
        by_key_head=by_key_head,
    )
    # No published Qwen3.5 has sliding layers. They give a stack with all three classes of state.
    sliding = replace(full, window=fields.window(config))
    mixers = fields.by_layer(
        config, linear_attention=delta, full_attention=full, sliding_attention=sliding
    )
    decoder = Decoder(config.vocab_size, config.hidden_size, mixers, mlp, norm)
    if getattr(config, "mtp_use_dedicated_embeddings", False):
        return decoder
    fusion = Fusion(norm, "mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
    return with_head(decoder, fusion, Names("mtp.layers.{}", "mtp.norm"), [(full, mlp)])
