"""The files that make a tokenizer and its templates.

They are read once, as text, and the tokenizer is made from that text alone. A router that is given
the same text therefore renders every prompt as its replica does.
"""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from warmturn.chat.tiktoken import RANKS, read_tiktoken
from warmturn.errors import SetupError

Files = Mapping[str, str]  # their text, by their path in the model's folder

BUILT_IN_TEMPLATES = Path(__file__).with_name("templates")  # Each is named for its `model_type`.

_SAME_TEMPLATE = {"deepseek_ref": "deepseek_v4"}  # SGLang's copies have a type of their own.
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(_TEMPLATE, "chat_template.json", "config.json", RANKS),
)
_NAMED_TEMPLATE = re.compile(rf"{_NAMED_TEMPLATES}/[^/\\\0]+\.jinja")


def read_files(folder: Path) -> dict[str, str]:
    named = sorted(
        f"{_NAMED_TEMPLATES}/{p.name}" for p in folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")
    )
    files = {}
    for name in (*_NAMES, *named):
        if (path := folder / name).exists() or path.is_symlink():
            try:
                files[name] = path.read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise SetupError(f"cannot read {path}: {error}") from error
    return files


def with_only_template(files: Files, template: str) -> dict[str, str]:
    others = {name: text for name, text in files.items() if not _NAMED_TEMPLATE.fullmatch(name)}
    return others | {_TEMPLATE: template}


def load_pretrained(files: Files, where: str) -> Any:
    """`where` says, for an error, whose files they are."""
    if not files.keys() & {"tokenizer.json", RANKS}:
        raise SetupError(f"{where} has no tokenizer.json")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / _NAMED_TEMPLATES).mkdir()
        for file, text in files.items():
            if file in _NAMES or _NAMED_TEMPLATE.fullmatch(file):
                (folder / file).write_text(text, encoding="utf-8")
        try:
            return _load(folder, files)
        except Exception as error:  # the tokenizers library raises plain exceptions
            cause = _invalid_json(files) or error
            raise SetupError(f"cannot load the tokenizer of {where}: {cause}") from error


def _load(folder: Path, files: Files) -> Any:
    given: dict[str, Any] = {}
    if "tokenizer.json" not in files:
        # With a vocab_file, transformers would convert it again, by another model's pattern.
        given = {"tokenizer_object": read_tiktoken(folder), "vocab_file": ""}
    pretrained = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True, **given)
    if not pretrained.chat_template and "chat_template.json" in files:
        pretrained.chat_template = json.loads(files["chat_template.json"])["chat_template"]
    pretrained.chat_template = pretrained.chat_template or _built_in_template(files)
    return pretrained


def _built_in_template(files: Files) -> str | None:
    """Some families publish code that renders a chat, and no template. No model's code is run."""
    config = json.loads(files.get("config.json", "{}"))
    model_type = str(config.get("model_type")) if isinstance(config, dict) else ""
    for path in BUILT_IN_TEMPLATES.glob("*.jinja"):
        if path.stem == _SAME_TEMPLATE.get(model_type, model_type):
            return path.read_text(encoding="utf-8")
    return None


def _invalid_json(files: Files) -> str | None:
    """The libraries' errors name no file."""
    for name in (name for name in _NAMES if name.endswith(".json") and name in files):
        try:
            json.loads(files[name])
        except ValueError as error:
            is_pointer = files[name].startswith("version https://git-lfs")
            return f"{name} is a Git LFS pointer" if is_pointer else f"{name} is not JSON: {error}"
    return None
