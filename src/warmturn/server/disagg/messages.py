"""What the router, a decoder and a prefill worker say to each other."""

from typing import Annotated

from msgspec import Meta, Struct

from warmturn.cache.checkpoint import Rank

PREFILL_HEADER = "x-warmturn-prefill"
KEY_HEADER = "x-warmturn-key"
TICK_S = 1.0  # A worker sends an empty line this often while it prefills.
TIMEOUT_S = 5.0  # A decoder gives up after a silence of this length.
PREFIXES = ("", "draft ")  # For the names of the model's records, and of its drafter's.

_Count = Annotated[int, Meta(ge=0)]


class PrefillRequest(Struct):
    """The body of `/handover`. The response is a line with a `PrefillResult`, whose records the
    worker holds for as long as the response stays open."""

    fingerprint: str
    prompt: list[int]  # all that is to be computed
    salt: str | None
    boundaries: dict[int, Rank]
    held: _Count  # The decoder has full KV up to here.
    draft_fingerprint: str = ""  # these two are of its drafter
    draft_held: _Count = 0


class PrefillResult(Struct):
    """The records that a prefill worker has ready for a decoder."""

    names: list[str]  # of the records
    reused: dict[str, _Count]  # these two are from the worker's cache report
    computed: dict[str, _Count]


class PushRequest(Struct):
    """The body of `/handover/push`, which asks for records to be written to a decoder's memory."""

    names: list[str]
    peer: str
    address: _Count
