"""Finds a model's `config.json`: in a file, in a folder or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from warmturn.errors import SetupError
from warmturn.sizes import format_size

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?(e[-+]?\d+)?\s*", re.ASCII | re.IGNORECASE)
_LARGEST_BYTES = 2**24  # so that weights, given by mistake, are not read whole


def read_json(model: str) -> dict[str, Any]:
    try:
        path = _find(model)
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise SetupError(f"{path} is not a config: it is over {format_size(_LARGEST_BYTES)}")
        value = _with_plain_numbers(json.loads(data))  # which knows BOMs and UTF-16
    except OSError as error:
        raise SetupError(f"cannot read {error.filename or model}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{model} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return value


def _with_plain_numbers(value: Any) -> Any:
    """Converters and editors write a count as `32.0` or `"32"`. Each becomes 32, at any depth."""
    if isinstance(value, dict):
        return {name: _with_plain_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_plain_numbers(each) for each in value]
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _find(model: str) -> Path:
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    if path.is_dir():
        return path / "config.json"
    return _download(model) if _HUB_ID.fullmatch(model) and not path.exists() else path


def _download(model: str) -> Path:
    # The hub's client takes longer to import than all the rest.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # before huggingface_hub 2 this is no context manager
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        reason = " ".join(str(error).split())
        raise SetupError(
            f"{model!r} is no file or folder, and cannot be fetched from Hugging Face: {reason}"
        ) from error
