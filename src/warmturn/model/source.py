"""A model's files, from a folder or the Hugging Face hub."""

import re
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from warmturn.errors import SetupError
from warmturn.model.gguf.files import GgufShards
from warmturn.model.gguf.header import read_header
from warmturn.model.hub import Repository
from warmturn.model.settings import MODELOPT_FILE, read_json

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".onnx", ".npz")
_REPOSITORY_AND_QUANT = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")
_COULD_BE_ON_HUB = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:[\w./-]+)?")
_METADATA = [
    *("config.json", "generation_config.json", "adapter_config.json", _INDEX),
    MODELOPT_FILE,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "tiktoken.model"),
    "additional_chat_templates/*.jinja",
]


def tokenizer_folder(model: str) -> Path:
    """A folder with the model's tokenizer. It fetches no weights, and needs no torch."""
    found = locate(model)
    if isinstance(found, Source):
        return found.folder
    return found.write_tokenizer(read_header(found.files[0])[0])


def check_location(model: str) -> None:
    """Refuses at once a path that does not exist, unless it could also name a repository."""
    if not (_COULD_BE_ON_HUB.fullmatch(model) or Path(model).expanduser().exists()):
        raise SetupError(f"{model!r} is not a folder or a file, nor an id on Hugging Face")


def locate(model: str, revision: str | None = None) -> "Source | GgufShards":
    """Finds a model's files. `model` is a folder, a GGUF file, a repository, or `REPO:QUANT`."""
    path = Path(model).expanduser()
    if revision is not None and path.exists():
        raise SetupError(f"--revision is for a model on the hub, but {model} is on this machine")
    if path.suffix.lower() == ".gguf" and ":" not in path.name and not path.is_dir():
        return GgufShards.of_file(path)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":  # Some programs keep them under their hashes.
                return GgufShards.of_file(path)
        raise SetupError(f"{model} is a file; give the folder that has the model's config.json")
    if not path.exists() and (found := _REPOSITORY_AND_QUANT.fullmatch(model)):
        return GgufShards.on_hub(Repository(found[1], revision), found[2])
    return Source(model, revision)


class Source:
    """A folder or Hugging Face repository with safetensors. It fetches the small files at once, and
    the weights only when asked."""

    def __init__(self, model: str, revision: str | None = None):
        self.name = model
        self.folder = Path(model).expanduser()
        self._repository = None if self.folder.is_dir() else Repository(model, revision)
        if self._repository:
            with disable_progress_bars():
                self._repository.take_commit_of("config.json")
                self.folder = self._repository.download(_METADATA, are_patterns=True)
        if not (self.folder / "config.json").exists():
            self._refuse_gguf()

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files, and first downloads any that are missing."""
        names = self._weight_names()
        if self._repository and not all((self.folder / name).is_file() for name in names):
            self._check_present(names)
            self._repository.download(names)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            self._check_present(missing)
            raise SetupError(f"{self.name}'s {missing[0]} could not be fetched")
        return [self.folder / name for name in names]

    def _listing(self) -> list[str]:
        if self._repository:
            return self._repository.list_files()
        return sorted(each.name for each in self.folder.iterdir() if each.is_file())

    def _check_present(self, names: list[str]) -> None:
        listing = self._listing()
        if missing := [name for name in names if name not in listing]:
            self._refuse_gguf()
            others = [name for name in listing if name.endswith(_OTHER_FORMATS)]
            hint = f", and not {others[0]}" if others else ""
            raise SetupError(f"{self.name} has no {missing[0]}; weights must be safetensors{hint}")

    def _refuse_gguf(self) -> None:
        """Says how to choose among GGUF files, if those are all the weights that there are."""
        listing = self._listing()
        found = [name for name in listing if name.endswith(".gguf") and "mmproj" not in name]
        if found and not any(name.endswith(".safetensors") for name in listing):
            example = f"{self.name}:{found[0]}" if self._repository else self.folder / found[0]
            raise SetupError(f"{self.name} has GGUF files, so name one of them, as in {example}")

    def _weight_names(self) -> list[str]:
        present = sorted(file.name for file in self.folder.glob("[!.]*.safetensors"))
        if not (self.folder / _INDEX).exists():
            return (
                present
                if not self._repository and present and _SINGLE not in present
                else [_SINGLE]
            )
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
