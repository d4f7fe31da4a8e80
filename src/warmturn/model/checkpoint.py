"""Opens a model in either container: safetensors or GGUF."""

from pathlib import Path

from warmturn.model import formats
from warmturn.model.config import ModelConfig
from warmturn.model.families import TENSOR_REWRITES
from warmturn.model.gguf.source import GgufSource
from warmturn.model.source import Source, locate
from warmturn.model.stored import Tensors, list_tensors

AnySource = Source | GgufSource


def open_source(model: str, revision: str | None = None) -> AnySource:
    """The result has a `folder` with the config and the tokenizer. No weights are fetched yet."""
    found = locate(model, revision)
    return found if isinstance(found, Source) else GgufSource(found)


def read_tensors(source: AnySource, files: list[Path], config: ModelConfig) -> Tensors:
    """Lists the tensors in `files`, the source's weight files. Each quantised matrix is one."""
    if isinstance(source, GgufSource):
        return source.tensors
    tensors = list_tensors(files)
    if rewrite := TENSOR_REWRITES.get(config.model_type):
        tensors = rewrite(tensors)
    return formats.unpack(tensors, config.quantization_config)
