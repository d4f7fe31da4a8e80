"""All that decides a record's bytes, beside the tokens. docs/records.md fixes how it is hashed."""

import json
import os
import platform
import secrets
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from warmturn.cache.keys import Paging, TokenKeys
from warmturn.errors import SetupError
from warmturn.integrations.vllm.groups import Groups
from warmturn.model.fingerprint import IMMATERIAL, file_digest

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_LANDMARKS = ("model.safetensors.index.json", "model.safetensors", "config.json")


def describe_model(config: Any, weights_id: str | None) -> dict[str, Any]:
    model, draft = config.model_config, config.speculative_config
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
    config: Any, groups: Groups, tensors: dict[str, torch.Tensor], backends: list[str]
) -> dict[str, Any]:
    """A page is opaque, so whatever may arrange it otherwise counts."""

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


def fingerprint(
    version: str, model: dict[str, Any], pages: dict[str, Any], rank: int, ranks: int
) -> bytes:
    return _digest(["vllm", version, model, pages, rank, ranks])


class _Adapter(NamedTuple):
    name: str
    number: int
    path: str


class _Version(NamedTuple):
    nonce: str
    files: list[tuple[str, int, int]]  # as they were when it was first used


class Lines:
    """Makes a request's line, whose keys cover its salt, its adapter and its media."""

    def __init__(self, paging: Paging):
        self._paging, self._run, self._is_apart = paging, secrets.token_hex(16), False
        self._adapters: dict[_Adapter, _Version] = {}

    def part_ways(self) -> None:
        """The weights may no longer be the fingerprint's, so no key is to be as any other was."""
        self._run, self._is_apart = secrets.token_hex(16), True

    def forget_adapter(self, lora: Any) -> None:
        """vLLM is about to load its files again."""
        self._adapters.pop(_name_of(lora), None)

    def check_adapters(self) -> None:
        """Forgets those whose files have changed, which vLLM may have loaded again."""
        versions = self._adapters.items()
        self._adapters = {key: own for key, own in versions if own.files == _stat(key.path)}

    def of(self, request: Any) -> TokenKeys:
        ids, inputs = np.array(request.prompt_token_ids, np.int32), {}
        for feature in request.mm_features or ():
            place = feature.mm_position
            digest = inputs[place.offset] = _digest([feature.identifier, place.length])
            # For those who compare ids. No token is negative.
            ids[place.offset] = ~(int.from_bytes(digest[:4]) >> 1)
        # Which weights vLLM has for an adapter cannot be told from files that may have changed.
        lora, adapter = request.lora_request, None
        if lora:
            if (key := _name_of(lora)) not in self._adapters:
                self._adapters[key] = _Version(secrets.token_hex(16), _stat(key.path))
            adapter = self._adapters[key].nonce
        salt = [
            request.cache_salt or None,
            [self._run, adapter] if lora or self._is_apart else None,
        ]
        return TokenKeys(ids, json.dumps(salt) if any(salt) else None, self._paging, inputs)


def _name_of(lora: Any) -> _Adapter:
    return _Adapter(lora.lora_name, lora.lora_int_id, lora.lora_path)


def _stat(folder: str) -> list[tuple[str, int, int]]:
    """The name, size and time of change of each of its files."""
    with suppress(OSError):
        found = ((file.name, file.stat()) for file in Path(folder).expanduser().iterdir())
        return sorted((name, each.st_size, each.st_ctime_ns) for name, each in found)
    return []


def _weights(config: Any) -> list[str]:
    model, loading = config.model_config, config.load_config
    place, files = Path(model.model).expanduser(), []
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
    """Weights, and the settings of its processors of media."""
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


def _digest(value: object) -> bytes:
    return blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=16).digest()
