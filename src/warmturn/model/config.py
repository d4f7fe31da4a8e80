"""Reads `config.json`, and refuses by name what cannot be served exactly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from warmturn.errors import SetupError
from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.families import FAMILIES
from warmturn.model.rope import extended_context
from warmturn.model.source import read_json

_QUANTISATION = ("quantization_config", "quantization", "compression_config")


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    decoder: Decoder
    tied: bool
    max_positions: int
    eos_token_id: int | list[int] | None


def read_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    model_type = _check_kind(raw)
    try:
        outer = CONFIG_MAPPING[model_type].from_pretrained(folder, local_files_only=True)
    except Exception as error:  # its validators raise many types
        raise SetupError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    config = outer.get_text_config()
    fields.require(config, "is_causal", True)
    fields.require(config, "rope_interleaved", False)
    fields.require(config, "attention_chunk_size")
    fields.require(config, "dual_chunk_attention_config")
    fields.require(config, "attn_logit_softcapping")
    if config is not outer and not model_type.startswith("gemma4"):
        fields.require(config, "final_logit_softcapping")  # which transformers would drop
    try:
        decoder = FAMILIES[model_type](config)
        positions = extended_context(
            config, fields.size(config, "max_position_embeddings", least=2)
        )
    except (TypeError, KeyError, ArithmeticError) as error:  # a null or a zero that it lets through
        raise SetupError(f"config.json is not valid: {error!r}") from error
    return ModelConfig(
        model_type,
        decoder,
        tied=bool(outer.tie_word_embeddings or config.tie_word_embeddings),
        max_positions=positions,
        eos_token_id=raw.get("eos_token_id", config.eos_token_id),
    )


def _check_kind(raw: dict[str, Any]) -> str:
    model_type, architectures = str(raw.get("model_type")), raw.get("architectures") or []
    if model_type not in FAMILIES:
        raise SetupError(
            f"the architecture {architectures} (model_type {model_type!r}) is not supported; "
            f"these model types are: {', '.join(FAMILIES)}"
        )
    family = model_type.removesuffix("_text").replace("_", "")
    known = (f"{family}forcausallm", f"{family}forconditionalgeneration")
    for name in architectures if isinstance(architectures, list) else [architectures]:
        if str(name).lower().replace("_", "") not in known:
            raise SetupError(f"the architecture {name} is not supported")
    for section in (raw, raw.get("text_config")):
        if not isinstance(section, dict):
            continue
        if not _varies_as_served(family, section.get("per_layer_config") or {}):
            raise SetupError("the config's per_layer_config is not supported")
        for field in _QUANTISATION:
            if scheme := section.get(field):
                method = scheme.get("quant_method", scheme) if isinstance(scheme, dict) else scheme
                if (family, field, method) != ("gptoss", "quantization_config", "mxfp4"):
                    raise SetupError(f"quantised weights are not supported ({field}: {method})")
        dtype = section.get("dtype") or section.get("torch_dtype") or "float32"
        if dtype not in ("bfloat16", "float16", "float32"):
            raise SetupError(f"weights of dtype {dtype} are not supported")
    return model_type


def _varies_as_served(family: str, layers: object) -> bool:
    allowed = {"head_dim", "num_key_value_heads"} if family.startswith("gemma4") else set()
    return isinstance(layers, dict) and all(
        isinstance(each, dict) and each.keys() <= allowed for each in layers.values()
    )
