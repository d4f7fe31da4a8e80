"""Qwen3.5: Gated DeltaNet and gated attention."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.kernels.ops import Activation
from warmturn.model import fields
from warmturn.model.attention import Attention
from warmturn.model.decoder import Block, Decoder
from warmturn.model.delta import GatedDelta
from warmturn.model.parts import Mlp, RMSNorm
from warmturn.model.rope import read_rope


def qwen3_5(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "hidden_act", "silu", "swish")
    fields.require(config, "output_gate_type", "silu", "swish")
    fields.require(config, "attn_output_gate", True)
    norm = RMSNorm(config.rms_norm_eps, offset=1.0)
    heads, kv_heads, head_dim = fields.heads(config)
    full = Attention(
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
    )
    # No published Qwen3.5 has sliding layers. They give a stack with all three classes of state.
    sliding = replace(full, window=fields.window(config))
    mixers = fields.by_layer(
        config, linear_attention=delta, full_attention=full, sliding_attention=sliding
    )
    mlp = Mlp(config.intermediate_size, Activation.SILU)
    return Decoder(config.vocab_size, config.hidden_size, mixers, mlp, norm)
