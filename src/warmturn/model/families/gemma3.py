"""Gemma 3: window and full attention, each with its own rope, and norms around every block."""

from transformers import PreTrainedConfig

from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder, Norms
from warmturn.model.parts import Mlp, RMSNorm
from warmturn.model.rope import read_rope


def gemma3(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "use_bidirectional_attention", False)
    norm = RMSNorm(config.rms_norm_eps, offset=1.0)
    heads, kv_heads, head_dim = fields.heads(config)
    mixers = {
        kind: AttentionLayer(
            heads,
            kv_heads,
            head_dim,
            scale=config.query_pre_attn_scalar**-0.5,
            rope=read_rope(config, head_dim, kind),
            window=window,
            qk_norm=norm,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
        )
        for kind, window in (("full_attention", 0), ("sliding_attention", fields.window(config)))
        if kind in config.layer_types
    }
    return Decoder(
        config.vocab_size,
        config.hidden_size,
        fields.by_layer(config, **mixers),
        Mlp(config.intermediate_size, fields.activation(config, "hidden_activation")),
        norm,
        mixer_norms=Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping or 0.0,
    )
