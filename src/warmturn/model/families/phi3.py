"""Phi-3 and Phi-4: Llama with fused matrices, and perhaps a partial rope or LongRoPE."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.families import llama
from warmturn.model.parts import Mlp, RMSNorm


def phi3(config: PreTrainedConfig) -> Decoder:
    for field in ("attention_bias", "mlp_bias", "lm_head_bias"):
        fields.require(config, field, False)
    if config.rope_parameters.get("type") in ("su", "yarn"):  # its earlier names for LongRoPE
        del config.rope_parameters["type"]
    full = replace(llama.attention(config, partial_rope=True), fused_qkv=True)
    mixers = llama.all_alike(config, full)
    if (config.sliding_window or 0) > config.max_position_embeddings:  # it would never slide
        mixers = (full,) * len(mixers)
    activation = fields.activation(config, "hidden_act")
    mlp = Mlp(fields.size(config, "intermediate_size"), activation, inputs=("gate_up_proj",))
    return Decoder(config.vocab_size, config.hidden_size, mixers, mlp, RMSNorm(config.rms_norm_eps))
