"""DSpark: DFlash with two small additions, which go through a block one slot after another.

The Markov head turns the token before a slot into a short *code*, and adds a product of that code
to the slot's logits. The confidence head gives the chance that the slot's guess is accepted if
those before it were, which decides where the draft ends.

Only that product is large, so it runs on the kernels. The rest runs on the host, for one sequence
at a time, so that no draft depends on the batch.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
import numpy as np

from warmturn.engine.speculation.config import SpeculativeConfig
from warmturn.engine.speculation.dflash import DFlashHead, DFlashProposer, DFlashSettings
from warmturn.engine.speculation.draft_cache import Twin
from warmturn.engine.speculation.drafter import Guesses, guess
from warmturn.engine.speculation.head_cache import HeadCache
from warmturn.engine.speculation.proposer import Drafts, Proposer
from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Program, Vector
from warmturn.kernels.step import Chunk, Floats
from warmturn.model.decoder import Decoder, Recording
from warmturn.model.graph import Graph
from warmturn.model.parts import Out, project, select
from warmturn.model.weights import Weights

_MARKOV_EMBEDDING = "markov_head.markov_w1.weight"


class DSparkSettings(DFlashSettings, kw_only=True):
    """The fields of `DSparkSpeculatorConfig`, with its defaults."""

    sample_from_anchor: bool = True
    markov_rank: Annotated[int, msgspec.Meta(ge=0, le=2**16)] = 256  # 0 means no Markov head.
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True


class DSparkHead(DFlashHead):
    """Its `second_program` adds the Markov head's product to one slot's logits."""

    settings_type = DSparkSettings
    settings: DSparkSettings

    def record(self, weights: Weights, tied: bool, model: Recording) -> Recording:
        recording = super().record(weights, tied, model)
        if rank := self.settings.markov_rank:
            graph = Graph(weights, recording.block_bytes, recording.program.kv_format)
            self.second_program = _record_bias(graph, self.settings.draft_vocab_size, rank)
        self._slot_heads = _SlotHeads(weights, self.settings, self.decoder)
        return recording

    def make_proposer(self, cache: HeadCache, config: SpeculativeConfig) -> Proposer:
        self._slot_heads.load()
        return DSparkProposer(cache, self.settings, self._slot_heads, config.least_confidence)


def _record_bias(graph: Graph, vocab_size: int, rank: int) -> Program:
    """A given row has a slot's logits and then its code."""
    given = Buffer("given", vocab_size + rank).view
    logits, code = select(graph, given).split(vocab_size, rank)
    summary = logits.like("summary", 2)
    project(graph, code, "markov_head.markov_w2", Out(logits, add=True))
    graph.add(ops.LogSumExp(summary, logits, 0.0))
    return Program(tuple(graph.ops), logits, summary, 0, code, graph.kv_format, given)


class _SlotHeads:
    """The host's part of the Markov head, and the confidence head."""

    def __init__(self, weights: Weights, settings: DSparkSettings, decoder: Decoder):
        self._settings = settings
        rank = settings.markov_rank
        width = decoder.hidden_size
        shapes = {}  # of each linear layer, as its outputs and inputs
        if rank and settings.markov_head_type == "gated":
            shapes["markov_head.gate_proj"] = (rank, width + rank)
        if rank and settings.markov_head_type == "rnn":
            shapes["markov_head.joint_proj"] = (3 * rank, 2 * rank + width)
        if settings.enable_confidence_head:
            shapes["confidence_head.proj"] = (
                1,
                width + rank * settings.confidence_head_with_markov,
            )
        self._unread: dict[str, Vector] = {}
        for name, shape in shapes.items():
            self._unread[f"{name}.weight"] = weights.vector(f"{name}.weight", *shape)
            self._unread[f"{name}.bias"] = weights.vector(f"{name}.bias", shape[0])
        if rank:
            self._unread[_MARKOV_EMBEDDING] = weights.vector(
                _MARKOV_EMBEDDING, decoder.vocab_size, rank
            )
        self._weights: dict[str, Floats] = {}

    def load(self) -> None:
        self._weights = {name: vector.read().numpy() for name, vector in self._unread.items()}

    def embed(self, token_id: int) -> Floats:
        if not self._settings.markov_rank:
            return np.zeros(0, np.float32)
        return np.asarray(self._weights[_MARKOV_EMBEDDING][token_id])

    def code(self, before: Floats, hidden: Floats, memory: Floats) -> Floats:
        """Takes the embedding of the token before a slot, and the slot's hidden state. An RNN
        updates its `memory` of the block's earlier slots in place."""
        kind = self._settings.markov_head_type if self._settings.markov_rank else "vanilla"
        if kind == "gated":
            return before * _sigmoid(self._linear("markov_head.gate_proj", hidden, before))
        if kind == "rnn":
            joint = self._linear("markov_head.joint_proj", memory, before, hidden)
            gate, candidate, output = np.split(joint, 3)
            memory[:] = _sigmoid(gate) * memory + _sigmoid(-gate) * np.tanh(candidate)
            return np.tanh(output)
        return before

    def confidence(self, before: Floats, hidden: Floats) -> float:
        if not self._settings.enable_confidence_head:
            return 1.0
        inputs = (hidden, before) if self._settings.confidence_head_with_markov else (hidden,)
        return float(_sigmoid(self._linear("confidence_head.proj", *inputs))[0])

    def _linear(self, name: str, *inputs: Floats) -> Floats:
        """`einsum` starts no threads, which would compete with those of the kernels."""
        product = np.einsum("ij,j->i", self._weights[f"{name}.weight"], np.concatenate(inputs))
        return np.asarray(product + self._weights[f"{name}.bias"])


def _sigmoid(x: Floats) -> Floats:
    return np.asarray((1 + np.tanh(x / 2)) / 2, np.float32)


@dataclass(eq=False)
class _Draft:
    """One sequence's draft so far."""

    twin: Twin
    most: int
    first_row: int  # of its block, among the outputs of the head's step
    memory: Floats
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of it is accepted

    @property
    def last_token(self) -> int:
        return (
            self.tokens[-1]
            if self.tokens
            else int(self.twin.sequence.tokens[self.twin.verified_end])
        )


class DSparkProposer(DFlashProposer):
    """Ends a draft before the first token whose chance of being accepted is less than what it costs
    to check, or less than `least_confidence`."""

    _settings: DSparkSettings

    def __init__(
        self, cache: HeadCache, settings: DSparkSettings, heads: _SlotHeads, least_confidence: float
    ):
        super().__init__(cache, settings)
        self.chooses_length = settings.enable_confidence_head
        self._heads = heads
        self._least_confidence = least_confidence

    def _read_blocks(self, lengths: dict[Twin, int], blocks: Guesses, token_cost: float) -> Drafts:
        if not lengths:
            return {}
        settings = self._settings
        heads = self._heads
        least_chance = max(self._least_confidence, token_cost) if self.chooses_length else 0
        hidden = self._cache.drafter.kernels.hidden()
        drafts = [
            _Draft(twin, most, index * settings.block_size, np.zeros(settings.markov_rank, "f"))
            for index, (twin, most) in enumerate(lengths.items())
        ]
        growing = drafts
        for slot in range(settings.block_size):
            codes = {}
            for draft in growing:
                before = heads.embed(draft.last_token)
                code = heads.code(before, hidden[draft.first_row + slot], draft.memory)
                if slot >= settings.first_slot:  # An earlier slot only passes through the RNN.
                    draft.chance *= heads.confidence(before, hidden[draft.first_row + slot])
                    if draft.chance >= least_chance:
                        codes[draft] = code
            if slot >= settings.first_slot:
                for draft, index in zip(codes, self._best(codes, slot, blocks), strict=True):
                    draft.tokens.append(self._cache.token_id(index))
                growing = [draft for draft in codes if len(draft.tokens) < draft.most]
        return {draft.twin.target: draft.tokens for draft in drafts}

    def _best(self, codes: dict[_Draft, Floats], slot: int, blocks: Guesses) -> list[int]:
        """The largest of each draft's logits in that slot, with the Markov head's bias."""
        kernels = self._cache.drafter.second_kernels
        if not (kernels and codes):
            return [blocks.best[draft.first_row + slot] for draft in codes]
        chunks = []
        for draft, code in codes.items():
            allocation = draft.twin.sequence.allocation
            assert allocation
            given = np.concatenate([blocks.logits(draft.first_row + slot), code])[None]
            tables = allocation.state.page_tables  # The program reads no state and no token.
            chunks.append(Chunk(np.zeros(1, np.int32), 0, 1, tables, {}, given=given))
        return guess(kernels, chunks, self._settings.draft_vocab_size).best
