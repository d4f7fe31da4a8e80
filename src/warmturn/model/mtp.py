"""The layers of a multi-token prediction head. For each token, it takes that token's embedding and
the model's hidden state of the token before.

The head's KV for that pair lies at the later token's position, and so depends on no token after it.
The first token has no token before it, so no other position attends to its KV.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmturn.kernels.ops import Copy, View
from warmturn.model.attention import AttentionLayer
from warmturn.model.compressed import CompressedAttention
from warmturn.model.decoder import HEAD, Decoder, Names
from warmturn.model.graph import Graph
from warmturn.model.latent import LatentAttention
from warmturn.model.parts import Block, Out, RMSNorm, project
from warmturn.model.residual import PlainResidual, Residual

AnyAttention = AttentionLayer | LatentAttention | CompressedAttention
_PLAIN = PlainResidual()


@dataclass(frozen=True)
class Fusion:
    """A head's input. The token's embedding and the given hidden state are each normalised, and
    then projected together, in that order. The names of its weights follow `prefix`."""

    norm: RMSNorm
    prefix: str
    token_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"

    def record(self, graph: Graph, x: View) -> None:
        graph.given = x.like("given")
        both = x.like("both", 2 * x.width)
        token, hidden = both.split(x.width, x.width)
        self.norm.record(graph, f"{self.prefix}.{self.token_norm}", token, x)
        self.norm.record(graph, f"{self.prefix}.{self.hidden_norm}", hidden, graph.given)
        project(graph, both, f"{self.prefix}.{self.projection}", Out(x))


@dataclass(frozen=True)
class StreamFusion:
    """The input of a head that has several residual streams. Each of them is a projection of the
    token's embedding, plus one of the same stream of the given hidden state."""

    norm: RMSNorm
    prefix: str
    streams: int

    def record(self, graph: Graph, x: View) -> None:
        graph.given = x.like("given", x.width)
        width = x.width // self.streams
        token, hidden = x.like("both", 2 * width).split(width, width)
        streams, given = (each.split(*[width] * self.streams) for each in (x, graph.given))
        self.norm.record(graph, f"{self.prefix}.enorm", token, streams[0])
        project(graph, token, f"{self.prefix}.e_proj", Out(streams[0]))
        for stream in streams[1:]:
            graph.add(Copy(stream, streams[0]))
        for stream, earlier in zip(streams, given, strict=True):
            self.norm.record(graph, f"{self.prefix}.hnorm", hidden, earlier)
            project(graph, hidden, f"{self.prefix}.h_proj", Out(stream, add=True))


def with_head(
    decoder: Decoder,
    fusion: Fusion | StreamFusion,
    names: Names,
    layers: Sequence[tuple[AnyAttention | None, Block | None]],
    residual: Residual = _PLAIN,
) -> Decoder:
    """Gives a model its head, whose `layers` are pairs of a mixer and an MLP. The head feeds back
    the same kind of hidden state that it takes from the model."""
    head = replace(
        decoder,
        mixers=tuple(mixer and replace(mixer, first=1) for mixer, _ in layers),
        mlps=tuple(mlp for _, mlp in layers),
        residual=residual,
        after_embedding=fusion.record,
        names=names,
        unused_layers=0,
    )
    return replace(decoder, mtp=head)


def with_next_layer(
    decoder: Decoder, attention: AnyAttention, mlp: Block, output: str | None = None
) -> Decoder:
    """Gives a model a head as DeepSeek V3 stores it: as the layer after the model's last, if the
    config has such a layer. `output` names the head's own output matrix, if it has one."""
    if not decoder.unused_layers:
        return decoder
    layer = decoder.names.layer.format(len(decoder.mixers))
    names = Names(layer, f"{layer}.shared_head.norm", f"{layer}.{output}" if output else HEAD)
    return with_head(decoder, Fusion(decoder.norm, layer), names, [(attention, mlp)])
