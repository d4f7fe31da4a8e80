"""Drafts with the multi-token prediction head in the model's own checkpoint.

`model/mtp.py` and each family say what that head computes.
"""

from warmturn.engine.speculation.config import SpeculativeConfig
from warmturn.engine.speculation.draft_cache import DraftStep
from warmturn.engine.speculation.draft_model import DraftModelProposer
from warmturn.engine.speculation.head import Head
from warmturn.engine.speculation.head_cache import HeadCache
from warmturn.engine.speculation.proposer import Proposer
from warmturn.errors import SetupError
from warmturn.model.checkpoint import AnySource
from warmturn.model.config import ModelConfig
from warmturn.model.decoder import Recording, Taps
from warmturn.model.gguf.source import GgufSource
from warmturn.model.weights import Weights


class MtpHead(Head):
    """It takes a token and the model's final hidden state of the token before."""

    def __init__(self, source: AnySource, model: ModelConfig):
        if isinstance(source, GgufSource):
            raise SetupError(
                "an MTP head is not read from GGUF files; serve the model's safetensors, or use "
                "another method"
            )
        if not model.decoder.mtp:
            raise SetupError(
                f"the method mtp needs a head that this {model.model_type} does not have, or that "
                "warmturn cannot run; use another method"
            )
        super().__init__(model.decoder.mtp, Taps())

    def record(self, weights: Weights, tied: bool, model: Recording) -> Recording:
        """Fine-tuning and quantising often drop the head, and leave the config as it was."""
        if (name := f"{self.decoder.names.norm}.weight") not in weights:
            raise SetupError(
                f"the checkpoint was saved without its MTP head: the weights lack {name}; use "
                "another method"
            )
        return super().record(weights, tied, model)

    def make_proposer(self, cache: HeadCache, config: SpeculativeConfig) -> Proposer:
        return MtpProposer(cache)


class MtpProposer(DraftModelProposer):
    """After its first guess, the head's own hidden state stands in for the model's. That goes in
    the last columns of the row that its program is given."""

    _cache: HeadCache

    def _token_id(self, index: int) -> int:
        return self._cache.token_id(index)

    def _feed_back(self, step: DraftStep, rows: list[int]) -> None:
        if not step:
            return
        hidden = self._cache.drafter.kernels.hidden()
        for (_, chunk), row in zip(step, rows, strict=True):
            chunk.given = self._cache.blank_rows(1)
            chunk.given[0, -hidden.shape[1] :] = hidden[row]
