"""Rotary position embeddings."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Vector, View
from warmturn.model.graph import Graph

_SCALINGS = ("linear", "llama3", "yarn", "proportional", "longrope")
_KNOWN = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("mrope_section", "mrope_interleaved"),  # for text, all sections hold the same position
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"),
    *("short_factor", "long_factor", "max_position_embeddings"),
}


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding."""

    angles: ops.Angles
    interleaved: bool = False

    def record(self, graph: Graph, x: View, head_dim: int, start: int = 0) -> None:
        graph.add_once(self.angles)
        graph.add(ops.Rotate(x, self.angles.out, head_dim, start, self.interleaved))

    def of_groups(self, rate: int) -> "Rope":
        """This rope for compressed entries, whose position is where their group begins."""
        out = self.angles.out.like(f"{self.angles.out.buffer.name} by {rate}")
        return replace(self, angles=replace(self.angles, out=out, rate=rate))

    @cached_property
    def inverse(self) -> "Rope":
        """The opposite rotation. If this rope has a scale, that is applied again and not undone."""
        angles = self.angles
        out = angles.out.like(f"{angles.out.buffer.name} back")
        frequencies = Vector(lambda: -angles.frequencies.read())
        return replace(self, angles=replace(angles, out=out, frequencies=frequencies))


def extended_context(config: PreTrainedConfig, positions: int) -> int:
    """YaRN may be added to a config whose `max_position_embeddings` stays as it was."""
    parameters = getattr(config, "rope_parameters", None) or {}
    parameters = parameters.get("full_attention") or parameters
    if parameters.get("rope_type") != "yarn":
        return positions
    original = parameters["original_max_position_embeddings"]
    return max(positions, int(original * (parameters["factor"] or 1)))


def settle_longrope(config: PreTrainedConfig, max_model_len: int | None) -> bool:
    """Leaves LongRoPE with one set of factors, and returns whether it is the short one.

    Transformers changes over when a sequence outgrows the original context, which would make all
    its cached keys stale. As in vLLM, the longest sequence that is served decides instead.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "longrope":
        return False
    longest = max_model_len or config.max_position_embeddings
    is_short = bool(longest <= parameters["original_max_position_embeddings"])
    factors = parameters["short_factor" if is_short else "long_factor"]
    parameters.update(short_factor=factors, long_factor=factors)
    return is_short


def _check(parameters: dict[str, Any], kind: str) -> None:
    """Refuses what transformers would pass over in silence, or turn into NaN."""
    if parameters.get("type", kind) != kind:
        raise SetupError(f"the rope's type={parameters['type']!r} and rope_type={kind!r} disagree")
    if kind == "default" and parameters.get("factor") not in (None, 1):
        raise SetupError(f"the rope's factor needs a rope_type: one of {', '.join(_SCALINGS)}")
    for name in parameters.keys() & {"rope_theta", "factor", "original_max_position_embeddings"}:
        value = parameters[name]
        is_unset = value is None and name == "factor"
        if not (is_unset or (isinstance(value, int | float) and 0 < value < math.inf)):
            raise SetupError(f"config.json is not valid: {name}={value!r} must be a number above 0")


def read_rope(
    config: PreTrainedConfig, head_dim: int, layer_type: str | None = None, partial: bool = False
) -> Rope:
    """`layer_type` is for families with a rope for each; `partial` for those that may rotate
    only part of a head."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    _check(parameters, kind)
    # A proportional one turns the whole head, if only by nothing.
    share = 1.0 if kind == "proportional" else parameters.get("partial_rotary_factor") or 1.0
    dim = int(head_dim * share)
    if (share != 1.0 and not partial) or dim % 2 or not 0 < dim <= head_dim:
        raise SetupError(f"partial_rotary_factor={share} with head_dim={head_dim} is not supported")
    if kind == "longrope":
        factors = parameters["long_factor"]
        if factors != parameters["short_factor"]:
            raise SetupError("rope scaling 'longrope' is not supported for one type of layer")
        if len(factors) != dim // 2 or min(factors) <= 0:
            raise SetupError(f"rope scaling 'longrope' needs {dim // 2} factors, each above 0")
    if kind == "default":
        exponents = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        frequencies, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    elif kind in _SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    elif kind == "dynamic":
        raise SetupError(
            f"rope scaling {kind!r} is not supported: it depends on the total length, "
            "so a prefix could not be reused"
        )
    else:
        raise SetupError(f"rope scaling {kind!r} is not supported; {', '.join(_SCALINGS)} are")
    if unknown := parameters.keys() - _KNOWN:
        raise SetupError(f"the rope parameter {min(unknown)} is not supported")
    out = Buffer(f"angles {layer_type}", dim).view
    return Rope(ops.Angles(out, Vector(lambda: frequencies), scale))
