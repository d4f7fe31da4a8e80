"""Why a routed prompt's tokens were computed: as its replica says, or else by inference."""

import math
from collections import OrderedDict
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.report import Report, in_fleet
from warmturn.router.response_parser import ResponseParser

_ENOUGH_COUNTS = 4  # distinct ones, from which a server's block is taken to show
_MOST_LABELS = 64  # tiers and causes, each of which is a series of the metrics for good

_Label = Annotated[str, msgspec.Meta(max_length=64)]
_Counts = dict[_Label, Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]


class _ReplicaReport(msgspec.Struct):
    reused: _Counts
    computed: _Counts
    exact: bool = True


class _SeenPage(NamedTuple):
    since_s: float
    scale: float  # the server's tokens, for each of the router's


class CauseTracker:
    def __init__(self, most_keys: int):
        self._most_keys = most_keys
        self._sent: OrderedDict[bytes, _SeenPage] = OrderedDict()  # by the digest of a page
        self._counts: set[int] = set()  # of cached tokens, with the same divisors as all so far
        self._labels: set[str] = set()

    def report(
        self, line: TokenKeys, tap: ResponseParser, elsewhere: int, times_s: tuple[float, float]
    ) -> Report:
        """In the server's tokens. History that has changed is still `new`. Another replica could
        have resumed at `elsewhere`."""
        length, known = tap.prompt_tokens or len(line.ids), 0
        for pages, digest in enumerate(line.chain(), 1):
            if not (sent := self._sent.get(digest)) or sent.since_s > times_s[0]:
                break
            known = min(length - 1, int(pages * KEY_TOKENS * sent.scale))
        sent = _SeenPage(times_s[1], length / len(line.ids))
        for digest in reversed(line.chain()):
            self._sent[digest] = self._sent.pop(digest, sent)
        while len(self._sent) > self._most_keys:
            self._sent.popitem(last=False)
        elsewhere = min(known, int(elsewhere * sent.scale))
        if (told := _told(tap)) and self._takes_labels_of(told):
            return in_fleet(told, elsewhere, known)
        return self._inferred(tap, length, elsewhere, known)

    def clear(self) -> None:
        self._sent.clear()

    def _takes_labels_of(self, report: Report) -> bool:
        labels = self._labels.union(report.reused, report.computed)
        if fits := len(labels) <= _MOST_LABELS:
            self._labels = labels
        return fits

    def _inferred(self, tap: ResponseParser, length: int, elsewhere: int, known: int) -> Report:
        """Some servers give no count when it is 0, so only the lack of any shows that."""
        counts, cached = self._counts, min(tap.cached_tokens or 0, length)
        if tap.cached_tokens is not None:
            counts.add(cached if len(counts) < _ENOUGH_COUNTS else math.gcd(cached, *counts))
        block = math.gcd(*counts) if len(counts) >= _ENOUGH_COUNTS else 0
        missed, computed = max(0, known - cached), {}
        if tap.cached_tokens is None and not (counts and tap.prompt_tokens):
            computed = {"unreported": missed}
        elif missed < max(block, KEY_TOKENS):
            computed = {"partial_block": missed}
        computed["new"] = length - cached - sum(computed.values())
        return in_fleet(Report({"cache": cached}, computed, is_inferred=True), elsewhere, known)


def _told(tap: ResponseParser) -> Report | None:
    with suppress(msgspec.ValidationError):
        told = msgspec.convert(tap.report, _ReplicaReport)
        told.computed["new"] = told.computed.get("new", 0) + told.computed.pop("diverged", 0)
        return Report(told.reused, told.computed, told.exact)
    return None
