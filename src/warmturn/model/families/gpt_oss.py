"""gpt-oss: window and full attention with sinks, and experts that may be stored as MXFP4."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation, Gate
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.parts import RMSNorm
from warmturn.model.rope import read_rope


def gpt_oss(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "hidden_act", "silu", "swish")
    heads, kv_heads, head_dim = fields.heads(config)
    full = AttentionLayer(
        heads,
        kv_heads,
        head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(config, head_dim),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        sinks=True,
    )
    sliding = replace(full, window=fields.window(config))
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    experts = Experts(
        fields.size(config, "num_local_experts"),
        fields.size(config, "intermediate_size"),
        ExpertRouter(fields.size(config, "num_experts_per_tok"), "mlp.router", logit_bias=True),
        gate=partial(Gate, activation=Activation.CLAMPED, slope=float(slope), limit=float(limit)),
        form="transposed",
    )
    mixers = fields.by_layer(config, full_attention=full, sliding_attention=sliding)
    norm = RMSNorm(config.rms_norm_eps)
    return Decoder(config.vocab_size, config.hidden_size, mixers, experts, norm)
