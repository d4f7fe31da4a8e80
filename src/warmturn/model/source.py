"""A model's files, from a folder or the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from warmturn.errors import SetupError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_METADATA = [
    *("config.json", "generation_config.json", _INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "tiktoken.model"),
    "additional_chat_templates/*.jinja",
]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return value


class Source:
    """Fetches the small files at once, and the weights only when asked."""

    def __init__(self, model: str):
        self.name = model
        self._is_local = Path(model).expanduser().is_dir()
        with disable_progress_bars():
            self.folder = Path(model).expanduser() if self._is_local else self._download(_METADATA)

    def weight_files(self) -> list[Path]:
        names = [_SINGLE]
        if (self.folder / _INDEX).exists() and not (self.folder / _SINGLE).exists():
            shards = read_json(self.folder / _INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise SetupError(f"{self.folder / _INDEX} has no weight_map")
            names = sorted(set(map(str, shards.values())))
        if not self._is_local:
            self._download(names, revision=self.folder.name)  # the commit of the small files
        for name in names:
            if not (self.folder / name).is_file():
                raise SetupError(f"{self.name} has no {name}; weights must be safetensors")
        return [self.folder / name for name in names]

    def _download(self, names: list[str], revision: str | None = None) -> Path:
        try:
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=names))
        except Exception as error:  # the hub's errors and its HTTP client's share no base
            reason = " ".join(str(error).split())
            raise SetupError(
                f"{self.name!r} is not a folder, and cannot be fetched from Hugging Face: {reason}"
            ) from error
