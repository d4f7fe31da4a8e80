"""The fingerprint of vLLM's records: all that decides their bytes, beside the tokens.

docs/reference/records.md fixes how it is hashed.
"""

import json
import os
import platform
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from warmturn.errors import SetupError
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.model.fingerprint import IMMATERIAL, file_digest

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_LANDMARKS = ("model.safetensors.index.json", "model.safetensors", "config.json")


def describe_model(config: Any, weights_id: str | None) -> dict[str, Any]:
    model = config.model_config
    draft = config.speculative_config
    settings = _material(model.hf_config.to_dict())
    return {
        "weights": weights_id or _weights(config),
        "config": settings,
        "dtype": model.dtype,
        "quantization": model.quantization,
        # vLLM chooses between LongRoPE's two sets of factors by this.
        "max_model_len": "long_factor" in repr(settings) and model.max_model_len,
        "media": getattr(model.multimodal_config, "mm_processor_kwargs", None),
        "draft": draft and [draft.method, draft.model],
    }


def describe_pages(
    config: Any, groups: CacheGroups, tensors: dict[str, torch.Tensor], backends: list[str]
) -> dict[str, Any]:
    """Describes how a page's bytes are arranged. They are copied as they lie, so anything that
    could change their arrangement counts."""

    def layer(name: str, spec: Any) -> list[Any]:
        tensor = tensors[name]
        dimensions = [each for each in range(1, tensor.ndim) if tensor.shape[each] > 1]
        order = sorted(dimensions, key=tensor.stride)
        state = [getattr(spec, "shapes", None), getattr(spec, "dtypes", None)]
        return [name, tensor.dtype, list(tensor.shape[1:]), order, *state]

    return {
        "groups": [
            [g.state_class, g.block_tokens, g.window, [layer(*each) for each in g.specs.items()]]
            for g in groups.all
        ],
        "cache_dtype": config.cache_config.cache_dtype,
        "backends": sorted(backends),
        "device": _device_name(next(iter(tensors.values())).device),
        "layouts": {k: v for k, v in os.environ.items() if k.startswith("VLLM_") and "LAYOUT" in k},
    }


def make_fingerprint(
    version: str, model: dict[str, Any], pages: dict[str, Any], rank: int, ranks: int
) -> bytes:
    return json_digest(["vllm", version, model, pages, rank, ranks])


def _weights(config: Any) -> list[str]:
    model = config.model_config
    loading = config.load_config
    place = Path(model.model).expanduser()
    files = []
    if not place.exists():
        cached = (
            try_to_load_from_cache(model.model, name, loading.download_dir, model.revision)
            for name in _LANDMARKS
        )
        with suppress(HFValidationError):  # it is no model's id
            place = next((Path(each).parent for each in cached if isinstance(each, str)), place)
    if place.exists():
        files = [place] if place.is_file() else _files(place)
    if loading.load_format == "dummy" or not any(file.suffix in _WEIGHTS for file in files):
        raise SetupError(
            f"the weights of {model.model} are not in files that it can read. Give weights_id, "
            "a name that you change whenever they do"
        )
    return list(map(file_digest, files))


def _files(folder: Path) -> list[Path]:
    """The files of the weights, and those that configure the processors of media."""
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix in _WEIGHTS or (file.suffix == ".json" and "processor" in file.name)
    )


def _device_name(device: torch.device) -> list[Any]:
    if device.type != "cpu":
        return [torch.get_device_module(device).get_device_name(device)]
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)()
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), has_amx]


def _material(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _material(each) for key, each in value.items() if key not in IMMATERIAL}


def json_digest(value: object) -> bytes:
    return blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=16).digest()
