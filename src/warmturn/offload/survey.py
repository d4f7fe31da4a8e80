"""Finds, by their addresses, what lower tiers have of a prompt beyond what the device has."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, islice, takewhile

from warmturn.cache.keys import RecordAddress, TokenKeys, page_start
from warmturn.cache.layout import Layout, StateClass

FULL, WINDOW, RECURRENT = StateClass

Has = Callable[[list[RecordAddress]], list[bool]]  # each call may be a round trip

NEAR, FAR = 64, 4096  # grains back from the end of full KV, at each of which it looks
_MOST_TAILS = 8  # that are tried


@dataclass(frozen=True)
class Question:
    line: TokenKeys
    length: int
    limit: int  # of a resume point
    resume: int  # the device can resume here,
    held: int  # and has full KV up to here
    boundaries: Iterable[int] = ()  # where else a checkpoint is likely


@dataclass(frozen=True)
class Stock:
    held: int
    full: list[RecordAddress] = field(default_factory=list)  # from the device's last page to `held`
    resume: int = 0  # if it is past the device's
    rest: list[RecordAddress] = field(default_factory=list)  # the window and recurrent state there


def survey(layout: Layout, asked: Question, has: Has) -> Stock:
    full = _chain(asked, has)
    held = full[-1].end if full else asked.held
    if not (layout.window or layout.recurrent_bytes):
        return Stock(held, full, min(held, asked.limit))
    for anchor in islice(_anchors(layout, asked, held, has), _MOST_TAILS):
        resume = min(anchor.end, asked.limit)
        tail = (
            asked.line.pages(WINDOW, layout.tail_start(resume), anchor.end) if layout.window else []
        )
        tail = [address for address in tail if address.start < resume]
        if not tail or all(has(tail)):
            return Stock(held, full, resume, [*tail, anchor] if layout.recurrent_bytes else tail)
    return Stock(held, full)


def _chain(asked: Question, has: Has) -> list[RecordAddress]:
    """The longest run of whole pages, then the longest partial one."""
    line, (size, _, grain) = asked.line, asked.line.paging
    pages = line.whole_pages(FULL, start := page_start(asked.held + 1, size), asked.length)
    chain = pages[: sum(takewhile(bool, has(pages)))]
    start += size * len(chain)
    ends = range(max(start, asked.held) + grain, min(start + size - 1, asked.length) + 1, grain)
    partial = [line.address(FULL, end) for end in ends]
    return chain + list(compress(partial, has(partial)))[-1:]


def _anchors(layout: Layout, asked: Question, held: int, has: Has) -> Iterator[RecordAddress]:
    """Stored recurrent state, or else last pages of windows, from the furthest back."""
    kind = RECURRENT if layout.recurrent_bytes else WINDOW
    top = min(held, asked.limit) if layout.recurrent_bytes else held
    if min(top, asked.limit) <= asked.resume:
        return
    grain = asked.line.paging.grain
    near, far = (max(asked.resume, top - back * grain) for back in (NEAR, FAR))
    likely = sorted((at for at in asked.boundaries if asked.resume < at <= far), reverse=True)
    for ends in (range(top, near, -grain), [*range(near, far, -grain), *likely]):
        addresses = [asked.line.address(kind, end) for end in ends]
        yield from compress(addresses, has(addresses))
