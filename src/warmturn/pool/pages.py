"""The device pool: one budget of pages for every class of state, shared by reference.

A running request has a page table for each class, and the cache has spans of the same pages. A page
is valid from its first token up to the end of any span that has it, so two spans that meet inside
a page can both use the later one's. Recurrent state is a single page.

The first page of a rebuilt window is the exception: its first tokens are wrong. Before it stands in
for an earlier span's page, it is mended from that one.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from warmturn.cache.held_state import ResumeState
from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import Heads, Layout, StateClass
from warmturn.cache.store import Span
from warmturn.kernels.step import PAGE_TOKENS, Ints, PageTables
from warmturn.pool.blocks import BlockAllocator, StaleHandleError, first_blocks

FULL, WINDOW, RECURRENT = StateClass


def _pages_up_to(position: int) -> int:
    return -(-position // PAGE_TOKENS)


@dataclass(frozen=True)
class Geometry:
    """How a model's state is cut into pages and blocks."""

    layout: Layout
    block_bytes: int
    recurrent_used: tuple[int, ...]  # The bytes that are in use in each block of recurrent state.
    heads: Heads = field(default_factory=Heads)

    @property
    def recurrent_blocks(self) -> int:
        return len(self.recurrent_used)

    def page_blocks(self, state_class: StateClass) -> int:
        if state_class is RECURRENT:
            return self.recurrent_blocks
        return -(-self.layout.size_bytes(state_class, PAGE_TOKENS) // self.block_bytes)

    def page_bytes(self, state_class: StateClass) -> int:
        return self.page_blocks(state_class) * self.block_bytes

    def request_bytes(self, tokens: int) -> int:
        """The smallest pool in which a request can reach this length."""
        pages = _pages_up_to(tokens)
        window_pages = min(pages, _pages_up_to((self.layout.window or 1) - 1) + 1)
        # One more full page, for the copy of the one in which a request resumes.
        blocks = (pages + 1) * self.page_blocks(FULL) + window_pages * self.page_blocks(WINDOW)
        return (blocks + self.recurrent_blocks) * self.block_bytes


@dataclass(eq=False, slots=True)
class PageSpan(Span):
    """The pages that the prefix cache holds for a run of tokens."""

    table: Ints
    generations: Ints
    spent: bool = False  # It has been split, joined or dropped, and must not be used again.

    @property
    def first_page(self) -> int:
        return 0 if self.state_class is RECURRENT else self.start // PAGE_TOKENS


@dataclass(slots=True)
class PageTable:
    """A request's pages of one class. Rows from `first` up to `end` are in use."""

    rows: Ints
    first: int = 0
    end: int = 0
    borrowed: bool = False  # Its last page may be shared, and is then copied before it is written.

    @property
    def used(self) -> Ints:
        return self.rows[self.first : self.end]


@dataclass(slots=True)
class RequestState:
    """The pages of one running sequence."""

    tables: dict[StateClass, PageTable]
    page_tables: PageTables  # The rows of those same tables, for the kernels.
    position: int  # The recurrent state is that of this position.
    snapshots: dict[int, Ints] = field(default_factory=dict)  # The next step writes these.
    is_foreign: bool = False  # Some of it was computed by other kernels.
    keys: TokenKeys | None = None  # Of the tokens that it is the state of.

    def page(self, address: RecordAddress) -> Ints:
        index = 0 if address.state_class is RECURRENT else address.start // PAGE_TOKENS
        page: Ints = self.tables[address.state_class].rows[index]
        return page


class PageCopier(Protocol):
    """What the pool needs of the device's memory."""

    def copy(self, sources: Ints, targets: Ints) -> None: ...

    def zero(self, page: Ints) -> None: ...

    def copy_tokens(self, source: Ints, target: Ints, count: int) -> None: ...


class PagePool:
    """Allocates pages to running sequences, and is the prefix cache's `SpanStore`."""

    def __init__(self, geometry: Geometry, blocks: int, memory: PageCopier):
        self.geometry = geometry
        self.blocks = BlockAllocator(blocks)
        self._memory = memory
        # Of each page, by its first block:
        self._foreign = np.zeros(blocks, np.bool_)
        self._wrong_tokens = np.zeros(blocks, np.int8)
        self._has_foreign = False  # Whether any page has ever been from other kernels.
        self._widths = {
            state_class: geometry.page_blocks(state_class) for state_class in StateClass
        }
        self._used: Counter[StateClass] = Counter()
        self.copied_bytes: Counter[StateClass] = Counter()

    @property
    def capacity_bytes(self) -> int:
        return self.blocks.count * self.geometry.block_bytes

    @property
    def free_bytes(self) -> int:
        return self.blocks.free * self.geometry.block_bytes

    @property
    def pinned_bytes(self) -> int:
        return self.blocks.pinned * self.geometry.block_bytes

    def used_bytes(self, state_class: StateClass) -> int:
        return self._used[state_class] * self.geometry.block_bytes

    # For running requests.

    def open(self, resume: ResumeState, max_tokens: int) -> RequestState:
        """Makes page tables that share the resume point's pages. It allocates nothing."""
        spans: dict[StateClass, list[Any]] = {FULL: resume.full, WINDOW: resume.window}
        spans[RECURRENT] = [resume.recurrent] if resume.recurrent else []
        tables = {}
        for state_class, width in self._widths.items():
            pages = 1 if state_class is RECURRENT else _pages_up_to(max_tokens)
            table = tables[state_class] = PageTable(np.zeros((pages, width), np.int32))
            if spans[state_class]:
                self._fill(table, spans[state_class], resume.position)
        is_foreign = any(self.is_foreign(table.used) for table in tables.values())
        rows = PageTables(*(table.rows for table in tables.values()))
        return RequestState(tables, rows, resume.position, is_foreign=is_foreign)

    def start_window(self, state: RequestState, position: int) -> None:
        """Begins an empty window at a position, from which the request will load or rebuild it."""
        table = state.tables[WINDOW]
        table.first = table.end = position // PAGE_TOKENS

    def start_replay(self, state: RequestState, position: int) -> None:
        """Begins a window rebuild. The KV before it may be anything finite, so one page of zeros
        stands for all of it."""
        table = state.tables[WINDOW]
        state.position = position
        self._memory.zero(table.rows[table.first])
        table.rows[: table.first] = table.rows[table.first]

    def end_replay(self, state: RequestState) -> None:
        """Notes how many tokens at the start of the rebuilt window's first page are wrong."""
        page, wrong = divmod(self.geometry.layout.tail_start(state.position), PAGE_TOKENS)
        self._wrong_tokens[state.tables[WINDOW].rows[page, 0]] = wrong

    def need_bytes(
        self, state: RequestState, full_end: int, window_end: int, copies: bool = True
    ) -> int:
        """What `grow` would allocate, with or without its copies of shared pages."""
        blocks = 0
        for state_class, end in self._ends(full_end, window_end):
            table = state.tables[state_class]
            copied = copies and table.borrowed and self.blocks.is_shared(table.rows[table.end - 1])
            blocks += (max(0, end - table.end) + copied) * self._widths[state_class]
        return blocks * self.geometry.block_bytes

    def grow(self, state: RequestState, full_end: int, window_end: int) -> None:
        """Makes the request's state writable up to those positions."""
        for state_class, end in self._ends(full_end, window_end):
            table = state.tables[state_class]
            if table.borrowed and self.blocks.is_shared(table.rows[table.end - 1]):
                shared = table.used[-1:]
                own = self._allocate(state_class, 1)
                self._memory.copy(shared[0], own[0])
                self._wrong_tokens[own[0, 0]] = self._wrong_tokens[shared[0, 0]]
                self.copied_bytes[state_class] += own.size * self.geometry.block_bytes
                self._release(state_class, shared, pin=True)
                shared[:] = own
            table.borrowed = False
            if end > table.end:
                table.rows[table.end : end] = self._allocate(state_class, end - table.end)
                table.end = end

    def add_snapshot(self, state: RequestState, position: int) -> None:
        state.snapshots[position] = self._allocate(RECURRENT, 1)

    def release_unneeded(self, state: RequestState) -> None:
        """Lets go of snapshots, and of window pages that the request has left behind."""
        while state.snapshots:
            self._release(RECURRENT, state.snapshots.popitem()[1], pin=True)
        table = state.tables[WINDOW]
        first = min(table.end, self.geometry.layout.tail_start(state.position) // PAGE_TOKENS)
        self._release(WINDOW, table.rows[table.first : first], pin=True)
        table.first = max(first, table.first)

    def close(self, state: RequestState) -> None:
        self.release_unneeded(state)
        for state_class, table in state.tables.items():
            self._release(state_class, table.used, pin=True)
        state.tables.clear()

    # For stores, with one page at a time.

    def cached_page(self, spans: Sequence[Any], address: RecordAddress) -> Ints:
        """The page of a record of full KV, among a path's spans, which are in order."""
        span: PageSpan = spans[bisect_left(spans, address.end, key=attrgetter("end"))]
        self._check(span)
        page: Ints = span.table[address.start // PAGE_TOKENS - span.first_page]
        return page

    def pin(self, page: Ints) -> None:
        self.blocks.refer(page[None], pin=True)

    def unpin(self, state_class: StateClass, page: Ints) -> None:
        self._release(state_class, page[None], pin=True)

    def is_foreign(self, pages: Ints) -> bool:
        return self._has_foreign and bool(self._foreign[pages[..., :1]].any())

    def is_whole(self, page: Ints) -> bool:
        """Whether all its tokens are right, which those of a rebuilt window may not be."""
        return not self._wrong_tokens[page[0]]

    # For the prefix cache, as its `SpanStore`.

    def cost_bytes(self, state_class: StateClass, ids: int) -> int:
        return 0  # the pages are the request's own

    def keep(self, source: RequestState, state_class: StateClass, start: int, end: int) -> Span:
        table = source.tables[state_class]
        if state_class is not RECURRENT:
            assert table.first <= start // PAGE_TOKENS
            assert end <= source.position
            pages = table.rows[start // PAGE_TOKENS : _pages_up_to(end)]
        elif end in source.snapshots:
            pages = source.snapshots[end]
        else:
            assert end == source.position
            pages = table.used
            table.borrowed = True
        self.blocks.refer(pages)
        if source.is_foreign:
            self._foreign[pages[:, :1]] = True
            self._has_foreign = True
        return self._span(state_class, start, end, pages)

    def split(self, span: PageSpan, at: int) -> tuple[Span, Span]:
        self._spend(span)
        upper = span.table[: _pages_up_to(at) - span.first_page]
        lower = span.table[at // PAGE_TOKENS - span.first_page :]
        if at % PAGE_TOKENS:
            self.blocks.refer(lower[:1])
        return (
            self._span(span.state_class, span.start, at, upper),
            self._span(span.state_class, at, span.end, lower),
        )

    def join(self, first: PageSpan, second: PageSpan) -> Span:
        self._spend(first)
        self._spend(second)
        self._mend(first, second)
        whole = second.first_page - first.first_page
        self._release(first.state_class, first.table[whole:])
        pages = np.concatenate([first.table[:whole], second.table])
        generations = np.concatenate([first.generations[:whole], second.generations])
        return PageSpan(first.state_class, first.start, second.end, pages, generations)

    def renew(self, span: PageSpan, source: RequestState) -> Span:
        own = self.keep(source, span.state_class, span.start, span.end)
        self.drop(span)
        return own

    def drop(self, span: PageSpan) -> None:
        self._spend(span)
        self._release(span.state_class, span.table)

    def _ends(self, full_end: int, window_end: int) -> tuple[tuple[StateClass, int], ...]:
        return (FULL, _pages_up_to(full_end)), (WINDOW, _pages_up_to(window_end)), (RECURRENT, 1)

    def _fill(self, table: PageTable, spans: list[PageSpan], position: int) -> None:
        """Fills a request's table with the pages of consecutive spans, and pins them."""
        state_class = spans[0].state_class
        table.end = spans[-1].first_page + len(spans[-1].table)
        table.borrowed = state_class is RECURRENT or position % PAGE_TOKENS > 0
        if state_class is WINDOW:
            table.first = self.geometry.layout.tail_start(position) // PAGE_TOKENS
        if any(map(attrgetter("spent"), spans)):
            raise StaleHandleError("a span was used after it was spent")
        tables = list(map(attrgetter("table"), spans))
        pages = np.concatenate(tables)
        self.blocks.check(pages, np.concatenate(list(map(attrgetter("generations"), spans))))
        if state_class is WINDOW:
            for earlier, later in pairwise(spans):
                self._mend(earlier, later)
        # Where two spans meet inside a page, both have that page, and the later one's serves both.
        ends = np.fromiter(map(attrgetter("end"), spans), np.intp, len(spans) - 1)
        overlapped = np.flatnonzero(ends % PAGE_TOKENS)
        superseded = np.cumsum(list(map(len, tables)))[overlapped] - 1
        table.rows[spans[0].first_page : table.end] = np.delete(pages, superseded, axis=0)
        self.blocks.refer(table.used, pin=True)
        # If the earlier span had a copy of its own, that can now be freed.
        winners = table.rows[ends[overlapped] // PAGE_TOKENS]
        for index in np.flatnonzero(first_blocks(winners) != first_blocks(pages[superseded])):
            span = spans[overlapped[index]]
            page = winners[index : index + 1]
            self.blocks.refer(page)
            self._release(state_class, span.table[-1:])
            span.table[-1:] = page
            span.generations[-1:] = self.blocks.generations(page)

    def _mend(self, earlier: PageSpan, later: PageSpan) -> None:
        if later.state_class is WINDOW and later.start % PAGE_TOKENS:
            source = earlier.table[-1]
            target = later.table[0]
            if (wrong := self._wrong_tokens[target[0]]) > self._wrong_tokens[source[0]]:
                self._memory.copy_tokens(source, target, int(wrong))
                self._wrong_tokens[target[0]] = self._wrong_tokens[source[0]]
                self._foreign[target[0]] |= self._foreign[source[0]]

    def _span(self, state_class: StateClass, start: int, end: int, pages: Ints) -> PageSpan:
        return PageSpan(state_class, start, end, pages.copy(), self.blocks.generations(pages))

    def _check(self, span: PageSpan) -> None:
        if span.spent:
            raise StaleHandleError("a span was used after it was spent")
        self.blocks.check(span.table, span.generations)

    def _spend(self, span: PageSpan) -> None:
        self._check(span)
        span.spent = True

    def _allocate(self, state_class: StateClass, pages: int) -> Ints:
        table = self.blocks.allocate(pages, self._widths[state_class])
        self.blocks.refer(table, pin=True)
        first = table[:, :1]
        self._foreign[first] = False
        self._wrong_tokens[first] = 0
        self._used[state_class] += table.size
        return table

    def _release(self, state_class: StateClass, table: Ints, pin: bool = False) -> None:
        self._used[state_class] -= self.blocks.release(table, pin)
