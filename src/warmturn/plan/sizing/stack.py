"""From a config to its layers. What would change their state, and is not understood, is refused."""

from warmturn.errors import SetupError
from warmturn.plan.sizing.config import ConfigFields
from warmturn.plan.sizing.families import FAMILIES, WRAPPERS, FamilySizing
from warmturn.plan.sizing.mixers import LayerSize

# Each changes the state of some model. A family that does not know one cannot ignore it.
_STATE_FIELDS = (
    *("sliding_window", "attention_chunk_size", "num_kv_shared_layers", "cross_attention_layers"),
    *("kv_lora_rank", "v_head_dim", "index_head_dim", "index_topk", "dsa_config"),
    *("compress_ratios", "linear_attn_config", "hybrid_override_pattern", "per_layer_config"),
)
_LAYER_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def text_config(outer: ConfigFields) -> tuple[FamilySizing, ConfigFields]:
    """The language model's family, and its config with the defaults filled in."""
    model_type = _model_type(outer)
    text = outer
    if model_type in WRAPPERS and outer.has("text_config"):
        text = outer.section("text_config")
        model_type = _model_type(text) if text.has("model_type") else model_type
    family = FAMILIES[WRAPPERS.get(model_type, model_type)]
    for name in _STATE_FIELDS:
        if text.get(name) and name not in family.defaults:
            raise text.error(name, f"is not supported in {model_type}")
    # A token that sees later ones has no reusable state. Images are taken to be whole.
    text.require("is_causal", True)
    text.require("use_bidirectional_attention", False, "vision")
    return family, ConfigFields(family.defaults) | text.fields


def read_layers(family: FamilySizing, config: ConfigFields, ranks: int) -> list[LayerSize]:
    types = family.pattern(config)
    overrides = _overrides(config, len(types))
    layers = []
    for index, kind in enumerate(types):
        if kind not in family.mixers:
            raise SetupError(f"the layer type {kind!r} is not supported in this model type")
        layers.append(family.mixers[kind](config | overrides.get(index, {}), ranks))
    return layers


def _model_type(config: ConfigFields) -> str:
    known = sorted(FAMILIES | WRAPPERS)
    if config.get("model_type") not in known:
        raise config.error("model_type", f"cannot be sized; these can: {', '.join(known)}")
    return str(config.get("model_type"))


def _overrides(config: ConfigFields, count: int) -> dict[int, dict[str, int]]:
    stated = config.section("per_layer_config")
    overrides = {}
    for index in stated.fields:
        if not index.isdecimal() or int(index) >= count:
            raise SetupError(f"the config's per_layer_config names no layer with {index!r}")
        layer = stated.section(index)
        if unknown := layer.fields.keys() - _LAYER_FIELDS:
            raise SetupError(f"the config's per_layer_config cannot set {min(unknown)!r}")
        overrides[int(index)] = {name: layer.size(name) for name in layer.fields}
    return overrides
