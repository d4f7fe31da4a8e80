"""Reads `config.json`, and refuses by name what cannot be served exactly."""

import dataclasses
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from transformers import CONFIG_MAPPING, PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.model import fields
from warmturn.model.decoder import Decoder
from warmturn.model.families import CLASS_NAMES, FAMILIES, REWRITES
from warmturn.model.formats import format_of
from warmturn.model.rope import extended_context, settle_longrope
from warmturn.model.settings import MODELOPT_FILE, Settings, read_json, read_settings

_ADAPTER_FILES = (
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    "adapters.safetensors",  # as MLX names it
)
_QUANTISATION = ("quantization_config", "quantization", "compression_config")
SHORT_ROPE = "short rope"  # The variant of a model whose LongRoPE has its short factors.


@dataclass(frozen=True)
class ModelConfig:
    """What is served of `config.json`."""

    model_type: str
    decoder: Decoder
    tied: bool
    max_positions: int
    eos_token_id: list[int]
    quantization_config: Settings | None  # If the checkpoint itself is quantised.
    variants: tuple[str, ...] = ()  # choices that change its state, and that no file records


def read_config(folder: Path, max_model_len: int | None = None) -> ModelConfig:
    check_folder(folder)
    raw = read_settings(folder)
    model_type = _check_kind(raw)
    quantization_config = read_quantization_config(folder, raw)
    outer = parse_config(raw)
    config = outer.get_text_config()
    fields.require(config, "is_causal", True)
    fields.require(config, "rope_interleaved", False)
    fields.require(config, "attention_chunk_size")
    fields.require(config, "dual_chunk_attention_config")
    fields.require(config, "attn_logit_softcapping")
    if config is not outer and not model_type.startswith("gemma4"):
        fields.require(config, "final_logit_softcapping")  # which transformers would drop
    try:
        variants = (SHORT_ROPE,) if settle_longrope(config, max_model_len) else ()
        decoder = FAMILIES[model_type](config)
        positions = extended_context(
            config, fields.size(config, "max_position_embeddings", least=2)
        )
    except (TypeError, KeyError, ValueError, ArithmeticError) as error:  # junk that it lets through
        raise SetupError(f"config.json is not valid: {error!r}") from error
    return ModelConfig(
        model_type,
        decoder,
        tied=any(getattr(each, "tie_word_embeddings", False) for each in (outer, config)),
        max_positions=positions,
        # Only those that it states: a class's default is a token of some other vocabulary.
        eos_token_id=[
            token_id
            for section in _sections(raw)
            for token_id in fields.token_ids(section, "eos_token_id", "config.json")
        ],
        quantization_config=quantization_config,
        variants=variants,
    )


def parse_config(raw: Settings) -> PreTrainedConfig:
    """Gives settings to the config class of transformers that their `model_type` names."""
    try:
        copy = json.loads(json.dumps(raw), object_hook=_untagged)
        if rewrite := REWRITES.get(copy["model_type"]):
            copy = rewrite(copy)
        kind = CONFIG_MAPPING[copy["model_type"]]
        return kind.from_dict(_typed(copy, kind))
    except SetupError:
        raise
    except Exception as error:  # its validators raise many types
        raise SetupError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def read_quantization_config(folder: Path, raw: Settings) -> Settings | None:
    """ModelOpt may have it in a file of its own."""
    found = [section.get(field) for section in _sections(raw) for field in _QUANTISATION]
    if (folder / MODELOPT_FILE).exists():
        found.append(read_json(folder / MODELOPT_FILE).get("quantization"))
    if not (scheme := next(filter(None, found), None)):
        return None
    try:
        format_of(scheme)
    except (AttributeError, TypeError) as error:
        raise SetupError(f"the config's quantization_config is not valid: {error}") from error
    return dict(scheme)


def check_folder(folder: Path) -> None:
    if adapters := [name for name in _ADAPTER_FILES if (folder / name).exists()]:
        described = read_json(path) if (path := folder / _ADAPTER_FILES[0]).exists() else {}
        base = described.get("base_model_name_or_path") or "its base model"
        raise SetupError(
            f"{folder} holds a LoRA or other PEFT adapter ({adapters[0]}), and adapters are not "
            f"served. Merge it into {base} with PEFT's merge_and_unload(), and save that to a "
            "folder of its own. To serve the weights without the adapter, move its files away"
        )
    if not (folder / "config.json").exists():
        nested = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
        hint = f"; {nested[-1].parent} has one" if nested else ""
        raise SetupError(f"{folder} has no config.json{hint}")


def _sections(raw: Settings) -> list[Settings]:
    return [each for each in (raw, raw.get("text_config")) if isinstance(each, dict)]


def _untagged(value: Settings) -> Settings | float:
    """Transformers saves infinity as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _typed(section: Settings, kind: type[PreTrainedConfig]) -> Settings:
    """JSON tools turn 32 into 32.0 or "32", and 1.0 into 1, all of which transformers refuses."""
    typed = dict(section)
    for field in dataclasses.fields(kind):
        if isinstance(value := section.get(field.name), int | float | str | list):
            with suppress(msgspec.ValidationError, TypeError, NameError):  # left to transformers
                typed[field.name] = msgspec.convert(value, field.type, strict=False)
    if isinstance(text := section.get("text_config"), dict) and "text_config" in kind.sub_configs:
        inner = kind.sub_configs["text_config"]
        if not dataclasses.is_dataclass(inner):  # the wrapper takes any text model
            name = str(text.get("model_type"))
            inner = CONFIG_MAPPING[name] if name in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401 - it is lazy
        typed["text_config"] = _typed(text, inner)
    return typed


def _check_kind(raw: Settings) -> str:
    model_type, architectures = str(raw.get("model_type")), raw.get("architectures") or []
    if kind := raw.get("speculators_model_type"):
        raise SetupError(
            f"this is a drafter's head ({kind}), and not a model. Serve the model that it was made "
            'for, and name the head in --speculative-config \'{"model": "HEAD"}\''
        )
    if model_type not in FAMILIES:
        raise SetupError(
            f"the architecture {architectures} (model_type {model_type!r}) is not supported; "
            f"these model types are: {', '.join(FAMILIES)}"
        )
    family = model_type.removesuffix("_text").replace("_", "")
    stems = (family, CLASS_NAMES.get(model_type, family).lower())
    known = [f"{stem}for{task}" for stem in stems for task in ("causallm", "conditionalgeneration")]
    for name in architectures if isinstance(architectures, list) else [architectures]:
        if str(name).lower().replace("_", "") not in known:
            raise SetupError(f"the architecture {name} is not supported")
    for section in _sections(raw):
        if not _varies_as_served(family, section.get("per_layer_config") or {}):
            raise SetupError("the config's per_layer_config is not supported")
        dtype = section.get("dtype") or section.get("torch_dtype") or "float32"
        if dtype not in ("bfloat16", "float16", "float32"):
            raise SetupError(f"weights of dtype {dtype} are not supported")
    return model_type


def _varies_as_served(family: str, layers: object) -> bool:
    allowed = {"head_dim", "num_key_value_heads"} if family.startswith("gemma4") else set()
    if family.startswith("step"):
        allowed = {"num_attention_heads"}
    return isinstance(layers, dict) and all(
        isinstance(each, dict) and each.keys() <= allowed for each in layers.values()
    )
