"""Keeps track of the record addresses of cached state, and tells when one comes or goes."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import StateClass
from warmturn.cache.store import Span, SpanStore


class AddressedStore:
    """A `SpanStore` that wraps another, and remembers the addresses in each span.

    `addresses_of` takes the arguments of `keep`. `added` is given that call's source and the
    addresses that no span had yet, and `removed` those that no span has any more.
    """

    def __init__(
        self,
        store: SpanStore,
        addresses_of: Callable[[Any, StateClass, int, int], list[RecordAddress]],
        added: Callable[[Any, list[RecordAddress]], None],
        removed: Callable[[list[RecordAddress]], None],
    ):
        self.cost_bytes = store.cost_bytes
        self.counts: Counter[str] = Counter()  # How many spans have each name.
        self._store = store
        self._addresses_of = addresses_of
        self._added = added
        self._removed = removed
        self._addresses: dict[Span, list[RecordAddress]] = {}

    @property
    def free_bytes(self) -> int:
        return self._store.free_bytes

    def addresses(self, spans: Iterable[Span]) -> list[RecordAddress]:
        return list(chain.from_iterable(map(self._addresses.__getitem__, spans)))

    def keep(self, source: Any, state_class: StateClass, start: int, end: int) -> Span:
        span = self._store.keep(source, state_class, start, end)
        addresses = self._addresses[span] = self._addresses_of(source, state_class, start, end)
        new = [address for address in addresses if address.name not in self.counts]
        self.counts.update(address.name for address in addresses)
        if new:
            self._added(source, new)
        return span

    def split(self, span: Span, at: int) -> tuple[Span, Span]:
        addresses = self._addresses.pop(span)
        upper, lower = self._store.split(span, at)
        cut = bisect_right(addresses, at, key=lambda address: address.end)
        self._addresses[upper] = addresses[:cut]
        self._addresses[lower] = addresses[cut:]
        return upper, lower

    def join(self, first: Span, second: Span) -> Span:
        addresses = self._addresses.pop(first) + self._addresses.pop(second)
        span = self._store.join(first, second)
        self._addresses[span] = addresses
        return span

    def renew(self, span: Span, source: Any) -> Span:
        addresses = self._addresses.pop(span)
        new = self._store.renew(span, source)
        self._addresses[new] = addresses
        return new

    def drop(self, span: Span) -> None:
        self._store.drop(span)
        addresses = self._addresses.pop(span)
        self.counts.subtract(address.name for address in addresses)
        gone = [address for address in addresses if not self.counts[address.name]]
        for address in gone:
            del self.counts[address.name]
        if gone:
            self._removed(gone)
