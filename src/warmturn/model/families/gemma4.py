"""Gemma 4: window and full attention of different shapes, whose last layers may borrow KV; experts
beside the MLP, or an input of its own for each layer."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder, Norms
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.gemma import LayerInputs, MlpAndExperts, end_layer
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.rope import read_rope


def gemma4(config: PreTrainedConfig) -> Decoder:
    fields.require(config, "use_bidirectional_attention", "vision")
    norm, activation = RMSNorm(config.rms_norm_eps), fields.activation(config, "hidden_activation")
    kinds = fields.by_layer(config, full_attention=0, sliding_attention=fields.window(config))
    owners = len(kinds) - config.num_kv_shared_layers
    if not 0 < owners <= len(kinds) or set(kinds[:owners]) != set(kinds):
        raise SetupError("num_kv_shared_layers leaves a kind of layer without KV")
    is_unified = config.model_type == "gemma4_unified_text"  # no experts, no layer inputs
    has_experts = not is_unified and config.enable_moe_block
    ropes, mixers, mlps = {}, [], list[Block]()
    for layer, (kind, window) in enumerate(zip(config.layer_types, kinds, strict=True)):
        heads, kv_heads, head_dim = fields.heads(own := config.per_layer_config[layer])
        if kind not in ropes:
            ropes[kind] = read_rope(own, head_dim, kind)
        attention = AttentionLayer(heads, kv_heads, head_dim, 1.0, ropes[kind], window, norm)
        mixers.append(
            replace(
                attention,
                qkv_bias=config.attention_bias,
                out_bias=config.attention_bias,
                v_norm_eps=norm.eps,
                v_from_k=config.attention_k_eq_v and not window,
                borrows_kv=layer >= owners,
            )
        )
        is_wide = config.use_double_wide_mlp and layer >= owners
        mlp = Mlp(config.intermediate_size * (1 + is_wide), activation)
        mlps.append(MlpAndExperts(mlp, _experts(config), norm) if has_experts else mlp)
    inputs = None
    if not is_unified and (width := config.hidden_size_per_layer_input):
        fields.require(config, "vocab_size_per_layer_input", config.vocab_size)
        inputs = LayerInputs(config.vocab_size, len(kinds), width, activation, norm)
    before_mlp = None if has_experts else "pre_feedforward_layernorm"
    return Decoder(
        config.vocab_size,
        config.hidden_size,
        tuple(mixers),
        tuple(mlps),
        norm,
        mixer_norms=Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=Norms(before_mlp, "post_feedforward_layernorm"),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping or 0.0,
        after_embedding=inputs.make if inputs else None,
        after_layer=partial(end_layer, inputs),
    )


def _experts(config: PreTrainedConfig) -> Experts:
    return Experts(
        fields.size(config, "num_experts"),
        fields.size(config, "moe_intermediate_size"),
        ExpertRouter(
            fields.size(config, "top_k_experts"), "router.proj", factors="router.per_expert_scale"
        ),
        gate=partial(ops.Gate, activation=fields.activation(config, "hidden_activation")),
        name="experts",
    )
