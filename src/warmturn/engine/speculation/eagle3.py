"""EAGLE-3: a decoder that takes a token and several of the model's hidden states of the token
before, fused into one. It drafts as an MTP head does, one token after another."""

from dataclasses import dataclass, replace

from warmturn.engine.speculation.checkpoint import CheckpointHead, HeadSettings
from warmturn.engine.speculation.config import SpeculativeConfig
from warmturn.engine.speculation.draft_cache import DraftStep
from warmturn.engine.speculation.head_cache import HeadCache
from warmturn.engine.speculation.mtp import MtpProposer
from warmturn.engine.speculation.proposer import Proposer
from warmturn.kernels import ops
from warmturn.kernels.ops import Buffer, Matrix, View
from warmturn.model import fields
from warmturn.model.decoder import EMBEDDING, Decoder, Hidden, Taps
from warmturn.model.graph import Graph
from warmturn.model.parts import Mlp, Out, RMSNorm, project
from warmturn.model.residual import PlainResidual, RecordBlock, Site


class Eagle3Settings(HeadSettings):
    """The fields of `Eagle3SpeculatorConfig`, with its defaults."""

    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_fc: bool = False  # One norm over all the model's hidden states.
    fc_norm: bool = False  # A norm for each of them.
    norm_before_residual: bool = False
    norm_output: bool = False  # It gives itself its hidden state from after its last norm.
    embed_requires_grad: bool = False


class Eagle3Head(CheckpointHead):
    """Its KV for a token lies at that token's position, and so depends on no later token. Position
    0 has no token before it, so its KV is hidden from the rest."""

    settings_type = Eagle3Settings
    settings: Eagle3Settings

    def make_proposer(self, cache: HeadCache, config: SpeculativeConfig) -> Proposer:
        return Eagle3Proposer(cache)

    def _taps(self, model_layers: int) -> Taps:
        default = [2, model_layers // 2, model_layers - 3]
        return Taps(tuple(self.settings.eagle_aux_hidden_state_layer_ids or default))

    def _decoder(self, taps: Taps) -> Decoder:
        config = self.layers
        norm = RMSNorm(config.rms_norm_eps)
        is_qwen3 = config.model_type == "qwen3"
        full = replace(self._attention(), qk_norm=norm if is_qwen3 else None, first=1)
        sliding = replace(full, window=fields.window(config))
        mlp_bias = not is_qwen3 and config.mlp_bias
        return Decoder(
            config.vocab_size,
            config.hidden_size,
            fields.by_layer(config, full_attention=full, sliding_attention=sliding),
            Mlp(config.intermediate_size, fields.activation(config, "hidden_act"), mlp_bias),
            norm,
            residual=_FusedResidual(settings=self.settings, taps=len(taps.layers), norm=norm),
            hidden=Hidden.NORMED if self.settings.norm_output else Hidden.BEFORE_NORM,
            draft_vocab_size=self.settings.draft_vocab_size,
        )

    def _frozen_copy(self) -> str | None:
        return None if self.settings.embed_requires_grad else EMBEDDING


class Eagle3Proposer(MtpProposer):
    """As in the head's training, a sliding window stays where the draft began."""

    def _feed_back(self, step: DraftStep, rows: list[int]) -> None:
        super()._feed_back(step, rows)
        for twin, chunk in step:
            chunk.anchor = twin.verified_end


@dataclass(frozen=True, kw_only=True)
class _FusedResidual(PlainResidual):
    """The stream begins as the fused hidden state. The first layer attends with the token's
    embedding and that state side by side, each with a norm of its own.

    A given row has the model's hidden states and then the head's own, and one or the other is zero.
    So their sum, once the model's have been fused, serves both the context and the draft.
    """

    settings: Eagle3Settings
    taps: int
    norm: RMSNorm

    def start(self, graph: Graph, embedding: Matrix, scale: float) -> View:
        width = embedding.columns
        graph.given = Buffer("given", (self.taps + 1) * width).view
        tapped, own = graph.given.split(self.taps * width, width)
        if self.settings.norm_before_fc:
            self.norm.record(graph, "input_norm", tapped, tapped)
        if self.settings.fc_norm:
            for index, each in enumerate(tapped.split(*[width] * self.taps)):
                self.norm.record(graph, f"fc_norm.{index}", each, each)
        stream = own.like("residual", width)
        graph.add(ops.Copy(stream, own))
        project(graph, tapped, "fc", Out(stream, add=True))

        token, hidden = _both(stream).split(width, width)
        graph.add(ops.Embed(token, embedding, scale))
        self.norm.record(graph, "layers.0.input_layernorm", token, token)
        self.norm.record(graph, "layers.0.hidden_norm", hidden, stream)
        if self.settings.norm_before_residual:
            graph.add(ops.Copy(stream, hidden))
        return stream

    def add_block(self, graph: Graph, site: Site, carried: View, block: RecordBlock) -> View:
        if site.layer > 0 or not site.is_mixer:
            return super().add_block(graph, site, carried, block)
        site.block.record(graph, site.prefix, _both(carried), Out(carried, add=True))
        return carried


def _both(stream: View) -> View:
    return stream.like("both", 2 * stream.width)
