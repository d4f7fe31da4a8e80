"""Step-3.5 and 3.7: window and full attention with a gate for each head, and experts whose
activations may be clamped."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.kernels.ops import Activation, ExpertScore, Gate
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder, Hidden
from warmturn.model.experts import ExpertRouter, Experts
from warmturn.model.mtp import with_next_layer
from warmturn.model.parts import Block, Mlp, RMSNorm
from warmturn.model.rope import read_rope
from warmturn.model.settings import Settings


def step(config: PreTrainedConfig) -> Decoder:
    for field in ("use_head_wise_attn_gate", "use_qk_norm", "zero_centered", "use_moe"):
        fields.require(config, field, True)
    fields.require(config, "gating", True, "per-head")
    fields.require(config, "att_impl_type", "GQA")
    fields.require(config, "sink", False)
    fields.require(config, "use_rope_layers", [])
    norm = RMSNorm(config.rms_norm_eps, offset=1.0)
    windows = fields.by_layer(config, full_attention=0, sliding_attention=fields.window(config))
    ropes = {}
    mixers = []
    for layer, (kind, window) in enumerate(zip(config.layer_types, windows, strict=True)):
        own = config.per_layer_config[layer]
        heads, kv_heads, head_dim = fields.heads(own)
        if kind not in ropes:
            ropes[kind] = read_rope(own, head_dim, kind, partial=True)
        scale = fields.number(config, "query_pre_attn_scalar") ** -0.5
        attention = AttentionLayer(heads, kv_heads, head_dim, scale, ropes[kind], window, norm)
        bias = config.attention_bias
        mixers.append(replace(attention, qkv_bias=bias, out_bias=bias, head_gates=True))
    builder_of = {"dense": _mlp, "sparse": _experts}
    builders = fields.by_layer(config, "mlp_layer_types", **builder_of)
    decoder = Decoder(
        config.vocab_size,
        config.hidden_size,
        tuple(mixers),
        tuple(build(config, layer) for layer, build in enumerate(builders)),
        norm,
        hidden=Hidden.BEFORE_NORM,
        unused_layers=fields.mtp_layers(config),
    )
    if not config.mtp_layer_types or config.mtp_layer_types[0] not in config.layer_types:
        return decoder
    alike = mixers[config.layer_types.index(config.mtp_layer_types[0])]
    mlp = builder_of[(config.mtp_mlp_layer_types or ["dense"])[0]](config, len(mixers))
    return with_next_layer(decoder, alike, mlp, "shared_head.output.weight")


def step_settings(raw: Settings) -> Settings:
    """Rewrites or refuses the fields that transformers would drop. Among them are all those of a
    flat config, which is therefore read as the text model's own."""
    if isinstance(raw.get("text_config"), dict):
        return raw | {"text_config": _text_settings(raw["text_config"])}
    # Sizing tools ship an abridged config, and transformers' default rope is not the model's.
    if not (raw.get("rope_theta") or raw.get("rope_parameters")):
        raise SetupError("the config lacks rope_theta; use the checkpoint's own config.json")
    return _text_settings(raw) | {"model_type": "step3p5"}


def _text_settings(raw: Settings) -> Settings:
    kinds = (raw.get("layer_types") or [])[: raw.get("num_hidden_layers")]
    for field in ("rope_theta", "partial_rotary_factors"):
        if isinstance(values := raw.get(field), list):
            pairs = set(zip(kinds or ["full_attention"] * len(values), values, strict=False))
            if len(pairs) > len(dict(pairs)):
                raise SetupError(f"the config's {field} must be the same in layers of one type")
    if raw.get("rope_scaling") and raw.get("yarn_only_types") not in (None, ["full_attention"]):
        raise SetupError("the config's yarn_only_types must name only full_attention")
    if raw.get("hidden_act") not in (None, "silu", "swish"):
        raise SetupError(f"the config's hidden_act={raw['hidden_act']!r} is not supported")
    text = dict(raw)
    for field in ("swiglu_limits", "swiglu_limits_shared"):
        if isinstance(limits := raw.get(field), list):
            text[f"{field}_with_mtp"] = limits  # Transformers cuts the MTP layers' off.
    if "num_experts" in text:
        text.setdefault("moe_num_experts", text.pop("num_experts"))
    if "first_k_dense_replace" in text:
        sparse = range(text.pop("first_k_dense_replace"), text["num_hidden_layers"])
        text.setdefault("moe_layers_enum", list(sparse))
    return text


def _limit(config: PreTrainedConfig, field: str, layer: int) -> tuple[Activation, float]:
    """A layer's activation, and the limit at which it is clamped. A limit of 0 means none."""
    limits = getattr(config, f"{field}_with_mtp", [])
    if limits and len(limits) < config.num_hidden_layers:
        raise SetupError(f"the config's {field} must have an entry for each layer")
    limit = float(limits[layer] or 0) if layer < len(limits) else 0.0
    return (Activation.CAPPED_SILU if limit else Activation.SILU), limit


def _mlp(config: PreTrainedConfig, layer: int) -> Mlp:
    activation, limit = _limit(config, "swiglu_limits_shared", layer)
    return Mlp(config.intermediate_size, activation, config.mlp_bias, limit=limit)


def _experts(config: PreTrainedConfig, layer: int) -> Block:
    fields.require(config, "moe_router_activation", "sigmoid")
    fields.require(config, "scoring_func", "sigmoid")
    fields.require(config, "use_moe_router_bias", True)
    fields.require(config, "norm_expert_weight", True)
    fields.require(config, "n_shared_experts", 1)
    router = ExpertRouter(
        fields.size(config, "num_experts_per_tok"),
        bias="mlp.gate.e_score_correction_bias",
        score=ExpertScore.SIGMOID,
        scale=fields.number(config, "moe_router_scaling_factor"),
    )
    activation, limit = _limit(config, "swiglu_limits", layer)
    shared_width = fields.size(config, "share_expert_dim")
    return Experts(
        fields.size(config, "n_routed_experts"),
        fields.size(config, "moe_intermediate_size"),
        router,
        gate=partial(Gate, activation=activation, limit=limit),
        shared=replace(_mlp(config, layer), width=shared_width, name="mlp.shared_experts"),
    )
