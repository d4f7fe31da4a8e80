"""Qwen3 with experts, alone or as the text model of Qwen3-VL."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation
from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.families import llama
from warmturn.model.parts import Mlp, RMSNorm


def qwen3_moe(config: PreTrainedConfig) -> Decoder:
    return _decoder(config, config.norm_topk_prob)


def qwen3_vl_moe(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "norm_topk_prob", True)
    fields.require(config, "use_sliding_window", False)
    return _decoder(config, normalise=True)


def _decoder(config: PreTrainedConfig, normalise: bool) -> Decoder:
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "use_qk_norm", True)
    fields.require(config, "qkv_bias", config.attention_bias)
    fields.require(config, "shared_expert_intermediate_size", 0)
    norm = RMSNorm(config.rms_norm_eps)
    bias = config.attention_bias
    full = replace(llama.attention(config), qk_norm=norm, qkv_bias=bias, out_bias=bias)
    mixers = llama.all_alike(config, full)
    experts = Experts(
        fields.size(config, "num_experts"),
        fields.size(config, "moe_intermediate_size"),
        ExpertRouter(fields.size(config, "num_experts_per_tok"), normalise=normalise),
    )
    dense = Mlp(config.intermediate_size, Activation.SILU)
    step = fields.size(config, "decoder_sparse_step")
    mlps = tuple(
        dense if layer in config.mlp_only_layers or (layer + 1) % step else experts
        for layer in range(len(mixers))
    )
    return Decoder(config.vocab_size, config.hidden_size, mixers, mlps, norm)
