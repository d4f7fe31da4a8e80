"""Makes the cache report of a routed request: its replica's own, or else one that is inferred."""

import math
from collections import OrderedDict
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

import msgspec

from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.report import BLENDED, Report, in_fleet
from warmturn.router.response_parser import ResponseParser

_ENOUGH_COUNTS = 4  # So many distinct counts of cached tokens reveal a server's block size.
_MOST_LABELS = 64  # Each tier or cause that a replica names adds a series to the metrics.

_Label = Annotated[str, msgspec.Meta(max_length=64)]
_Counts = dict[_Label, Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
_Bytes = dict[Literal["full", "window", "recurrent"], Annotated[int, msgspec.Meta(ge=0, lt=2**53)]]


class _ReplicaReport(msgspec.Struct):
    """The `cache_report` in a replica's response, as far as the router trusts it."""

    reused: _Counts
    computed: _Counts
    exact: bool = True
    moved_bytes: _Bytes = msgspec.field(default_factory=dict)
    load_ms: Annotated[float, msgspec.Meta(ge=0, lt=1e12)] = 0.0
    rebuilt_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0


class _SeenPage(NamedTuple):
    """A page of a prompt that has been served."""

    since_s: float
    scale: float  # the server's tokens, for each of the router's


class CauseTracker:
    """Remembers which pages have been served, so that it can tell a cache miss from new tokens."""

    def __init__(self, most_keys: int):
        self._most_keys = most_keys
        self._sent: OrderedDict[bytes, _SeenPage] = OrderedDict()  # by the digest of a page
        self._counts: set[int] = set()  # Counts of cached tokens, whose GCD is that of all so far.
        self._labels: set[str] = set()

    def report(
        self,
        keys: TokenKeys,
        response: ResponseParser,
        other_resume: int,
        arrived_s: float,
        ended_s: float,
    ) -> Report:
        """Says why a prompt's tokens were computed, counted as the replica counts them. History
        that has changed counts as `new`. Another replica could have resumed at `other_resume`."""
        length = response.prompt_tokens or len(keys.ids)
        known = 0
        for pages, digest in enumerate(keys.chain(), 1):
            if not (sent := self._sent.get(digest)) or sent.since_s > arrived_s:
                break
            known = min(length - 1, int(pages * KEY_TOKENS * sent.scale))
        sent = _SeenPage(ended_s, length / len(keys.ids))
        for digest in reversed(keys.chain()):
            self._sent[digest] = self._sent.pop(digest, sent)
        while len(self._sent) > self._most_keys:
            self._sent.popitem(last=False)
        other_resume = min(known, int(other_resume * sent.scale))
        if (reported := _reported(response)) and self._takes_labels_of(reported):
            is_blend = BLENDED in reported.reused  # Its new tokens do not follow one prefix.
            return reported if is_blend else in_fleet(reported, other_resume, known)
        return self._inferred(response, length, other_resume, known)

    def clear(self) -> None:
        self._sent.clear()

    def _takes_labels_of(self, report: Report) -> bool:
        labels = self._labels.union(report.reused, report.computed)
        if fits := len(labels) <= _MOST_LABELS:
            self._labels = labels
        return fits

    def _inferred(
        self, response: ResponseParser, length: int, other_resume: int, known: int
    ) -> Report:
        """Infers the causes from `usage`. Some servers omit a count of 0, so a replica is taken not
        to report its hits only if it has never given a count."""
        counts = self._counts
        cached = min(response.cached_tokens or 0, length)
        if response.cached_tokens is not None:
            counts.add(cached if len(counts) < _ENOUGH_COUNTS else math.gcd(cached, *counts))
        block = math.gcd(*counts) if len(counts) >= _ENOUGH_COUNTS else 0
        missed = max(0, known - cached)
        computed = {}
        if response.cached_tokens is None and not (counts and response.prompt_tokens):
            computed = {"unreported": missed}
        elif missed < max(block, KEY_TOKENS):
            computed = {"partial_block": missed}
        computed["new"] = length - cached - sum(computed.values())
        return in_fleet(Report({"cache": cached}, computed, is_inferred=True), other_resume, known)


def _reported(response: ResponseParser) -> Report | None:
    with suppress(msgspec.ValidationError):
        reported = msgspec.convert(response.report, _ReplicaReport)
        reported.computed["new"] = reported.computed.get("new", 0) + reported.computed.pop(
            "diverged", 0
        )
        return Report(
            reported.reused,
            reported.computed,
            reported.exact,
            moved_bytes={str(name): size for name, size in reported.moved_bytes.items()},
            load_ms=reported.load_ms,
            rebuilt_tokens=reported.rebuilt_tokens,
        )
    return None
