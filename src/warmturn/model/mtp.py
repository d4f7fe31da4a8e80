"""A multi-token prediction head: one layer, fed a token and the hidden state that foretold it.

Its entry for a token lies at that token's position, and so depends on no later one. Nothing
foretold the first token, whose entry is therefore hidden from the rest.
"""

from dataclasses import replace
from functools import partial

from warmturn.kernels.ops import View
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder
from warmturn.model.graph import Graph
from warmturn.model.parts import Out, RMSNorm, project


def mtp_head(decoder: Decoder, attention: AttentionLayer) -> Decoder:
    mixers, fuse = (replace(attention, first=1),), partial(_fuse, decoder.norm)
    return replace(decoder, mixers=mixers, prefix="mtp.", after_embedding=fuse)


def _fuse(norm: RMSNorm, graph: Graph, x: View) -> None:
    graph.given = x.like("given")
    both = x.like("both", 2 * x.width)
    token, hidden = both.split(x.width, x.width)
    norm.record(graph, "mtp.pre_fc_norm_embedding", token, x)
    norm.record(graph, "mtp.pre_fc_norm_hidden", hidden, graph.given)
    project(graph, both, "mtp.fc", Out(x))
