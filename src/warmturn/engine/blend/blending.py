"""The blend of one prompt, from its admission until the scheduler can prefill the rest.

    place      Each part is found in a tier or computed, and its KV is moved to the prompt's pages.
    prefix     What lies before the first part is computed exactly, and cached as any prefix is.
    measure    All later tokens run as far as the check layer, whose keys are then the true ones.
    recompute  The tokens whose keys moved furthest run through all layers, with those of no part.

A part is cached as an ordinary sequence of its own, so its KV is exact and depends on nothing else
that any request has held. Only the prompt's own pages are ever blended, and they are never cached.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn.cache.ending import Ending
from warmturn.cache.report import BLENDED, RECOMPUTED, Report, total
from warmturn.cache.tree import Ids
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Priority, Sequence
from warmturn.kernels.moving import KvMover, KvRange
from warmturn.kernels.step import PAGE_TOKENS, Chunk, KvWriter
from warmturn.offload.manager import OffloadManager
from warmturn.pool.pages import PageCopier
from warmturn.request import Blend, ContentPart

# Each item is one step's work, or False if it had to wait.
Steps = Generator[bool, None, None]

# Keys are compared at the second layer, as in LMCache, since the first's do not depend on context.
_CHECK_DEPTH = 2
_MOVED_PER_STEP_TOKEN = 4  # To move a token's KV takes far less time than to compute it.
_MOST_TOKENS_HELD = 2048  # This bounds the float32 copies of a layer's keys.
_NO_ROOM = "no_room_to_blend"


class BlendKernels(NamedTuple):
    """What a blend needs of the device."""

    writer: KvWriter
    mover: KvMover
    memory: PageCopier


@dataclass(frozen=True)
class BlendContext:
    """What all of an engine's blends share."""

    cache: CacheManager
    offload: OffloadManager
    kernels: BlendKernels
    step_tokens: int
    counters: Counter[str]
    clock: Callable[[], float]
    parts_in_use: set[tuple[str | None, bytes]] = field(default_factory=set)  # By salt and ids.


def part_ids(part: ContentPart, prompt: Ids) -> Ids:
    """The tokens of the sequence as which a part is cached."""
    own = prompt[part.positions.start : part.positions.stop]
    return np.concatenate([np.array(part.lead, np.int32), own])


def reused_positions(part: ContentPart, blend: Blend, resumed_at: int) -> range:
    """The positions at which a prompt takes a part's KV. There may be none."""
    return range(max(part.positions.start, resumed_at), min(part.positions.stop, blend.end))


class Blending:
    """Fills an admitted sequence's pages up to the end of its last part.

    `steps` does the work, and must be closed if the sequence loses its pages. When it is over,
    `end` says how far the pages are filled, and is 0 if no part was used.
    """

    def __init__(self, sequence: Sequence, blend: Blend, context: BlendContext):
        assert sequence.allocation
        self.allocation = sequence.allocation
        self.end = 0
        self.steps = self._steps()
        self._sequence = sequence
        self._blend = blend
        self._context = context
        self._tables = self.allocation.state.page_tables
        self._is_placed = np.zeros(sequence.length, np.bool_)
        # For each token, `BLENDED` or why it was computed. It is None where no part has a say.
        self._causes = np.full(sequence.length, None)
        self._part_reports: list[Report] = []

    def report(self) -> Report:
        """The report of the sequence's exact prefix, corrected for its parts."""
        own = self._sequence.report
        assert own
        causes = Counter[str]()
        for usual, cause in zip(_causes_by_token(own), self._causes, strict=False):
            if usual != BLENDED:
                causes[cause or usual] += 1
        blended = {BLENDED: causes.pop(BLENDED, 0)}
        loads = [own, *self._part_reports]
        return replace(
            own,
            reused=own.reused | blended,
            computed={"new": 0, **causes},
            exact=own.exact and not self.end,
            moved_bytes=total(loads).moved_bytes,
            load_ms=sum(each.load_ms for each in loads),
        )

    def copy_to(self, other: Sequence) -> None:
        """Gives the finished blend to another choice of its request that has computed no more."""
        assert other.allocation
        pages = slice(other.computed // PAGE_TOKENS, -(-self.end // PAGE_TOKENS))
        targets = other.allocation.state.page_tables.full[pages]
        self._context.kernels.memory.copy(self._tables.full[pages].ravel(), targets.ravel())

    def _steps(self) -> Steps:
        sequence = self._sequence
        cache = self._context.cache
        while self.allocation.is_loading:
            yield False
        parts = [
            (part, _part_sequence(part_ids(part, sequence.tokens), sequence.salt))
            for part in self._blend.parts
            if reused_positions(part, self._blend, sequence.computed)
        ]
        # Those that the device has go first, since to make room for another could evict them.
        parts.sort(key=lambda each: cache.match_on_device(each[1]).resume < each[1].length)
        for part, own in parts:
            yield from self._place(part, own)
        placed = np.flatnonzero(self._is_placed)
        if not len(placed):
            return
        yield from self._prefill(sequence, int(placed[0]))
        blended = range(sequence.computed, int(placed[-1]) + 1)
        is_computed = ~self._is_placed
        if count := math.ceil(round(self._blend.share * len(placed), 6)):
            deviations = np.zeros(sequence.length, np.float32)
            yield from self._measure(blended, deviations)
            chosen = placed[np.argsort(-deviations[placed], kind="stable")[:count]]
            is_computed[chosen] = True
            self._causes[chosen[self._causes[chosen] == BLENDED]] = RECOMPUTED
        positions = blended.start + np.flatnonzero(is_computed[blended.start : blended.stop])
        for chunks in self._batches(positions):
            self._compute(chunks)
            yield True
        self.end = blended.stop

    def _place(self, part: ContentPart, own: Sequence) -> Steps:
        """Brings a part's own sequence into the pool, and moves its KV to the prompt's pages."""
        context = self._context
        positions = reused_positions(part, self._blend, self._sequence.computed)
        key = own.salt, own.tokens.tobytes()
        while key in context.parts_in_use:  # Another request is loading or computing it.
            yield False
        context.parts_in_use.add(key)
        context.cache.begin(own, context.clock())
        try:
            yield from self._admit(own)
            if not (own.allocation and own.report):
                self._causes[positions.start : positions.stop] = _NO_ROOM
                return
            yield from self._prefill(own, own.length)
            shift = len(part.lead) - part.positions.start
            size = min(_MOVED_PER_STEP_TOKEN * context.step_tokens, _MOST_TOKENS_HELD)
            for first in range(0, len(positions), size):
                some = positions[first : first + size]
                source = range(some.start + shift, some.stop + shift)
                context.kernels.mover.move(
                    KvRange(own.allocation.state.page_tables.full, source),
                    KvRange(self._tables.full, some),
                )
                yield True
            causes = _causes_by_token(own.report)[positions.start + shift : positions.stop + shift]
            self._causes[positions.start : positions.stop] = causes
            self._is_placed[positions.start : positions.stop] = True
            self._part_reports.append(own.report)
        finally:
            context.parts_in_use.remove(key)
            context.cache.end(own, Ending(), context.clock())

    def _admit(self, own: Sequence) -> Steps:
        """Admits a part and waits for any load. It is left without pages if there is no room."""
        cache = self._context.cache
        while not own.allocation or own.allocation.is_loading:  # A load that fails frees it.
            if own.allocation or not (plan := cache.match(own)):
                yield False
            elif not cache.admit(own, plan):
                if not self._context.offload.hurry():
                    return
                yield False  # Stores are about to unpin their pages.

    def _prefill(self, sequence: Sequence, end: int) -> Steps:
        """Computes and caches a sequence's next tokens as the scheduler would."""
        context = self._context
        while count := min(end - sequence.computed, context.step_tokens):
            started_s = time.monotonic()
            self._compute([context.cache.chunk(sequence, count)])
            context.offload.note_prefill(count, time.monotonic() - started_s)
            context.cache.advance(sequence, count)
            yield True

    def _measure(self, positions: range, deviations: NDArray[np.float32]) -> Steps:
        """Finds how far each token's moved keys are from its true ones, at the check layer."""
        writer, mover, _ = self._context.kernels
        layers = min(_CHECK_DEPTH, mover.layers)
        size = min(self._context.step_tokens, _MOST_TOKENS_HELD)
        for first in range(0, len(positions), size):
            some = positions[first : first + size]
            tokens = KvRange(self._tables.full, some)
            moved = mover.keys(layers - 1, tokens)
            writer.write_kv([self._chunk(some.start, some.stop)], layers)
            deviations[some.start : some.stop] = mover.deviations(layers - 1, tokens, moved)
            yield True

    def _batches(self, positions: NDArray[np.intp]) -> Iterator[list[Chunk]]:
        """Cuts rising positions into steps, with a chunk for each run of them. A layer stores the
        KV of all of a step's chunks before the later ones attend, so they may share a step."""
        context = self._context
        while len(positions):
            some = positions[: context.step_tokens]
            runs = np.split(some, np.flatnonzero(np.diff(some) > 1) + 1)
            runs = runs[: context.kernels.writer.most_chunks]
            yield [self._chunk(int(run[0]), int(run[-1]) + 1) for run in runs]
            positions = positions[sum(map(len, runs)) :]

    def _chunk(self, start: int, end: int) -> Chunk:
        return Chunk(self._sequence.slice(start, end), start, 0, self._tables, {})

    def _compute(self, chunks: list[Chunk]) -> None:
        writer, mover, _ = self._context.kernels
        writer.write_kv(chunks, mover.layers)
        self._context.counters["prefill_tokens"] += sum(len(each.tokens) for each in chunks)


def _part_sequence(ids: Ids, salt: str | None) -> Sequence:
    return Sequence.background(Priority.PART, ids, salt, {})


def _causes_by_token(report: Report) -> list[str]:
    """`BLENDED` for each token that a plain report reused, and then the cause of each other."""
    counts = {BLENDED: report.cached_tokens, **report.computed}
    return [cause for cause, count in counts.items() for _ in range(count)]
