"""Finds a GGUF model's files: one file, its shards, or `REPO:QUANT` on the Hugging Face hub."""

import atexit
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmturn.errors import SetupError
from warmturn.model.gguf.header import GgufFile, Metadata
from warmturn.model.gguf.tokenizer import tokenizer_files
from warmturn.model.hub import Repository

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_MODELS = re.compile(r"(^|[-_./])(mmproj|imatrix)|(^|/)mtp-", re.IGNORECASE)


@dataclass(frozen=True)
class GgufShards:
    """The files of one model, in order. They are on disk, or else in `repository`."""

    name: str
    files: list[GgufFile]
    repository: Repository | None = None

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """Finds a model on disk, given its one file or any of its shards."""
        paths = [path.with_name(name) for name in _shard_names(path.name)]
        if missing := [each for each in paths if not each.is_file()]:
            raise SetupError(f"{missing[0]} is missing")
        return cls(str(path), list(map(_local_file, paths)))

    @classmethod
    def on_hub(cls, repository: Repository, quant: str) -> Self:
        """Finds the files of `REPO:QUANT`, and downloads none of them."""
        listing = repository.list_files()
        names = _shard_names(_choose(repository.name, listing, quant))
        if missing := [name for name in names if name not in listing]:
            raise SetupError(f"{repository.name} has no {missing[0]}")
        files = [GgufFile(name, *repository.peek(name)) for name in names]
        return cls(f"{repository.name}:{quant}", files, repository)

    def downloaded(self) -> "GgufShards":
        if not self.repository:
            return self
        folder = self.repository.download([file.name for file in self.files])
        return GgufShards(self.name, [_local_file(folder / file.name) for file in self.files])

    def write_tokenizer(self, metadata: Metadata) -> Path:
        """Returns a folder with the tokenizer's files, which lasts until the process ends."""
        try:
            texts = tokenizer_files(metadata)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise SetupError(f"the tokenizer in {self.name} is not valid: {error!r}") from error
        folder = Path(tempfile.mkdtemp(prefix="warmturn-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for file, text in texts.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")
        return folder


def _local_file(path: Path) -> GgufFile:
    path = path.absolute()
    return GgufFile(str(path), path.stat().st_size, lambda: path.open("rb"))


def _shard_names(name: str) -> list[str]:
    if not (found := _SHARD.search(name)):
        return [name]
    total = found[2]
    return [_SHARD.sub(f"-{n:05}-of-{total}", name) for n in range(1, max(1, int(total)) + 1)]


def _choose(repository: str, listing: list[str], quant: str) -> str:
    """Finds the one model whose name ends in `quant`, in upper or lower case."""
    models = {
        _SHARD.sub("", name): name
        for name in listing
        if name.lower().endswith(".gguf") and not _NOT_MODELS.search(name)
    }
    ending = re.compile(
        rf"(^|[-_./]){re.escape(quant.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE
    )
    found = list(filter(ending.search, models))
    # `Q4_K_M` means that name itself rather than `UD-Q4_K_M`.
    found = [name for name in found if not ending.sub("", name).upper().endswith("-UD")] or found
    if len(found) == 1:
        return models[found[0]]
    listed = ", ".join(sorted(found or models)) or "none"
    raise SetupError(f"{repository} does not have one GGUF file for {quant}; it has: {listed}")
