"""Reads a head's checkpoint, as the `speculators` package saves it, and refuses one that was made
for another model."""

import logging
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import numpy as np
import torch
from transformers import PreTrainedConfig

from warmturn.engine.speculation.head import Head
from warmturn.errors import SetupError
from warmturn.kernels.step import Ints
from warmturn.model import fields
from warmturn.model.attention import AttentionLayer
from warmturn.model.checkpoint import AnySource, open_source
from warmturn.model.config import SHORT_ROPE, ModelConfig, parse_config
from warmturn.model.decoder import EMBEDDING, HEAD, Decoder, Recording, Taps
from warmturn.model.families import llama
from warmturn.model.rope import settle_longrope
from warmturn.model.settings import Settings, read_settings
from warmturn.model.source import Source
from warmturn.model.stored import Stored, list_tensors
from warmturn.model.weights import Weights

log = logging.getLogger(__name__)

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]

_SAMPLED_ROWS = 32
# Fine-tuning and quantising leave an embedding's cosine near 1, and an unrelated one's is near 0.
_LEAST_COSINE = 0.5


class _Verifier(msgspec.Struct):
    """The model that a head was trained for."""

    name_or_path: str | None = None
    architectures: list[str] = []


class _Proposal(msgspec.Struct):
    speculative_tokens: Size | None = None


class _Training(msgspec.Struct):
    verifier: _Verifier = msgspec.field(default_factory=_Verifier)
    proposal_methods: list[_Proposal] = []


class HeadSettings(msgspec.Struct, kw_only=True):
    """What every such `config.json` has. Each kind of head adds its own fields."""

    transformer_layer_config: dict[str, Any]
    draft_vocab_size: Size = 32_000
    target_hidden_size: Size | None = None
    speculators_config: _Training | None = None

    @property
    def most_tokens(self) -> int | None:
        """The longest draft that it can make, if there is a limit."""
        return None

    @property
    def trained_tokens(self) -> int | None:
        """The length of draft that it was trained for, if it says."""
        proposals = self.speculators_config.proposal_methods if self.speculators_config else []
        return proposals[0].speculative_tokens if proposals else self.most_tokens


def read_head_settings(folder: Path, kind: type[T]) -> T:
    try:
        return msgspec.convert(read_settings(folder), kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"config.json is not valid: {error}") from error


class CheckpointHead(Head):
    """A head that has its own checkpoint. A subclass describes its layers."""

    settings_type: ClassVar[type[HeadSettings]]

    def __init__(self, source: AnySource, model: ModelConfig):
        self.source = source
        self.settings = read_head_settings(source.folder, self.settings_type)
        self.layers = _layer_config(self.settings.transformer_layer_config)
        training = self.settings.speculators_config or _Training()
        self._verifier = training.verifier
        taps = self._taps(len(model.decoder.mixers))
        self._check_sizes(model.decoder, taps)
        try:
            settle_longrope(self.layers, 1 if SHORT_ROPE in model.variants else None)
            # The training copies a Ministral's rope with this in it, and then does not apply it.
            self.layers.rope_parameters.pop("llama_4_scaling_beta", None)
            super().__init__(self._decoder(taps), taps)
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise SetupError(f"config.json is not valid: {error!r}") from error

    def take_weights(
        self, weights: Weights, model_source: AnySource, model_weights: Weights, model: Recording
    ) -> None:
        """Checks the head's weights against the model's, and lends it those that it leaves out."""
        if self.settings.draft_vocab_size != self.decoder.vocab_size:
            self.token_ids = self._read_token_ids(weights.stored("d2t"))
        self._check_origin(weights, model_source, model_weights)
        weights.ignore("d2t", "t2d", "verifier_")
        if self._lacks_or_repeats(weights.stored(EMBEDDING), model_weights.stored(EMBEDDING)):
            weights.borrow(EMBEDDING, model.embedding)
        model_head = model_weights.stored(HEAD) or model_weights.stored(EMBEDDING)
        if self.token_ids is None and self._lacks_or_repeats(weights.stored(HEAD), model_head):
            weights.borrow(HEAD, model.head)

    @abstractmethod
    def _taps(self, model_layers: int) -> Taps: ...

    @abstractmethod
    def _decoder(self, taps: Taps) -> Decoder: ...

    @abstractmethod
    def _frozen_copy(self) -> str | None:
        """The name of the matrix that training leaves as the model has it, if any."""

    def _attention(self) -> AttentionLayer:
        bias = self.layers.attention_bias
        plain = llama.attention(self.layers, partial_rope=True)
        return replace(plain, qkv_bias=bias, out_bias=bias)

    @staticmethod
    def _lacks_or_repeats(own: Stored | None, models: Stored | None) -> bool:
        return not own or bool(models and own.dtype == models.dtype and own.equals(models))

    def _read_token_ids(self, offsets: Stored | None) -> Ints:
        """`d2t` holds how far each logit's token is from its index."""
        count = self.settings.draft_vocab_size
        if not offsets or offsets.shape != (count,):
            raise SetupError(f"draft_vocab_size={count} needs a tensor d2t of that length")
        token_ids = offsets.read().long().numpy() + np.arange(count)
        if token_ids.min() < 0 or token_ids.max() >= self.decoder.vocab_size:
            raise SetupError("its d2t leads to tokens outside the vocabulary")
        return np.asarray(token_ids, np.int32)

    # Whether it was made for this model.

    def _made_for_another(self, reason: str) -> SetupError:
        name = self._verifier.name_or_path
        return SetupError(f"it was made for another model{f', {name}' if name else ''}: {reason}")

    def _check_sizes(self, model: Decoder, taps: Taps) -> None:
        hidden_size = fields.size(self.layers, "hidden_size")
        sizes = [
            ("hidden_size", hidden_size, model.hidden_size),
            ("target_hidden_size", self.settings.target_hidden_size, model.hidden_size),
            ("vocab_size", fields.size(self.layers, "vocab_size"), model.vocab_size),
        ]
        for name, own, models in sizes:
            if own not in (None, models):
                raise self._made_for_another(f"its {name} is {own}, but this model's is {models}")
        layers = taps.layers
        depth = len(model.mixers)
        if not layers or len(set(layers)) < len(layers):
            raise SetupError(f"it must take the hidden states of distinct layers, not {layers}")
        if min(layers) < 0 or max(layers) > depth:
            raise self._made_for_another(
                f"it takes the hidden states of layers {list(layers)}, but this model has {depth}"
            )

    def _check_origin(self, weights: Weights, source: AnySource, model_weights: Weights) -> None:
        """Models of one shape are told apart by their weights, since the same model has many names:
        it may be copied to a folder, quantised or fine-tuned. Weights that agree also outweigh the
        stated architecture, which the converter may have filled in with a default."""
        name = self._verifier.name_or_path
        if name == source.name:
            return
        cosine = self._likeness(weights, model_weights) if name else None
        if cosine is not None and cosine >= _LEAST_COSINE:
            return
        # A GGUF file's architecture is llama.cpp's, which may stand for several of ours.
        served = (
            read_settings(source.folder).get("architectures") if isinstance(source, Source) else []
        )
        made_for = self._verifier.architectures
        if served and made_for and _family(served[0]) != _family(made_for[0]):
            raise self._made_for_another(f"that is a {made_for[0]}, and this is a {served[0]}")
        if cosine is not None:
            raise self._made_for_another(f"that model's weights are unlike those of {source.name}")
        if name:
            log.warning(
                "The drafter was made for %s, and holds nothing to compare with %s. If those are "
                "different models, few of its guesses will be accepted",
                name,
                source.name,
            )

    def _likeness(self, weights: Weights, model_weights: Weights) -> float | None:
        """Compares some rows of this model's embedding or head with those of the head's model."""
        matrix = EMBEDDING
        theirs = _local_embedding(self._verifier.name_or_path or "")
        if not theirs and (frozen := self._frozen_copy()):
            matrix = frozen
            theirs = weights.stored(frozen)
        ours = model_weights.stored(matrix) or model_weights.stored(EMBEDDING)
        if not (ours and theirs and ours.shape[1:] == theirs.shape[1:]):
            return None
        token_ids = np.arange(ours.shape[0], dtype=np.int32)
        if matrix == HEAD and self.token_ids is not None:
            token_ids = self.token_ids
        if len(token_ids) != theirs.shape[0]:
            return None
        rows = np.linspace(0, len(token_ids) - 1, _SAMPLED_ROWS, dtype=np.int32)
        return float(torch.cosine_similarity(_rows(theirs, rows), _rows(ours, token_ids[rows]), 0))


def _layer_config(raw: Settings) -> PreTrainedConfig:
    """All of a head's layers have one rope. If it lists several, that is the sliding layers'."""
    rope = raw.get("rope_parameters")
    if isinstance(rope, dict) and "sliding_attention" in rope:
        raw = raw | {"rope_parameters": rope["sliding_attention"]}
    raw = {"model_type": "qwen3"} | raw
    if raw["model_type"] not in ("llama", "qwen3"):
        raise SetupError(f"its layers must be those of llama or qwen3, not {raw['model_type']!r}")
    return parse_config(raw)


def _family(architecture: object) -> str:
    """Leaves out the task, since a model may be saved with or without its vision tower."""
    return str(architecture).rpartition("For")[0].lower()


def _local_embedding(name: str) -> Stored | None:
    """The embedding of the model with that name, if that is a folder on this machine."""
    try:
        if name and Path(name).is_dir():
            return list_tensors(open_source(name).weight_files()).get(EMBEDDING)
    except (SetupError, OSError):
        pass
    return None


def _rows(matrix: Stored, rows: Ints) -> torch.Tensor:
    return torch.cat([matrix.read(slice(row, row + 1)) for row in rows.tolist()]).float().flatten()
