"""Presents a GGUF model as the checkpoint that it was converted from."""

import json
from collections.abc import Callable
from pathlib import Path

from warmturn.errors import SetupError
from warmturn.model.gguf.architectures import ARCHITECTURES
from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.gguf.files import GgufShards
from warmturn.model.gguf.header import GgufFile, Metadata, read_header
from warmturn.model.gguf.tensors import as_stored
from warmturn.model.gguf.tokenizer import end_ids
from warmturn.model.settings import Settings
from warmturn.model.stored import Tensors

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufSource:
    """A GGUF model, with the interface that `Source` has for safetensors.

    `folder` is temporary, and has the config and the tokenizer that the file implies. Those and
    `tensors` come from the headers, so they are known before any download.
    """

    def __init__(self, shards: GgufShards, written_folder: Path | None = None):
        self.name = shards.name
        self._shards = shards
        metadata, config, self.tensors = _convert(shards.files)
        self.folder = written_folder or shards.write_tokenizer(metadata)
        if not written_folder:
            generation = _generation_config(metadata)
            (self.folder / "config.json").write_text(json.dumps(config))
            (self.folder / "generation_config.json").write_text(json.dumps(generation))

    def __reduce__(self) -> tuple[Callable[..., "GgufSource"], tuple[Path, Path]]:
        """Another rank reads the same files. It shares `folder`, since it ends by being killed, and
        so could not remove one of its own."""
        return _reopen, (self.weight_files()[0], self.folder)

    def weight_files(self) -> list[Path]:
        """Downloads the files if need be. `tensors` then reads from the copies on disk."""
        if self._shards.repository:
            self._shards = self._shards.downloaded()
            _, config, self.tensors = _convert(self._shards.files)
            if json.dumps(config) != (self.folder / "config.json").read_text():
                raise SetupError(f"{self.name} has changed on the hub meanwhile; start again")
        return [Path(file.name) for file in self._shards.files]


def _reopen(file: Path, folder: Path) -> GgufSource:
    return GgufSource(GgufShards.of_file(file), folder)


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
    config = {field: metadata.get(f"general.sampling.{key}") for key, field in _SAMPLING.items()}
    return config | {
        "eos_token_id": end_ids(metadata),
        "suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens"),
    }
