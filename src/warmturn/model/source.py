"""A model's files, from a folder or the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from warmturn.errors import SetupError
from warmturn.model.settings import read_json

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".npz")
_METADATA = [
    *("config.json", "generation_config.json", "adapter_config.json", _INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "tiktoken.model"),
    "additional_chat_templates/*.jinja",
]


class Source:
    """A model's folder or Hugging Face repository. It fetches the small files at once, and the
    weights only when asked."""

    def __init__(self, model: str):
        self.name = model
        self._is_local = Path(model).expanduser().is_dir()
        if Path(model).expanduser().is_file():
            raise SetupError(f"{model} is a file; give the folder that has the model's config.json")
        with disable_progress_bars():
            self.folder = Path(model).expanduser() if self._is_local else self._download(_METADATA)

    def weight_files(self) -> list[Path]:
        names = self._weight_names()
        if not self._is_local:
            self._download(names, revision=self.folder.name)  # the commit of the small files
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            others = sorted(f.name for f in self.folder.iterdir() if f.suffix in _OTHER_FORMATS)
            hint = f", and not {others[0]}" if others else ""
            raise SetupError(f"{self.name} has no {missing[0]}; weights must be safetensors{hint}")
        return [self.folder / name for name in names]

    def _weight_names(self) -> list[str]:
        present = sorted(file.name for file in self.folder.glob("[!.]*.safetensors"))
        if not (self.folder / _INDEX).exists():
            return present if self._is_local and present and _SINGLE not in present else [_SINGLE]
        shards = read_json(self.folder / _INDEX).get("weight_map")
        if not (shards and isinstance(shards, dict)):
            raise SetupError(f"{self.folder / _INDEX} has no weight_map")
        names = sorted(set(map(str, shards.values())))
        if _SINGLE in names or _SINGLE not in present:
            return names
        if set(names) <= set(present):  # transformers would take the one, and vLLM the others
            raise SetupError(
                f"{self.name} has both {_SINGLE} and the shards that {_INDEX} lists. "
                "Remove whichever an earlier save left behind"
            )
        return [_SINGLE]

    def _download(self, names: list[str], revision: str | None = None) -> Path:
        try:
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=names))
        except Exception as error:  # the hub's errors and its HTTP client's share no base
            reason = " ".join(str(error).split())
            raise SetupError(
                f"{self.name!r} is not a folder, and cannot be fetched from Hugging Face: {reason}"
            ) from error
