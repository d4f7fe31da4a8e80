"""Readers for the config fields that families share. Each refuses what it cannot honour."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.kernels.ops import Activation

T = TypeVar("T")

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
}


def require(config: PreTrainedConfig, field: str, *allowed: object) -> None:
    """Refuses the field unless it is absent, null or one of the allowed values."""
    value = getattr(config, field, None)
    if value is not None and value not in allowed:
        raise SetupError(f"the config's {field}={value!r} is not supported")


def size(config: PreTrainedConfig, field: str, least: int = 1) -> int:
    value = getattr(config, field, None)
    if not isinstance(value, int) or value < least:
        raise SetupError(f"the config's {field}={value!r} must be a whole number, {least} or more")
    return value


def optional_size(config: PreTrainedConfig, field: str, least: int = 1) -> int:
    """A size that is 0 if the field is absent, null or 0."""
    return size(config, field, least) if getattr(config, field, None) else 0


def number(config: PreTrainedConfig, field: str) -> float:
    value = getattr(config, field, None)
    if not isinstance(value, int | float) or not value > 0:
        raise SetupError(f"the config's {field}={value!r} must be a number above 0")
    return float(value)


def token_ids(section: Mapping[str, object], field: str, file: str) -> list[int]:
    """Of a field that may be null, one id or a list of them."""
    value = section.get(field)
    listed = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
    try:
        return msgspec.convert(listed, list[int], strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{file}'s {field}={value!r} must be token ids") from error


def activation(config: PreTrainedConfig, field: str) -> Activation:
    require(config, field, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, field)]


def heads(config: PreTrainedConfig) -> tuple[int, int, int]:
    """Query heads, KV heads, and the size of a head."""
    count = size(config, "num_attention_heads")
    stated = getattr(config, "head_dim", None) is not None
    head_dim = size(config, "head_dim") if stated else size(config, "hidden_size", count) // count
    return count, size(config, "num_key_value_heads"), head_dim


def window(config: PreTrainedConfig) -> int:
    """The sliding layers' window, or 0 where there are none."""
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return size(config, "sliding_window", least=2) if sliding else 0


def mtp_layers(config: PreTrainedConfig, field: str = "num_nextn_predict_layers") -> int:
    """How many multi-token prediction layers the checkpoint may hold."""
    count = optional_size(config, field)
    if count > size(config, "num_hidden_layers"):
        raise SetupError(f"the config's {field}={count} is more than the model's own layers")
    return count


def by_layer(
    config: PreTrainedConfig, field: str = "layer_types", /, **choices: T
) -> tuple[T, ...]:
    """For each layer, the choice that its entry in the field names."""
    layers = size(config, "num_hidden_layers")
    kinds = getattr(config, field, None) or ["full_attention"] * layers
    if len(kinds) != layers:
        raise SetupError(f"the config has {len(kinds)} {field} for {layers} layers")
    for kind in kinds:
        if kind not in choices:
            raise SetupError(f"the layer type {kind!r} is not supported in {config.model_type}")
    return tuple(choices[kind] for kind in kinds)
