"""Refuses a head that was trained for another model. `speculators` calls that its verifier."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import torch
from transformers import PreTrainedConfig

from warmturn.errors import SetupError
from warmturn.kernels.step import Ints
from warmturn.model import fields
from warmturn.model.checkpoint import AnySource, open_source
from warmturn.model.decoder import EMBEDDING, HEAD, Decoder, Taps
from warmturn.model.settings import read_settings
from warmturn.model.source import Source
from warmturn.model.stored import Stored, list_tensors
from warmturn.model.weights import Weights

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 32
# Fine-tuning and quantising leave an embedding's cosine near 1, and an unrelated one's is near 0.
_LEAST_COSINE = 0.5


class Verifier(msgspec.Struct):
    """The model that a head was trained for, as the head's `config.json` describes it."""

    name_or_path: str | None = None
    architectures: list[str] = []

    def check_sizes(
        self, model: Decoder, head: PreTrainedConfig, target_hidden_size: int | None, taps: Taps
    ) -> None:
        sizes = [
            ("hidden_size", fields.size(head, "hidden_size"), model.hidden_size),
            ("target_hidden_size", target_hidden_size, model.hidden_size),
            ("vocab_size", fields.size(head, "vocab_size"), model.vocab_size),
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

    def check_origin(self, source: AnySource, likeness: Callable[[], float | None]) -> None:
        """Models of one shape are told apart by their weights, since the same model has many names:
        it may be copied to a folder, quantised or fine-tuned. Weights that agree also outweigh the
        stated architecture, which the converter may have filled in with a default."""
        name = self.name_or_path
        if name == source.name:
            return
        cosine = likeness() if name else None
        if cosine is not None and cosine >= _LEAST_COSINE:
            return
        # A GGUF file's architecture is llama.cpp's, which may stand for several of ours.
        served = (
            read_settings(source.folder).get("architectures") if isinstance(source, Source) else []
        )
        made_for = self.architectures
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

    def likeness(
        self, weights: Weights, frozen: str | None, draft_ids: Ints | None, model_weights: Weights
    ) -> float | None:
        """The cosine between some rows of the served model's embedding or output matrix and the
        verifier's. Unless the verifier is a local folder, its rows are those of `frozen`, which
        the head's `weights` copy from it. `draft_ids` has the token of each of the head's logits.
        """
        matrix = EMBEDDING
        theirs = _local_embedding(self.name_or_path or "")
        if not theirs and frozen:
            matrix = frozen
            theirs = weights.stored(frozen)
        ours = model_weights.stored(matrix) or model_weights.stored(EMBEDDING)
        if not (ours and theirs and ours.shape[1:] == theirs.shape[1:]):
            return None
        token_ids = np.arange(ours.shape[0], dtype=np.int32)
        if matrix == HEAD and draft_ids is not None:
            token_ids = draft_ids
        if len(token_ids) != theirs.shape[0]:
            return None
        rows = np.linspace(0, len(token_ids) - 1, _SAMPLED_ROWS, dtype=np.int32)
        return float(torch.cosine_similarity(_rows(theirs, rows), _rows(ours, token_ids[rows]), 0))

    def _made_for_another(self, reason: str) -> SetupError:
        name = self.name_or_path
        return SetupError(f"it was made for another model{f', {name}' if name else ''}: {reason}")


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
