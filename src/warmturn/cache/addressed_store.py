"""A store that also knows the addresses of what it holds, and tells when one comes or goes."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from typing import Any

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import StateClass
from warmturn.cache.store import Span, SpanStore


class AddressedStore:
    def __init__(
        self,
        store: SpanStore,
        label: Callable[[Any, StateClass, int, int], list[RecordAddress]],
        added: Callable[[Any, list[RecordAddress]], None],
        removed: Callable[[list[RecordAddress]], None],
    ):
        """`label` takes what `keep` does, and `added` its source."""
        self._store = store
        self._label, self._added, self._removed = label, added, removed
        self.cost_bytes = store.cost_bytes
        self._labels: dict[Span, list[RecordAddress]] = {}
        self.counts: Counter[str] = Counter()  # of spans, by name

    @property
    def free_bytes(self) -> int:
        return self._store.free_bytes

    def keep(self, source: Any, state_class: StateClass, start: int, end: int) -> Span:
        span = self._store.keep(source, state_class, start, end)
        labels = self._labels[span] = self._label(source, state_class, start, end)
        new = [address for address in labels if address.name not in self.counts]
        self.counts.update(address.name for address in labels)
        if new:
            self._added(source, new)
        return span

    def split(self, span: Span, at: int) -> tuple[Span, Span]:
        labels, (upper, lower) = self._labels.pop(span), self._store.split(span, at)
        cut = bisect_right(labels, at, key=lambda address: address.end)
        self._labels[upper], self._labels[lower] = labels[:cut], labels[cut:]
        return upper, lower

    def join(self, first: Span, second: Span) -> Span:
        labels = self._labels.pop(first) + self._labels.pop(second)
        span = self._store.join(first, second)
        self._labels[span] = labels
        return span

    def renew(self, span: Span, source: Any) -> Span:
        labels, new = self._labels.pop(span), self._store.renew(span, source)
        self._labels[new] = labels
        return new

    def drop(self, span: Span) -> None:
        self._store.drop(span)
        labels = self._labels.pop(span)
        self.counts.subtract(address.name for address in labels)
        gone = [address for address in labels if not self.counts[address.name]]
        for address in gone:
            del self.counts[address.name]
        if gone:
            self._removed(gone)
