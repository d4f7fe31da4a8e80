"""What the router, a decoder and a prefill worker say to each other."""

from typing import Annotated

from msgspec import Meta, Struct

from warmturn.cache.checkpoint import Rank

PREFILL_HEADER, KEY_HEADER = "x-warmturn-prefill", "x-warmturn-key"
TICK_S, PATIENCE_S = 1.0, 5.0  # between a worker's signs of life, and for the lack of one
PREFIXES = ("", "draft ")  # of the names of the model's records, and of its drafter's

_Count = Annotated[int, Meta(ge=0)]


class PrefillRequest(Struct):
    """The answer is a line with a `PrefillResult`, whose records are held while it stays open."""

    fingerprint: str
    prompt: list[int]  # all that is to be computed
    salt: str | None
    boundaries: dict[int, Rank]
    held: _Count  # of full KV, that the decoder has
    draft_fingerprint: str = ""  # these two are of its drafter
    draft_held: _Count = 0


class PrefillResult(Struct):
    names: list[str]  # of the records
    reused: dict[str, _Count]  # these two are from the worker's cache report
    computed: dict[str, _Count]


class PushRequest(Struct):
    names: list[str]
    peer: str
    address: _Count
