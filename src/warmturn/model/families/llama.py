"""Llama, and Qwen2, Qwen3 and SmolLM3, which differ from it in biases, norms, rope and windows."""

from dataclasses import replace

from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.rope import read_rope


def llama(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "sliding_window")
    bias = config.attention_bias
    return _decoder(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


def qwen2(config: PreTrainedConfig) -> Decoder:
    return _decoder(config, qkv_bias=True, out_bias=False)


def qwen3(config: PreTrainedConfig) -> Decoder:
    bias = config.attention_bias
    return _decoder(config, qkv_bias=bias, out_bias=bias, qk_norm=True)


def qwen3_vl(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "use_sliding_window", False)
    fields.require(config, "layer_types", ["full_attention"] * config.num_hidden_layers)
    return qwen3(config)


def smollm3(config: PreTrainedConfig) -> Decoder:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does use rope."""
    bias = config.attention_bias
    decoder = _decoder(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
    uses_rope, layers = config.no_rope_layers, len(decoder.mixers)
    if len(uses_rope) < layers:
        raise SetupError(f"the config has {len(uses_rope)} no_rope_layers for {layers} layers")
    mixers = tuple(
        replace(mixer, rope=None) if isinstance(mixer, AttentionLayer) and not has_rope else mixer
        for mixer, has_rope in zip(decoder.mixers, uses_rope, strict=False)
    )
    return replace(decoder, mixers=mixers)


def attention(config: PreTrainedConfig, partial_rope: bool = False) -> AttentionLayer:
    """Llama's layer of full attention, which other families start from."""
    heads, kv_heads, head_dim = fields.heads(config)
    rope = read_rope(config, head_dim, partial=partial_rope)
    return AttentionLayer(heads, kv_heads, head_dim, head_dim**-0.5, rope)


def all_alike(config: PreTrainedConfig, full: AttentionLayer) -> tuple[Block, ...]:
    """The mixers of a family in which any `sliding_window` applies to every layer."""
    window = fields.optional_size(config, "sliding_window", least=2)
    layers = fields.size(config, "num_hidden_layers")
    kind = "sliding_attention" if window else "full_attention"
    fields.require(config, "layer_types", [kind] * layers)
    return (replace(full, window=window),) * layers


def _decoder(
    config: PreTrainedConfig,
    qkv_bias: bool,
    out_bias: bool,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> Decoder:
    norm = RMSNorm(config.rms_norm_eps)
    full = replace(
        attention(config), qk_norm=norm if qk_norm else None, qkv_bias=qkv_bias, out_bias=out_bias
    )
    sliding = replace(full, window=fields.window(config))
    mixers = fields.by_layer(config, full_attention=full, sliding_attention=sliding)
    mlp = Mlp(config.intermediate_size, fields.activation(config, "hidden_act"), mlp_bias)
    return Decoder(config.vocab_size, config.hidden_size, mixers, mlp, norm)
