"""Reads a head's checkpoint, as the `speculators` package saves it."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import numpy as np
from transformers import PreTrainedConfig

from warmturn.engine.speculation.head import Head
from warmturn.engine.speculation.verifier import Verifier
from warmturn.errors import SetupError
from warmturn.kernels.step import Ints
from warmturn.model.attention import AttentionLayer
from warmturn.model.checkpoint import AnySource
from warmturn.model.config import SHORT_ROPE, ModelConfig, parse_config
from warmturn.model.decoder import EMBEDDING, HEAD, Decoder, Recording, Taps
from warmturn.model.families import llama
from warmturn.model.rope import settle_longrope
from warmturn.model.settings import Settings, read_settings
from warmturn.model.stored import Stored
from warmturn.model.weights import Weights

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class _Proposal(msgspec.Struct):
    speculative_tokens: Size | None = None


class _Training(msgspec.Struct):
    verifier: Verifier = msgspec.field(default_factory=Verifier)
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
        self._verifier.check_sizes(
            model.decoder, self.layers, self.settings.target_hidden_size, taps
        )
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
        cosine = partial(
            self._verifier.likeness, weights, self._frozen_copy(), self.token_ids, model_weights
        )
        self._verifier.check_origin(model_source, cosine)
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


def _layer_config(raw: Settings) -> PreTrainedConfig:
    """All of a head's layers have one rope. If it lists several, that is the sliding layers'."""
    rope = raw.get("rope_parameters")
    if isinstance(rope, dict) and "sliding_attention" in rope:
        raw = raw | {"rope_parameters": rope["sliding_attention"]}
    raw = {"model_type": "qwen3"} | raw
    if raw["model_type"] not in ("llama", "qwen3"):
        raise SetupError(f"its layers must be those of llama or qwen3, not {raw['model_type']!r}")
    return parse_config(raw)
