"""DFlash: a decoder that fills a block of masked tokens in one pass.

Its context is not its own. Each layer makes a past token's K and V straight from the model's hidden
states of that token, so the head's other weights run only on the block. A block begins with the
*anchor*, which is the token that the model is about to run.
"""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.cached_proposer import CachedProposer
from warmturn.engine.speculation.checkpoint import CheckpointHead, HeadSettings
from warmturn.engine.speculation.config import SpeculativeConfig
from warmturn.engine.speculation.draft_cache import DraftStep, Twin
from warmturn.engine.speculation.drafter import Guesses
from warmturn.engine.speculation.head_cache import HeadCache
from warmturn.engine.speculation.proposer import Drafts, Proposer
from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.ops import BlockMask, Buffer, Matrix, View
from warmturn.kernels.step import Chunk
from warmturn.model import fields
from warmturn.model.decoder import HEAD, Decoder, Taps
from warmturn.model.graph import Graph
from warmturn.model.parts import Mlp, Out, RMSNorm, project, select
from warmturn.model.residual import PlainResidual, RecordBlock, Site


class DFlashSettings(HeadSettings, kw_only=True):
    """The fields of `DFlashSpeculatorConfig`, with its defaults."""

    aux_hidden_state_layer_ids: list[int]
    mask_token_id: Annotated[int, msgspec.Meta(ge=0)]
    block_size: Annotated[int, msgspec.Meta(ge=2, le=64)] = 8
    sliding_window_non_causal: bool = False
    # Whether each slot of a block guesses the token after it, or else the token that it masks.
    sample_from_anchor: bool = False

    @property
    def first_slot(self) -> int:
        """The slot that gives the first guess."""
        return 0 if self.sample_from_anchor else 1

    @property
    def most_tokens(self) -> int:
        return self.block_size - self.first_slot


class DFlashHead(CheckpointHead):
    """Its KV for a token depends only on the model's hidden states of that token."""

    settings_type: ClassVar[type[DFlashSettings]] = DFlashSettings
    settings: DFlashSettings

    @property
    def draft_rows(self) -> int:
        return self.settings.block_size

    def make_proposer(self, cache: HeadCache, config: SpeculativeConfig) -> Proposer:
        return DFlashProposer(cache, self.settings)

    def _taps(self, model_layers: int) -> Taps:
        return Taps(tuple(self.settings.aux_hidden_state_layer_ids), shift=0)

    def _decoder(self, taps: Taps) -> Decoder:
        config = self.layers
        settings = self.settings
        if settings.mask_token_id >= config.vocab_size:
            raise SetupError(f"its mask_token_id={settings.mask_token_id} is not in the vocabulary")
        norm = RMSNorm(config.rms_norm_eps)
        full = replace(self._attention(), qk_norm=norm, block=BlockMask.BIDIRECTIONAL)
        # Its window counts the tokens before the anchor, and ours counts the anchor too.
        sliding = replace(full, window=fields.window(config) + 1)
        if not settings.sliding_window_non_causal:
            sliding = replace(sliding, block=BlockMask.CAUSAL)
        return Decoder(
            config.vocab_size,
            config.hidden_size,
            fields.by_layer(config, full_attention=full, sliding_attention=sliding),
            Mlp(config.intermediate_size, fields.activation(config, "hidden_act")),
            norm,
            residual=_BlockResidual(taps=len(taps.layers), norm=norm),
            draft_vocab_size=settings.draft_vocab_size,
        )

    def _frozen_copy(self) -> str | None:
        return HEAD


@dataclass(frozen=True, kw_only=True)
class _BlockResidual(PlainResidual):
    """The stream has rows only for the blocks, which are the tokens that need logits. Attention
    takes a row for every token: the fused hidden states for the context, and the normed stream for
    a block."""

    taps: int
    norm: RMSNorm

    def start(self, graph: Graph, embedding: Matrix, scale: float) -> View:
        graph.given = Buffer("given", self.taps * embedding.columns).view
        inputs = _attention_inputs(embedding.columns)
        project(graph, graph.given, "fc", Out(inputs))
        self.norm.record(graph, "hidden_norm", inputs, inputs)
        return select(graph, super().start(graph, embedding, scale))

    def add_block(self, graph: Graph, site: Site, carried: View, block: RecordBlock) -> View:
        if not site.is_mixer:
            return super().add_block(graph, site, carried, block)
        normed = carried.like("normed")
        inputs = _attention_inputs(carried.width)
        self.norm.record(graph, f"{site.prefix}.input_layernorm", normed, carried)
        graph.add(ops.Copy(inputs, normed))
        site.block.record(graph, site.prefix, inputs, Out(carried, add=True))
        return carried


def _attention_inputs(width: int) -> View:
    return Buffer("attention inputs", width).view


class DFlashProposer(CachedProposer):
    """Catches up and fills each sequence's block in one step of the head. It always runs a whole
    block, so a shorter draft is the start of a longer one."""

    drafts_at_once = True
    _cache: HeadCache

    def __init__(self, cache: HeadCache, settings: DFlashSettings):
        super().__init__(cache)
        self._settings = settings

    def propose(self, lengths: dict[Sequence, int], token_cost: float) -> Drafts:
        cache = self._cache
        wanted = cache.wanted(lengths)
        size = self._settings.block_size
        scheduled = cache.schedule({twin: length and size for twin, length in wanted.items()})
        if not scheduled:
            return {}
        behind = [twin for twin in scheduled if twin.sequence.computed < twin.verified_end]
        drafting = {twin: wanted[twin] for twin, has_room in scheduled.items() if has_room}
        step: DraftStep = [(twin, cache.chunk(twin)) for twin in behind]
        step += [(twin, self._block(twin)) for twin in drafting]
        return self._read_blocks(drafting, cache.run(step), token_cost)

    def _block(self, twin: Twin) -> Chunk:
        size = self._settings.block_size
        anchor = twin.verified_end
        allocation = twin.sequence.allocation
        assert allocation
        tokens = np.full(size, self._settings.mask_token_id, np.int32)
        tokens[0] = twin.sequence.tokens[anchor]
        tables = allocation.state.page_tables
        given = self._cache.blank_rows(size)
        return Chunk(tokens, anchor, size, tables, {}, given=given, anchor=anchor)

    def _read_blocks(self, lengths: dict[Twin, int], blocks: Guesses, token_cost: float) -> Drafts:
        """`blocks` has a row for each slot of each of those twins' blocks."""
        drafts = {}
        for index, (twin, length) in enumerate(lengths.items()):
            first = index * self._settings.block_size + self._settings.first_slot
            drafts[twin.target] = list(map(self._cache.token_id, blocks.best[first:][:length]))
        return drafts
