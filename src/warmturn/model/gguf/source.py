"""A GGUF model, from a file, its shards, or `REPO:QUANT` on the Hugging Face hub."""

import atexit
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from warmturn.errors import SetupError
from warmturn.model.config import ModelConfig
from warmturn.model.gguf.architectures import ARCHITECTURES
from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.gguf.header import GgufFile, Metadata, read_header
from warmturn.model.gguf.tensors import as_stored
from warmturn.model.gguf.tokenizer import tokenizer_files
from warmturn.model.hub import Repository
from warmturn.model.settings import Settings
from warmturn.model.stored import Tensors

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_MODELS = re.compile(r"(^|[-_./])(mmproj|imatrix)|(^|/)mtp-", re.IGNORECASE)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufSource:
    """Gives a GGUF model as `Source` gives any other. `folder` is a temporary one, with the config
    and the tokenizer that the file implies. Only headers are read until `weight_files` is called.
    """

    def __init__(self, name: str, files: list[GgufFile], repository: Repository | None = None):
        self.name = name
        self._names = [file.name for file in files]
        self._repository = repository
        metadata, config, self._tensors = _convert(files)
        self.folder = Path(tempfile.mkdtemp(prefix="warmturn-gguf-"))
        atexit.register(shutil.rmtree, self.folder, ignore_errors=True)
        try:
            texts = tokenizer_files(metadata)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise SetupError(f"the tokenizer in {files[0].name} is not valid: {error!r}") from error
        texts["config.json"] = json.dumps(config)
        texts["generation_config.json"] = json.dumps(_generation_config(metadata))
        for file, text in texts.items():
            (self.folder / file).parent.mkdir(exist_ok=True)
            (self.folder / file).write_text(text, encoding="utf-8")

    @classmethod
    def of_file(cls, path: Path) -> "GgufSource":
        """The path may be that of any shard."""
        paths = [path.with_name(name) for name in _shard_names(path.name)]
        if missing := [each for each in paths if not each.is_file()]:
            raise SetupError(f"{missing[0]} is missing")
        return cls(str(path), list(map(_local_file, paths)))

    @classmethod
    def on_hub(cls, repository: Repository, quant: str) -> "GgufSource":
        sizes = repository.file_sizes()
        names = _shard_names(_choose(repository.name, sizes, quant))
        if missing := [name for name in names if name not in sizes]:
            raise SetupError(f"{repository.name} has no {missing[0]}")
        files = [GgufFile(name, sizes[name], partial(repository.open, name)) for name in names]
        return cls(f"{repository.name}:{quant}", files, repository)

    def weight_files(self) -> list[Path]:
        if not self._repository:
            return list(map(Path, self._names))
        folder = self._repository.download(self._names)
        paths = [folder / name for name in self._names]
        self._tensors = _convert(list(map(_local_file, paths)))[2]
        return paths

    def tensors(self, files: list[Path], config: ModelConfig) -> Tensors:
        """They are known from the headers, before any download."""
        return self._tensors


def _local_file(path: Path) -> GgufFile:
    path = path.absolute()
    return GgufFile(str(path), path.stat().st_size, partial(open, path, "rb"))


def _shard_names(name: str) -> list[str]:
    if not (found := _SHARD.search(name)):
        return [name]
    total = found[2]
    return [_SHARD.sub(f"-{n:05}-of-{total}", name) for n in range(1, max(1, int(total)) + 1)]


def _choose(repository: str, sizes: Mapping[str, int], quant: str) -> str:
    """Finds the one model whose name ends in `quant`, in either case."""
    models = {
        _SHARD.sub("", name): name
        for name in sizes
        if name.lower().endswith(".gguf") and not _NOT_MODELS.search(name)
    }
    ending = re.compile(
        rf"(^|[-_./]){re.escape(quant.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE
    )
    found = sorted(filter(ending.search, models), key=len)
    # `Q4_K_M` means that name itself rather than `UD-Q4_K_M`.
    if len(found) == 1 or (found and len(found[0]) < len(found[1])):
        return models[found[0]]
    listed = ", ".join(sorted(found or models)) or "none"
    raise SetupError(f"{repository} does not have one GGUF file for {quant}; it has: {listed}")


def _convert(files: list[GgufFile]) -> tuple[Metadata, Settings, Tensors]:
    """Returns the metadata, and the config and tensors of the checkpoint that it was made from."""
    headers = list(map(read_header, files))
    metadata = headers[0][0]
    name = files[0].name
    if (shards := metadata.get("split.count") or 1) != len(files):
        raise SetupError(
            f"{name} is one of {shards} shards, "
            f"whose names must end as in -00001-of-{shards:05}.gguf"
        )
    if (kind := metadata.get("general.type", "model")) != "model":
        raise SetupError(f"{name} is not a model: its general.type is {kind!r}")
    if (architecture := str(metadata.get("general.architecture"))) not in ARCHITECTURES:
        raise SetupError(
            f"the GGUF architecture {architecture!r} is not supported; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )
    tensors = {info.name: as_stored(info) for _, infos in headers for info in infos}
    try:
        conversion = Conversion(metadata, tensors)
        config = ARCHITECTURES[architecture](conversion)
    except KeyError as error:
        raise SetupError(f"{name} lacks {error.args[0]}") from error
    except (TypeError, ValueError, ArithmeticError, RuntimeError, IndexError) as error:
        raise SetupError(f"the metadata of {name} does not fit its tensors: {error}") from error
    return metadata, config, conversion.tensors


def _generation_config(metadata: Metadata) -> Settings:
    ends = (metadata.get(f"tokenizer.ggml.{each}_token_id") for each in ("eos", "eot", "eom"))
    config = {field: metadata.get(f"general.sampling.{key}") for key, field in _SAMPLING.items()}
    return config | {
        "eos_token_id": [each for each in ends if each is not None],
        "suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens"),
    }
