"""MiniMax-M2: attention whose Q and K are normalised over all heads at once, and experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.kernels.ops import ExpertScore
from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.families import llama
from warmturn.model.parts import RMSNorm


def minimax_m2(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "attn_type_list", [1] * config.num_hidden_layers)
    fields.require(config, "sliding_window")
    fields.require(config, "use_qk_norm", True)
    fields.require(config, "qk_norm_type", "per_layer")
    fields.require(config, "scoring_func", "sigmoid")
    fields.require(config, "use_routing_bias", True)
    fields.require(config, "shared_intermediate_size", 0)
    norm = RMSNorm(config.rms_norm_eps)
    full = replace(llama.attention(config, partial_rope=True), qk_norm=norm, qk_norm_per_head=False)
    fields.require(config, "rotary_dim", full.rope and full.rope.angles.out.width)
    chosen = fields.size(config, "num_experts_per_tok")
    experts = Experts(
        fields.size(config, "num_local_experts"),
        fields.size(config, "intermediate_size"),
        ExpertRouter(chosen, bias="mlp.e_score_correction_bias", score=ExpertScore.SIGMOID),
    )
    return Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, full_attention=full),
        experts,
        norm,
        unused_layers=fields.mtp_layers(config, "num_mtp_modules"),
    )
