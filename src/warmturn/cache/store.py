"""What the core asks of whatever holds a tier's bytes."""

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


class Store(Protocol):
    """Spans passed to `split`, `join` and `drop` are spent, and must not be used again."""

    @property
    def free_bytes(self) -> int: ...

    def cost_bytes(self, state_class: StateClass, ids: int) -> int:
        """How much must be free for `keep`."""

    def keep(self, source: Any, state_class: StateClass, start: int, end: int) -> Span:
        """Holds on to state that a request has computed. `source` is opaque to the core."""

    def split(self, span: Any, at: int) -> tuple[Span, Span]: ...

    def join(self, first: Any, second: Any) -> Span: ...

    def drop(self, span: Any) -> None: ...


class CountingStore:
    """Counts bytes and holds none, for callers that keep the state elsewhere or only plan."""

    def __init__(self, layout: Layout, capacity_bytes: int):
        self.cost_bytes = layout.size_bytes
        self.free_bytes = capacity_bytes

    def keep(self, source: object, state_class: StateClass, start: int, end: int) -> Span:
        self.free_bytes -= self.cost_bytes(state_class, end - start)
        return Span(state_class, start, end)

    def split(self, span: Span, at: int) -> tuple[Span, Span]:
        return Span(span.state_class, span.start, at), Span(span.state_class, at, span.end)

    def join(self, first: Span, second: Span) -> Span:
        return Span(first.state_class, first.start, second.end)

    def drop(self, span: Span) -> None:
        self.free_bytes += self.cost_bytes(span.state_class, span.end - span.start)
