"""What the prefix cache asks of whatever holds its bytes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Protocol

from warmturn.cache.layout import Layout, StateClass


@dataclass(eq=False, slots=True)
class Span:
    """A store's handle on one class of state for the ids in [start, end).

    Recurrent state belongs to one position, so its `start` is its `end`.
    """

    state_class: StateClass
    start: int
    end: int


class SpanStore(Protocol):
    """Holds the bytes of a prefix cache. A span that is passed to `split`, `join`, `renew` or
    `drop` is spent, and must not be used again."""

    @property
    def free_bytes(self) -> int: ...

    def cost_bytes(self, state_class: StateClass, ids: int) -> int:
        """How much must be free for `keep`."""

    def keep(self, source: Any, state_class: StateClass, start: int, end: int) -> Span:
        """Holds on to state that a request has computed. `source` is opaque to the cache."""

    def split(self, span: Any, at: int) -> tuple[Span, Span]: ...

    def join(self, first: Any, second: Any) -> Span: ...

    def drop(self, span: Any) -> None: ...

    def renew(self, span: Any, source: Any) -> Span:
        """Trades it for the request's own copy, so that the two share their memory."""


class EmptyStore:
    """A base for stores whose spans hold nothing."""

    def keep(self, source: object, state_class: StateClass, start: int, end: int) -> Span:
        return Span(state_class, start, end)

    def split(self, span: Span, at: int) -> tuple[Span, Span]:
        return Span(span.state_class, span.start, at), Span(span.state_class, at, span.end)

    def join(self, first: Span, second: Span) -> Span:
        return Span(first.state_class, first.start, second.end)

    def renew(self, span: Span, source: object) -> Span:
        return span

    def drop(self, span: Span) -> None:
        pass


class CountingStore(EmptyStore):
    """Counts bytes, for callers that keep the state elsewhere or only plan."""

    def __init__(self, layout: Layout, capacity_bytes: int):
        self.cost_bytes = layout.size_bytes
        self.free_bytes = capacity_bytes
        self.kept_bytes = Counter[StateClass]()  # ever

    def keep(self, source: object, state_class: StateClass, start: int, end: int) -> Span:
        size_bytes = self.cost_bytes(state_class, end - start)
        self.free_bytes -= size_bytes
        self.kept_bytes[state_class] += size_bytes
        return Span(state_class, start, end)

    def drop(self, span: Span) -> None:
        self.free_bytes += self.cost_bytes(span.state_class, span.end - span.start)
