"""Makes the `TokenKeys` of a vLLM request, which cover its salt, its adapter and its media."""

import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warmturn.cache.keys import Paging, TokenKeys
from warmturn.integrations.vllm.fingerprint import json_digest


class _AdapterName(NamedTuple):
    """How vLLM identifies a LoRA adapter."""

    name: str
    number: int
    path: str


class _AdapterVersion(NamedTuple):
    """One state of an adapter's files, and the random nonce that stands for it in keys."""

    nonce: str
    files: list[tuple[str, int, int]]  # As `_stat` gave them when it was first used.


class KeyFactory:
    """Makes the keys of each request, and tracks the changes that must make them differ."""

    def __init__(self, paging: Paging):
        self._paging = paging
        self._run = secrets.token_hex(16)
        self._is_invalidated = False
        self._adapters: dict[_AdapterName, _AdapterVersion] = {}

    def invalidate_all(self) -> None:
        """Makes all later keys differ from earlier ones, for when the weights may have changed."""
        self._run = secrets.token_hex(16)
        self._is_invalidated = True

    def forget_adapter(self, lora: Any) -> None:
        """Call when vLLM is about to load an adapter's files again."""
        self._adapters.pop(_name_of(lora), None)

    def check_adapters(self) -> None:
        """Forgets those whose files have changed, which vLLM may have loaded again."""
        versions = self._adapters.items()
        self._adapters = {key: own for key, own in versions if own.files == _stat(key.path)}

    def keys_for(self, request: Any) -> TokenKeys:
        ids = np.array(request.prompt_token_ids, np.int32)
        inputs = {}
        for feature in request.mm_features or ():
            place = feature.mm_position
            digest = json_digest([feature.identifier, place.length])
            inputs[place.offset] = digest
            # For those who compare ids. No token is negative.
            ids[place.offset] = ~(int.from_bytes(digest[:4]) >> 1)
        # Which weights vLLM has for an adapter cannot be told from files that may have changed.
        lora = request.lora_request
        adapter = None
        if lora:
            if (key := _name_of(lora)) not in self._adapters:
                self._adapters[key] = _AdapterVersion(secrets.token_hex(16), _stat(key.path))
            adapter = self._adapters[key].nonce
        salt = [
            request.cache_salt or None,
            [self._run, adapter] if lora or self._is_invalidated else None,
        ]
        return TokenKeys(ids, json.dumps(salt) if any(salt) else None, self._paging, inputs)


def _name_of(lora: Any) -> _AdapterName:
    return _AdapterName(lora.lora_name, lora.lora_int_id, lora.lora_path)


def _stat(folder: str) -> list[tuple[str, int, int]]:
    """The name, size and time of change of each of its files."""
    with suppress(OSError):
        found = ((file.name, file.stat()) for file in Path(folder).expanduser().iterdir())
        return sorted((name, each.st_size, each.st_ctime_ns) for name, each in found)
    return []
