"""Reads the model and its drafter, as far as their recorded ops. No weight is loaded yet."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch

from warmturn.cache.kv_format import KvFormat
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine.options import EngineOptions
from warmturn.engine.progress import logging_progress
from warmturn.engine.speculation.checkpoint import CheckpointHead
from warmturn.engine.speculation.head import Head
from warmturn.engine.speculation.methods import blaming_drafter, open_head
from warmturn.engine.speculation.mtp import MtpHead
from warmturn.errors import SetupError
from warmturn.kernels.coding import CODINGS, INT4
from warmturn.kernels.ops import Program
from warmturn.model import formats
from warmturn.model.checkpoint import AnySource, open_source, read_tensors
from warmturn.model.config import ModelConfig, read_config, read_quantization_config
from warmturn.model.decoder import EMBEDDING, HEAD, Recording, Taps, record
from warmturn.model.fingerprint import fingerprint, of_part
from warmturn.model.settings import read_settings
from warmturn.model.stored import list_tensors
from warmturn.model.weights import Weights
from warmturn.pool.pages import Geometry

if TYPE_CHECKING:
    from warmturn.ranks.sharding import Sharding


@dataclass(frozen=True)
class ModelSpec:
    """A model as its files describe it, before any weight has been read."""

    source: AnySource
    config: ModelConfig
    files: list[Path]
    quantization: str | None
    weights: Weights
    recording: Recording
    head: Head | None = None  # This and the next are set for a drafter's head.
    head_of: Self | None = None  # The model whose hidden states it takes.
    taps: Taps | None = None  # What it gives to a head.
    sharding: "Sharding | None" = None  # With several ranks.

    @property
    def geometry(self) -> Geometry:
        """That of its records, and of a single rank's pool."""
        own = self.recording
        return Geometry(own.layout, own.block_bytes, own.recurrent_used, own.heads)

    @property
    def pool_geometry(self) -> Geometry:
        return self.sharding.geometry if self.sharding else self.geometry

    @property
    def program(self) -> Program:
        """What this process runs."""
        return self.sharding.programs[0] if self.sharding else self.recording.program

    @property
    def kv_format(self) -> KvFormat:
        return self.recording.program.kv_format

    @cached_property
    def fingerprint(self) -> bytes:
        if self.head_of and self.source is self.head_of.source:
            return of_part(self.head_of.fingerprint, "mtp")
        variants = [CODINGS[self.quantization].scheme] if self.quantization else []
        variants += [self.head_of.fingerprint.hex()] if self.head_of else self.config.variants
        return fingerprint(self.source.folder, self.files, self.kv_format.dtype, *variants)


def spec_from_config(source: AnySource, config: ModelConfig, options: EngineOptions) -> ModelSpec:
    """Describes a model before its weights are downloaded. Its sizes are lower bounds."""
    return _sharded(_record(source, config, [], options.quantization, options), options)


def read_models(
    source: AnySource, config: ModelConfig, tokenizer: Tokenizer, options: EngineOptions
) -> tuple[ModelSpec, ModelSpec | None]:
    """Describes the model and any drafter, and checks their weight files."""
    speculation = options.speculation
    drafter = None
    head = open_head(speculation, source, config)
    if head and head.draft_rows >= options.step_tokens:
        raise SetupError(
            f"the drafter needs --max-num-batched-tokens {head.draft_rows + 1} or more, for its "
            "draft and the token before it"
        )
    files = _weight_files(source)
    model = _record(source, config, files, options.quantization, options, head)
    if isinstance(head, MtpHead):
        recording = head.record(model.weights, config.tied, model.recording)
        drafter = replace(model, recording=recording, head=head, head_of=model, taps=None)
    model.weights.check()
    if speculation and speculation.model:
        with blaming_drafter(speculation):
            if isinstance(head, CheckpointHead):
                drafter = _checkpoint_head(head, speculation.quantization, model)
            else:
                own = open_source(speculation.model)
                drafter = _draft_model(own, speculation.quantization, tokenizer, options)
    return _sharded(model, options), drafter


def read_sharding(source: AnySource, options: EngineOptions) -> "Sharding":
    """In another rank's process, reads the model again as `read_models` has. Only rank 0 drafts.

    `source` is rank 0's, since the model's name may stand for a newer commit by now.
    """
    config = read_config(source.folder, options.max_model_len)
    head = open_head(options.speculation, source, config)
    files = source.weight_files()
    model = _record(source, config, files, options.quantization, options, head)
    sharding = _sharded(model, options).sharding
    assert sharding
    return sharding


def _sharded(model: ModelSpec, options: EngineOptions) -> ModelSpec:
    size = options.tensor_parallel_size
    if size == 1:
        return model
    from warmturn.ranks.sharding import shard

    return replace(
        model, sharding=shard(model.recording, model.geometry, size, options.layer_split)
    )


def _weight_files(source: AnySource) -> list[Path]:
    with logging_progress("Downloading the weights"):
        return source.weight_files()


def _checkpoint_head(head: CheckpointHead, quantization: str | None, model: ModelSpec) -> ModelSpec:
    source = head.source
    files = _weight_files(source)
    scheme = read_quantization_config(source.folder, read_settings(source.folder))
    weights = Weights(formats.unpack(list_tensors(files), scheme), CODINGS.get(quantization))
    head.take_weights(weights, model.source, model.weights, model.recording)
    recording = head.record(weights, False, model.recording)
    weights.check()
    return ModelSpec(source, model.config, files, quantization, weights, recording, head, model)


def _draft_model(
    source: AnySource, quantization: str | None, tokenizer: Tokenizer, options: EngineOptions
) -> ModelSpec:
    config = read_config(source.folder, options.max_model_len)
    if not tokenizer.agrees_with(Tokenizer(source.folder)):
        raise SetupError("its tokenizer has another vocabulary")
    model = _record(source, config, _weight_files(source), quantization, options)
    model.weights.check()
    return model


def _record(
    source: AnySource,
    config: ModelConfig,
    files: list[Path],
    quantization: str | None,
    options: EngineOptions,
    head: Head | None = None,
) -> ModelSpec:
    smallest = INT4 if config.quantization_config else None
    weights = Weights(read_tensors(source, files, config), CODINGS.get(quantization), smallest)
    if config.tied:
        weights.stand_in(HEAD, EMBEDDING)
    kv_dtype = options.kv_cache_dtype
    if kv_dtype == "auto":
        kv_dtype = "float32" if weights.dtype_of(EMBEDDING) == torch.float32 else "bfloat16"
    taps = head.taps if head else None
    recording = record(config.decoder, weights, config.tied, kv_dtype, taps)
    return ModelSpec(source, config, files, quantization, weights, recording, taps=taps)
