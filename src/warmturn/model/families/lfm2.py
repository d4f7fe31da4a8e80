"""LFM2: gated short convolutions and attention, with or without experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation, ExpertScore
from warmturn.model import fields
from warmturn.model.decoder import Decoder, Norms
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.families import llama
from warmturn.model.mamba import ShortConv
from warmturn.model.parts import Block, Mlp, RMSNorm


def lfm2(config: PreTrainedConfig) -> Decoder:
    """The config may give its MLP's width before the adjustment that Llama's own code makes."""
    width = fields.size(config, "intermediate_size")
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = int(fields.number(config, "block_ffn_dim_multiplier") * width)
            width += -width % fields.size(config, "block_multiple_of")
    return _decoder(config, Mlp(width, Activation.SILU))


def lfm2_moe(config: PreTrainedConfig) -> Decoder:
    router = ExpertRouter(
        fields.size(config, "num_experts_per_tok"),
        bias="mlp.expert_bias" if config.use_expert_bias else None,
        score=ExpertScore.SIGMOID,
        normalise=config.norm_topk_prob,
        scale=fields.number(config, "routed_scaling_factor"),
    )
    width = fields.size(config, "moe_intermediate_size")
    experts = Experts(fields.size(config, "num_experts"), width, router)
    dense = Mlp(fields.size(config, "intermediate_size"), Activation.SILU)
    layers = range(config.num_hidden_layers)
    return _decoder(
        config, tuple(dense if i < config.num_dense_layers else experts for i in layers)
    )


def _decoder(config: PreTrainedConfig, mlps: tuple[Block, ...] | Block) -> Decoder:
    fields.require(config, "block_use_swiglu", True)
    fields.require(config, "sliding_window")
    norm = RMSNorm(config.norm_eps)
    conv: Block = ShortConv(fields.size(config, "conv_L_cache", least=2), config.conv_bias)
    full = replace(llama.attention(config), qk_norm=norm)
    return Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, conv=conv, full_attention=full),
        mlps,
        norm,
        mixer_norms=Norms("operator_norm"),
        mlp_norms=Norms("ffn_norm"),
    )
