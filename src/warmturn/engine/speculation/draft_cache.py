"""Keeps a drafter's state in step with the model's, so that it is cached like the model's own.

Each admitted sequence has a twin in the drafter's `CacheManager`, with the same tokens. The twin
resumes where its sequence does if it can, takes the same checkpoints, and is never ahead.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Allocation, Priority, Sequence
from warmturn.engine.speculation.drafter import Drafter, Guesses, guess
from warmturn.kernels.step import PAGE_TOKENS, Chunk, Floats
from warmturn.offload.load import LoadState


@dataclass(eq=False)
class Twin:
    """A sequence in the drafter's cache, for as long as its target keeps one allocation."""

    sequence: Sequence
    target: Sequence
    target_allocation: Allocation
    is_ready: bool = False  # It has been admitted, and any load is complete.
    verified_end: int = 0  # In its current step, the tokens from here on are guesses.
    # A head's inputs from the model, by the position at which it takes each.
    hidden: dict[int, Floats] = field(default_factory=dict)
    # A head resumes this many tokens before its target. It is 0 once the model has reread them.
    gap_tokens: int = 0
    missing_from: int | None = None  # A head has no state from here on, and cannot compute it.

    @property
    def lag(self) -> int:
        """How many tokens its target is ahead."""
        target = self.target_allocation
        return 0 if target.is_loading else max(0, target.state.position - self.sequence.computed)

    @property
    def has_begun(self) -> bool:
        """Whether the model has run its target past the point where that resumed."""
        return self.target_allocation.state.position > self.target_allocation.resumed_at


DraftStep = list[tuple[Twin, Chunk]]


class DraftCache:
    """The twins of a drafter. One step of the drafter calls `schedule`, `chunk` and then `run`.

    `vocab_size` is the model's. A draft takes `draft_rows` rows of the step in which it begins, and
    may reach that many positions past the end of the longest reply.
    """

    def __init__(
        self,
        drafter: Drafter,
        vocab_size: int,
        step_tokens: int,
        counters: Counter[str],
        draft_rows: int = 1,
    ):
        self.drafter = drafter
        self.twins: dict[Sequence, Twin] = {}
        self._cache = drafter.cache
        self._offload = drafter.offload
        self._vocab_size = vocab_size
        self._step_tokens = step_tokens
        self._counters = counters
        self._draft_rows = draft_rows

    def attach(self, admitted: Iterable[Sequence], now_s: float) -> None:
        """Gives each new sequence a twin, and blocks it while the twin's state is being loaded.

        A twin that finds no room tries again at each step, and its sequence goes on without it.
        """
        self._offload.poll()
        self._cache.finish_loads()
        for target, twin in list(self.twins.items()):
            if target.allocation is not twin.target_allocation:  # It was pre-empted or paused.
                self.end(target, None, now_s, offloads=target.priority is Priority.REQUEST)
        for target in admitted:
            allocation = target.allocation
            assert allocation
            if target.priority is Priority.AUDIT or target.is_blending:
                continue
            if target not in self.twins:
                own = target.for_drafter(self._draft_rows)
                own.resume_limit = allocation.resumed_at
                self.twins[target] = Twin(own, target, allocation)
                self._cache.begin(own, now_s)
                own.worth = math.inf  # The model's cache has already decided to keep these tokens.
                allocation.awaits_drafter = True
            twin = self.twins[target]
            if not twin.is_ready and twin.missing_from is None:
                is_waiting = self._resume(twin)
                if not is_waiting:  # A sequence that has gone on is never blocked again.
                    allocation.awaits_drafter = False

    def can_draft(self, target: Sequence) -> bool:
        return target in self.twins and self.twins[target].is_ready

    def rereads(self, batch: Batch) -> Batch:
        """More chunks for the model to run with a batch, because the drafter needs them."""
        return []

    def follow(self, batch: Batch, can_wait: Collection[Sequence]) -> None:
        """Computes what the model just has, except for the sequences that `can_wait`."""
        due = [self.twins[s] for s, _ in batch if s in self.twins and s not in can_wait]
        # One step only keeps pace with the model. The second lets a twin that is behind catch up.
        for _ in range(2 if due else 0):
            self._catch_up(due)

    def end(self, target: Sequence, ending: Ending | None, now_s: float, offloads: bool) -> None:
        if twin := self.twins.get(target):
            self._catch_up([twin])
            del self.twins[target]
            self._release(twin, ending, now_s, offloads)

    def wanted(self, lengths: dict[Sequence, int]) -> dict[Twin, int]:
        """The twins that should run, each with the length of its draft. One whose sequence wants no
        draft catches up only once it is a page behind."""
        ready = {self.twins[s]: length for s, length in lengths.items() if self.can_draft(s)}
        return {twin: length for twin, length in ready.items() if length or twin.lag >= PAGE_TOKENS}

    def schedule(self, lookaheads: dict[Twin, int]) -> dict[Twin, bool]:
        """Shares out a step, to the twins that are least behind first, and allocates their pages.

        Returns those that run. A twin's value is true if it will have caught up, and also has room
        for its lookahead, which is the number of positions that its draft writes to.
        """
        scheduled = {}
        spare_tokens = self._step_tokens
        for twin in sorted((each for each in lookaheads if each.is_ready), key=lambda t: t.lag):
            own = twin.sequence
            target = twin.target
            own.length = target.length
            own.offers |= dict.fromkeys(target.stop_points, Rank.MESSAGE) | target.offers
            count = min(twin.lag, spare_tokens)
            lookahead = lookaheads[twin] if count + self._draft_rows <= spare_tokens else 0
            while count + lookahead and not self._cache.allocate(own, count + lookahead):
                count = count if lookahead else count // 2
                lookahead = 0
            if count + lookahead:
                twin.verified_end = own.computed + count
                scheduled[twin] = lookahead > 0
                spare_tokens -= count + self._draft_rows * scheduled[twin]
        return scheduled

    def chunk(self, twin: Twin, with_logits: bool = False) -> Chunk:
        """The tokens that the twin catches up on. `with_logits` adds the token that the model is
        about to run, whose logits give the first guess."""
        chunk = self._cache.chunk(twin.sequence, twin.verified_end - twin.sequence.computed)
        chunk.outputs = int(with_logits)
        tokens = twin.sequence.tokens[chunk.position : chunk.end + chunk.outputs]
        chunk.tokens = np.where(tokens < self.drafter.vocab_size, tokens, 0)
        return chunk

    def run(self, step: DraftStep) -> Guesses:
        """Runs the drafter, and keeps the state of each twin's tokens up to its `verified_end`."""
        for twin, chunk in step:
            self._cache.lend_ring(twin.sequence, chunk, twin.verified_end)
        sure = [(twin, chunk) for twin, chunk in step if chunk.position < twin.verified_end]
        started_s = time.monotonic()
        guesses = guess(self.drafter.kernels, [chunk for _, chunk in step], self._vocab_size)
        sure_tokens = sum(twin.verified_end - chunk.position for twin, chunk in sure)
        self._note_prefill(sure_tokens, time.monotonic() - started_s)
        for twin, chunk in sure:
            self._advance(twin, chunk)
        return guesses

    def _catch_up(self, twins: list[Twin]) -> bool:
        """Runs at most one step, and returns whether it did."""
        if scheduled := self.schedule(dict.fromkeys(twins, 0)):
            self.run([(twin, self.chunk(twin)) for twin in scheduled])
        return bool(scheduled)

    def _resume(self, twin: Twin) -> bool:
        """Admits the twin if it can. Returns whether it is waiting for a lower tier."""
        own = twin.sequence
        if not own.allocation:
            if own.load.state is LoadState.WAITING:
                return True
            for other in self.twins.values():
                if other.is_ready:
                    self._cache.commit(other.sequence)
            if not (plan := self._cache.match(own)):
                return True
            if not self._can_resume_at(twin, plan.position):
                twin.missing_from = plan.position
                return False
            if not self._cache.admit(own, plan):
                return self._offload.hurry()
        if own.is_blocked:
            return True
        if reads := own.load.reads:
            self._count(twin, "draft_moved_bytes", reads.moved_bytes.total())
        self._start(twin)
        return False

    def _count(self, twin: Twin, counter: str, amount: int) -> None:
        self._counters[counter] += amount
        twin.target.draft_counts[counter] += amount

    # `HeadCache` extends these.

    def _can_resume_at(self, twin: Twin, position: int) -> bool:
        """A draft model computes whatever it lacks."""
        return True

    def _start(self, twin: Twin) -> None:
        twin.is_ready = True

    def _note_prefill(self, tokens: int, took_s: float) -> None:
        self._offload.note_prefill(tokens, took_s)

    def _advance(self, twin: Twin, chunk: Chunk) -> None:
        self._cache.advance(twin.sequence, twin.verified_end - chunk.position)
        prefilled = min(twin.verified_end, twin.sequence.prompt_length) - chunk.position
        self._count(twin, "draft_prefill_tokens", max(0, prefilled))

    def _release(self, twin: Twin, ending: Ending | None, now_s: float, offloads: bool) -> None:
        self._cache.end(twin.sequence, ending, now_s, offloads)
