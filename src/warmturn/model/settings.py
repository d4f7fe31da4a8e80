"""Reads a model's JSON files, as editors save them and as people edit them."""

import json
from pathlib import Path
from typing import Any

from warmturn.errors import SetupError

Settings = dict[str, Any]

MODELOPT_FILE = "hf_quant_config.json"

# The rope parameters that belong to the model, whatever scaling is laid over them.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_FULL = "full_attention"
_DEFAULT_THETA = 10_000  # which transformers 4 adds when it saves a config of transformers 5


def read_json(path: Path) -> Settings:
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return value


def read_settings(folder: Path) -> Settings:
    """Reads `config.json`, and rewrites `rope_scaling` where transformers would misread it. Raises
    `SetupError` for a RoPE field that would be ignored, or a `rope_theta` that has been lost."""
    raw = read_json(folder / "config.json")
    is_gemma = str(raw.get("model_type")).startswith("gemma")
    if not isinstance(text := raw.get("text_config"), dict):
        return _with_one_theta(_with_scaling(raw, is_gemma))
    for field in ("rope_scaling", "rope_parameters", "rope_theta"):
        if raw.get(field) not in (None, {}, text.get(field)):
            raise SetupError(f"the config's {field} has no effect there: move it into text_config")
    return raw | {"text_config": _with_one_theta(_with_scaling(text, is_gemma))}


def _with_one_theta(section: Settings) -> Settings:
    """Refuses a theta that transformers would pass over, or would replace with its default."""
    parameters, outer = section.get("rope_parameters"), section.get("rope_theta")
    if isinstance(parameters, dict):
        parameters = parameters.get(_FULL, parameters)
    if not isinstance(parameters, dict):
        return section
    inner = parameters.get("rope_theta")
    if inner is not None and outer not in (None, inner, _DEFAULT_THETA):
        raise SetupError(
            f"the config's rope_theta={outer!r} has no effect, as rope_parameters has {inner!r}"
        )
    is_scaled = parameters.get("rope_type") in ("linear", "llama3", "yarn")
    if is_scaled and inner is None and outer is None:
        raise SetupError("the config's rope_parameters has a scaling, but has lost its rope_theta")
    return section


def _without_repeats(pairs: list[tuple[str, Any]]) -> Settings:
    """A block is often pasted in above a line that still sets the same key to null."""
    found: Settings = {}
    for key, value in pairs:
        if found.get(key) is None:
            found[key] = value
        elif value not in (None, found[key]):
            raise ValueError(f"it has {key} twice, with different values")
    return found


def _with_scaling(section: Settings, is_gemma: bool) -> Settings:
    """Transformers lets `rope_scaling` replace all of `rope_parameters`, theta included. For
    Gemma it overlooks the block's `type`."""
    scaling, parameters = section.get("rope_scaling"), section.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict)):
        return section
    if not (parameters and isinstance(parameters, dict)):
        needs_name = is_gemma and "type" in scaling and "rope_type" not in scaling
        return section | {"rope_scaling": _scaled({}, scaling)} if needs_name else section
    if _is_by_layer(parameters):  # windows never reach the positions that scaling is for
        blocks = scaling if _is_by_layer(scaling) else {_FULL: scaling}
        if not blocks.keys() & parameters.keys():
            raise SetupError(
                "the config's rope_scaling has no effect: put it in rope_parameters, under "
                + " or ".join(parameters)
            )
        merged = parameters | {k: _scaled(parameters.get(k) or {}, v) for k, v in blocks.items()}
    else:
        merged = _scaled(parameters, scaling)
    return {k: v for k, v in section.items() if k != "rope_scaling"} | {"rope_parameters": merged}


def _scaled(parameters: Settings, scaling: Settings) -> Settings:
    """A block of the same type changes some parameters. One of another replaces the scaling."""
    old = parameters.get("rope_type", parameters.get("type", "default"))
    new = scaling.get("rope_type", scaling.get("type", old))
    kept = {k: v for k, v in parameters.items() if new == old or k in _UNSCALED}
    return kept | scaling | {"rope_type": new}


def _is_by_layer(parameters: Settings) -> bool:
    return all(isinstance(each, dict) for each in parameters.values())
