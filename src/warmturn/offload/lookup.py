"""Finds what the tiers hold of a prompt, and chooses the cheapest way to resume it.

A record's name follows from the salt and the tokens before it. So a lookup only computes names and
asks which of them exist, and it works alike on every tier, before a restart or after.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, filterfalse, islice, takewhile
from operator import attrgetter, not_, or_

from warmturn.cache.keys import RecordAddress, TokenKeys, page_start
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.prefix_cache import Match
from warmturn.cache.report import Report, causes
from warmturn.offload.tier import OffloadTier

FULL, WINDOW, RECURRENT = StateClass

Exists = Callable[[list[RecordAddress]], list[bool]]  # Each call may be a round trip.
Sources = dict[OffloadTier, list[RecordAddress]]  # The records to load from each tier.

# A checkpoint can be anywhere, so every position this far back from the end of full KV is tried:
# first the near ones, and only then the far ones.
_NEAR_POSITIONS = 64
_FAR_POSITIONS = 4096
_NAMES_AT_ONCE = 32  # This many are hashed between two calls of `before_hashing`.
_MOST_TAILS = 8  # It gives up after this many checkpoints whose window tail is incomplete.


@dataclass(frozen=True)
class Query:
    """A prompt to look for, and how much of it the device already has."""

    keys: TokenKeys
    length: int
    limit: int  # It may resume no later than here, because it needs the logits that follow.
    match: Match  # On the device: it can resume at `resume`, and has full KV up to `held`.
    boundaries: Collection[int] = ()  # Positions further back where a checkpoint is likely.
    # The addresses that have been tried for a checkpoint, by position. `keys` keeps those of pages.
    # Two threads may fill it at once, since both would write the same address at a position.
    checkpoint_addresses: dict[int, RecordAddress] = field(default_factory=dict)
    # Called before each few names are hashed, with the number that are left. It may raise to end
    # the lookup, or pause to let another thread run.
    before_hashing: Callable[[int], object] = lambda _: None


@dataclass(frozen=True)
class ResumePlan:
    """Where a request resumes, and what must be loaded or rebuilt first."""

    match: Match
    position: int
    sources: Sources = field(default_factory=dict)
    replay_tokens: int = 0  # This many tokens before `position` run again to rebuild the window.
    # The rest explain the tokens past `position`.
    held: int = 0  # Some tier has full KV up to here.
    stored: int = 0  # A load could have resumed here, but recomputing is cheaper.
    inexact: int = 0  # State that other kernels computed could have resumed here.

    @property
    def needs_load(self) -> bool:
        return bool(self.sources)

    @property
    def device_kv_end(self) -> int:
        """How much of the device's full KV is used. A page is loaded whole, or not at all."""
        is_enough = self.position <= self.match.held
        return self.position if is_enough else page_start(self.match.held + 1)

    def reused(self) -> dict[str, int]:
        """Counts the reused tokens by the tier that their full KV comes from."""
        on_device = min(self.match.held, self.position)
        reused = Counter(device=on_device)
        for tier, addresses in self.sources.items():
            pages = [each for each in addresses if each.state_class is FULL]
            if pages := pages[bisect_right(pages, on_device, key=attrgetter("end")) :]:
                # They are in order, and only the first and the last may be partly used.
                tokens = (len(pages) - 1) * pages[0].page_tokens
                tokens += min(pages[-1].end, self.position) - pages[-1].start
                reused[tier.name] += tokens - max(0, on_device - pages[0].start)
        return dict(reused)

    def report(self, length: int, failed_until: int) -> Report:
        held = max(self.held, self.match.held)
        ends = failed_until, self.stored, held, self.match.known, self.inexact
        computed = causes(self.position, length, *ends)
        return Report(self.reused(), computed, rebuilt_tokens=self.replay_tokens)


@dataclass(frozen=True)
class StoredState:
    """What the tiers have of a prompt, beyond what the device has."""

    held: int  # Full KV is complete up to here.
    full: list[RecordAddress] = field(default_factory=list)  # From the device's last page on.
    resume: int = 0  # Every class of state is there for this position.
    checkpoint: list[RecordAddress] = field(default_factory=list)  # The rest of the state there.


def plan_resume(
    layout: Layout,
    query: Query,
    tiers: Sequence[OffloadTier],
    cost_s: Callable[[ResumePlan], float],
    replay_tokens: int | None,
    counts_pending: bool,
) -> ResumePlan:
    """Chooses among resuming on the device, loading a checkpoint, and rebuilding a window.

    `replay_tokens` is None if windows may not be rebuilt. With `counts_pending`, a record that is
    still being stored counts as stored.
    """
    match = query.match

    def exists(addresses: list[RecordAddress]) -> list[bool]:
        return held_by_any(addresses, tiers, counts_pending)

    def exists_in_any_numerics(addresses: list[RecordAddress]) -> list[bool]:
        found = zip(addresses, exists(addresses), strict=True)
        return [is_ours or any(a.name in t.foreign for t in tiers) for a, is_ours in found]

    def option(position: int, checkpoint: list[RecordAddress], replay: int = 0) -> ResumePlan:
        pages = bisect_left(stored.full, position, key=attrgetter("start"))
        full = stored.full[:pages] if position > match.held else []
        sources = nearest_sources(full + checkpoint, tiers, counts_pending)
        assert sources is not None
        return ResumePlan(match, position, sources, replay)

    def reach(found: StoredState) -> int:
        return found.resume if layout.has_checkpoints and not replay_tokens else found.held

    stored = find_stored(layout, query, exists) if tiers else StoredState(match.held)
    options = [ResumePlan(match, match.resume)]
    if stored.resume > match.resume:
        options.append(option(stored.resume, stored.checkpoint))
    for held in {match.held, stored.held}:
        position = min(held, query.limit)
        if replay_tokens and position - replay_tokens > match.resume:
            options.append(option(position, [], replay_tokens))
    inexact = 0
    if any(tier.foreign for tier in tiers):
        inexact = reach(find_stored(layout, query, exists_in_any_numerics))
    return replace(
        min(options, key=cost_s),
        held=stored.held,
        stored=max((each.position for each in options if each.sources), default=0),
        inexact=inexact if inexact > reach(stored) else 0,
    )


def nearest_sources(
    addresses: list[RecordAddress], tiers: Sequence[OffloadTier], counts_pending: bool = False
) -> Sources | None:
    """Groups records by the nearest tier that has each. Returns None if any is in no tier."""
    sources: Sources = {}
    for tier in tiers:
        is_held = held_by_any(addresses, [tier], counts_pending)
        if held := list(compress(addresses, is_held)):
            sources[tier] = held
            addresses = list(compress(addresses, map(not_, is_held)))
    return None if addresses else sources


def held_by_any(
    addresses: list[RecordAddress], tiers: Sequence[OffloadTier], counts_pending: bool
) -> list[bool]:
    """Says for each record whether any of the tiers is believed to have it. A history has thousands
    of records, so the loops over them are left to `map`."""
    names = list(map(attrgetter("name"), addresses))
    is_held = [False] * len(names)
    for tier in tiers:
        for held in (tier.present, tier.pending if counts_pending else ()):
            if held and not all(is_held):
                is_held = list(map(or_, is_held, map(held.__contains__, names)))
    return is_held


def find_stored(layout: Layout, query: Query, exists: Exists) -> StoredState:
    """Finds the longest run of full KV, and then the last complete checkpoint within it."""
    full = _full_kv(query, exists)
    held = full[-1].end if full else query.match.held
    if not layout.has_checkpoints:
        return StoredState(held, full, min(held, query.limit))
    for last in islice(_checkpoint_records(layout, query, held, exists), _MOST_TAILS):
        resume = min(last.end, query.limit)
        tail = []
        if layout.window:
            pages = query.keys.pages(WINDOW, layout.tail_start(resume), last.end)
            tail = [address for address in pages if address.start < resume]
        if not tail or all(exists(tail)):
            return StoredState(
                held, full, resume, [*tail, last] if layout.recurrent_bytes else tail
            )
    return StoredState(held, full)


def _full_kv(query: Query, exists: Exists) -> list[RecordAddress]:
    """The longest run of whole pages past the device's, and then the longest partial page."""
    keys = query.keys
    held = query.match.held
    size = keys.paging.full
    grain = keys.paging.grain
    start = page_start(held + 1, size)
    for first in range(keys.known_pages, query.length // size, _NAMES_AT_ONCE):
        query.before_hashing(query.length // size - first)
        keys.whole_pages(FULL, first * size, min((first + _NAMES_AT_ONCE) * size, query.length))
    pages = keys.whole_pages(FULL, start, query.length)
    run = pages[: sum(takewhile(bool, exists(pages)))]
    start += size * len(run)
    ends = range(max(start, held) + grain, min(start + size - 1, query.length) + 1, grain)
    partial = [keys.address(FULL, end) for end in ends]
    return run + list(compress(partial, exists(partial)))[-1:]


def _checkpoint_records(
    layout: Layout, query: Query, held: int, exists: Exists
) -> Iterator[RecordAddress]:
    """Yields stored recurrent states, or else the last pages of windows, from the latest back."""
    state_class = RECURRENT if layout.recurrent_bytes else WINDOW
    top = min(held, query.limit) if layout.recurrent_bytes else held
    bottom = query.match.resume
    if min(top, query.limit) <= bottom:
        return
    grain = query.keys.paging.grain
    near = max(bottom, top - _NEAR_POSITIONS * grain)
    far = max(bottom, top - _FAR_POSITIONS * grain)
    likely = sorted((at for at in query.boundaries if bottom < at <= far), reverse=True)
    for ends in (range(top, near, -grain), [*range(near, far, -grain), *likely]):
        known = query.checkpoint_addresses
        new = list(filterfalse(known.__contains__, ends))
        for first in range(0, len(new), _NAMES_AT_ONCE):
            query.before_hashing(len(new) - first)
            for end in new[first : first + _NAMES_AT_ONCE]:
                known[end] = query.keys.address(state_class, end)
        addresses = list(map(known.__getitem__, ends))
        yield from compress(addresses, exists(addresses))
