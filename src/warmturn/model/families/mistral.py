"""Mistral and Ministral, which are Llama with windows, and Mixtral, which adds experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.families import llama
from warmturn.model.parts import Block, Mlp, RMSNorm


def mistral(config: PreTrainedConfig) -> Decoder:
    return _decoder(config, _mlp(config), llama.attention(config))


def ministral3(config: PreTrainedConfig) -> Decoder:
    """Its queries grow with their position, once that is past the original context."""
    parameters = config.rope_parameters
    growth = float(parameters.pop("llama_4_scaling_beta"))
    period = int(parameters["original_max_position_embeddings"])
    full = replace(llama.attention(config), query_growth=(growth, period))
    return _decoder(config, _mlp(config), full)


def mistral3(config: PreTrainedConfig) -> Decoder:
    """The multimodal wrapper's text model names its own type."""
    fields.require(config, "model_type", "mistral", "ministral", "ministral3")
    return ministral3(config) if config.model_type == "ministral3" else mistral(config)


def mixtral(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "hidden_act", "silu", "swish")
    experts = Experts(
        fields.size(config, "num_local_experts"),
        fields.size(config, "intermediate_size"),
        ExpertRouter(fields.size(config, "num_experts_per_tok")),
    )
    return _decoder(config, experts, llama.attention(config))


def _mlp(config: PreTrainedConfig) -> Mlp:
    return Mlp(fields.size(config, "intermediate_size"), fields.activation(config, "hidden_act"))


def _decoder(config: PreTrainedConfig, mlp: Block, full: AttentionLayer) -> Decoder:
    fields.require(config, "attention_bias", False)
    fields.require(config, "mlp_bias", False)
    fields.require(config, "llama_4_scaling")
    mixers: tuple[Block, ...]
    if config.model_type in ("mistral", "ministral") and getattr(config, "layer_types", None):
        sliding = replace(full, window=fields.window(config))
        mixers = fields.by_layer(config, full_attention=full, sliding_attention=sliding)
    else:
        mixers = llama.all_alike(config, full)
    return Decoder(config.vocab_size, config.hidden_size, mixers, mlp, RMSNorm(config.rms_norm_eps))
