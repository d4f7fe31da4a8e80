"""Decides which tokens run in each step. It touches no tensor, and is told the time."""

from collections import Counter

from warmturn.cache.checkpoint import Rank, add_offer
from warmturn.cache.ending import Ending
from warmturn.cache.tree import common_prefix
from warmturn.engine.background import BackgroundQueue
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.hold_back import ThrashDetector, is_cold, is_warmed_by
from warmturn.engine.options import EngineOptions
from warmturn.engine.sequence import Priority, Sequence
from warmturn.kernels.step import Chunk
from warmturn.offload.load import LoadState
from warmturn.offload.manager import OffloadManager

Batch = list[tuple[Sequence, Chunk]]

BACKGROUND_STEP_TOKENS = 16  # A request that arrives waits for no more than this many.
_MATCHED_FOR_STATUS = 32
_TOKEN_COUNTERS = {
    Priority.REQUEST: "prefill_tokens",
    Priority.IDLE_PREFILL: "idle_prefill_tokens",
    Priority.HEAD_REBUILD: "head_rebuild_tokens",
    Priority.AUDIT: "audit_tokens",
}


def _is_cold_prefill(sequence: Sequence) -> bool:
    """Whether it was held back, and is now computing its prompt."""
    is_in_prompt = sequence.computed < sequence.prompt_length
    return sequence.turn.held_s > 0 and is_in_prompt and sequence.runnable > 0


class Scheduler:
    """Continuous batching with chunked prefill, for requests and then for background work.

    Each step calls `admit`, then `schedule`, and when the batch has run, `advance`. A request whose
    prefix a running one is about to compute waits for that one: it follows its leader.
    """

    def __init__(self, cache: CacheManager, offload: OffloadManager, options: EngineOptions):
        self.waiting: list[Sequence] = []  # Requests, oldest first.
        self.running: list[Sequence] = []  # The same. Some may be waiting for their loads.
        self.background = BackgroundQueue(cache, offload)
        self.counters = Counter(
            prefill_tokens=0,
            preemptions=0,
            recomputed_after_preemption=0,
            rebuilt_tokens=0,
            held_back_requests=0,
            idle_prefill_tokens=0,
            audit_tokens=0,
        )
        self._cache = cache
        self._offload = offload
        self._options = options
        self._thrashing = ThrashDetector(options.hold_limits)
        self._decode_only_steps = 0  # Those that `--prefill-decode-interval` still asks for.
        self._has_blended = False  # CacheBlend has prefilled since the last batch.
        self._out_of_room: Sequence | None = None  # It did not fit, and nothing has left since.

    def add(self, sequence: Sequence, now_s: float) -> None:
        """Queues a request, and pauses any background work that computes."""
        if (task := self.background.active) and task.computes:
            self.background.pause(now_s)
        sequence.waiting_since_s = now_s
        self._cache.begin(sequence, now_s)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, ending: Ending | None, now_s: float) -> None:
        """Removes a request that has finished or been cancelled. The cache keeps its work."""
        if sequence.allocation:
            self._out_of_room = None
        (self.running if sequence.allocation else self.waiting).remove(sequence)
        self._cache.end(sequence, ending, now_s)

    def admit(self, now_s: float) -> None:
        """Takes in what the lower tiers have done, and admits whatever can now start."""
        if self._offload.poll():
            self._out_of_room = None  # A store may have unpinned its pages.
        for sequence in reversed(self._cache.finish_loads()):
            if sequence.priority is Priority.REQUEST:
                self._requeue(sequence)
        self.background.admit(now_s, is_idle=not (self.waiting or self.running))
        if self.waiting:
            self._admit_requests(now_s)

    @property
    def admitted(self) -> list[Sequence]:
        """The sequences that the next batch is drawn from."""
        task = self.background.active
        return [task.sequence] if task and task.computes else self.running

    def schedule(self, now_s: float) -> Batch:
        """Shares out one step's tokens, and allocates their pages."""
        counts = [
            (sequence, self._allocate(sequence, wanted, now_s))
            for sequence, wanted in self._share_tokens()
        ]
        return [(sequence, self._cache.chunk(sequence, n)) for sequence, n in counts if n]

    def advance(self, batch: Batch) -> None:
        """Call when the batch has run, before its new tokens are appended."""
        self._decode_only_steps = max(0, self._decode_only_steps - 1)
        if self._has_blended:
            self._decode_only_steps = self._options.prefill_decode_interval
            self._has_blended = False
        for sequence, chunk in batch:
            start = chunk.position
            count = len(chunk.tokens)
            if not sequence.is_decoding:
                self._decode_only_steps = self._options.prefill_decode_interval
                counter = "rebuilt_tokens" if chunk.replays else _TOKEN_COUNTERS[sequence.priority]
                self.counters[counter] += count
            if start < sequence.furthest and not chunk.replays:
                self.counters["recomputed_after_preemption"] += min(
                    count, sequence.furthest - start
                )
            self.advance_by(sequence, count)

    @property
    def defers_prefill(self) -> bool:
        """Whether `--prefill-decode-interval` keeps the next step for decoding."""
        return self._decode_only_steps > 0 and any(
            each.is_decoding and each.runnable for each in self.running
        )

    def note_blend(self) -> None:
        """Notes a step of CacheBlend. It counts as prefill in the next batch, which may therefore
        prefill too."""
        self._has_blended = True
        self._out_of_room = None  # It may have let go of a part's pages.

    def advance_by(self, sequence: Sequence, count: int) -> None:
        """Notes that `count` more of its tokens have been computed, as by an accepted draft."""
        self._cache.advance(sequence, count)
        if sequence.computed > sequence.furthest and sequence.priority is Priority.REQUEST:
            sequence.furthest = sequence.computed
            sequence.logits_from = max(sequence.logits_from, sequence.computed)

    def queued_tokens(self) -> int:
        """Counts the tokens to be prefilled. Requests far back in the queue count as cold."""
        first = self.waiting[:_MATCHED_FOR_STATUS]
        cached = sum(self._cache.match_on_device(each).resume for each in first)
        running = sum(each.remaining for each in self.running if not each.is_decoding)
        return running + sum(each.length for each in self.waiting) - cached

    def overdue(self, now_s: float, timeout_s: float) -> list[Sequence]:
        """The requests that have not started in time. Waiting for a leader or a tier is exempt."""
        late = []
        for sequence in self.waiting + self.running:
            if sequence.has_started:
                continue
            follows = sequence.leader and sequence.leader[0].has_started and sequence.is_following
            if follows or sequence.is_blocked or sequence.load.state is LoadState.WAITING:
                sequence.waiting_since_s = now_s
            elif now_s - sequence.waiting_since_s > timeout_s:
                late.append(sequence)
        return late

    def _admit_requests(self, now_s: float) -> None:
        """Admits in order of arrival, but passes over those that wait for a leader or a tier.

        While the cache thrashes, a cold request is held back until nothing else is running.
        """
        is_cold_prefilling = any(map(_is_cold_prefill, self.running))

        def may_hold(sequence: Sequence) -> bool:
            return not sequence.has_started and self._thrashing.may_hold(
                sequence.arrived_s, now_s, is_cold_prefilling
            )

        def is_held_back(sequence: Sequence) -> bool:
            return sequence.turn.held_s > 0 and may_hold(sequence)

        for sequence in sorted(self.waiting, key=is_held_back):
            if len(self.running) == self._options.max_num_seqs or sequence is self._out_of_room:
                return
            if self.running and is_held_back(sequence):
                return
            if sequence.is_following or sequence.load.state is LoadState.WAITING:
                continue
            for other in self.running:
                self._cache.commit(other)
            if not (plan := self._cache.match(sequence)):
                continue
            # To follow a leader is better than to load or rebuild the same tokens.
            sequence.leader = self._find_leader(sequence, max(plan.match.resume, plan.position - 1))
            if sequence.leader:
                continue
            if (
                self.running
                and may_hold(sequence)
                and is_cold(sequence.turn, sequence.length, plan.position, plan.match.known)
                and not self._cache.fits_without_evicting(sequence)
            ):
                self._cache.hold_back(sequence, self._options.hold_limits.usual_s)
                self.counters["held_back_requests"] += 1
            elif self._cache.admit(sequence, plan):
                self._start(sequence, now_s)
                is_cold_prefilling |= _is_cold_prefill(sequence)
            elif self.background.drop_prefetch(now_s):
                self._admit_requests(now_s)
                return
            else:
                is_storing = self._offload.hurry()
                assert self.running or is_storing, "an accepted request does not fit an empty pool"
                self._out_of_room = sequence
                return

    def _start(self, sequence: Sequence, now_s: float) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if sequence.report and not sequence.has_started:
            self._thrashing.note(sequence.report, now_s)
        # Held-back requests that share most of its prompt are no longer cold.
        for other in self.waiting if sequence.turn.held_s else ():
            if other.turn.held_s and is_warmed_by(other.tokens, sequence.tokens):
                self._cache.hold_back(other, 0.0)

    def _find_leader(self, sequence: Sequence, resume: int) -> tuple[Sequence, int] | None:
        """Finds the running request that is about to compute the most of this one's prefix, and
        asks it for a checkpoint there."""
        prefix = sequence.slice(0, sequence.logits_from)
        best = resume
        leader = None
        for other in self.running:
            if other.salt == sequence.salt and other.remaining and not other.is_blending:
                shared = common_prefix(prefix, other.tokens)
                if shared > max(best, other.computed):
                    best = shared
                    leader = other
        if leader is None or not self._cache.can_share(leader, best):
            return None
        add_offer(leader.offers, best, Rank.FORK)
        return leader, best

    def _share_tokens(self) -> list[tuple[Sequence, int]]:
        """Returns how many tokens each sequence gets, oldest first.

        Decoding comes first, then the shortest prefills, so a warm turn need not wait for a cold
        one. Half of what decoding leaves is kept for the oldest prefill, so it cannot starve.
        """
        budget = self._options.step_tokens
        if not self.running:
            budget = min(budget, BACKGROUND_STEP_TOKENS)
        ready = [sequence for sequence in self.admitted if sequence.runnable]
        prefills = [sequence for sequence in ready if not sequence.is_decoding]
        if not prefills:
            return [(sequence, 1) for sequence in ready[:budget]]
        counts = dict.fromkeys([sequence for sequence in ready if sequence.is_decoding][:budget], 1)
        if counts and self._decode_only_steps:
            return list(counts.items())
        budget -= len(counts)
        # Each sequence has one row of logits. The rest are for those that score their prompts.
        spare_rows = self._options.max_num_seqs - len(self.admitted)
        kept = min(prefills[0].remaining, (budget + 1) // 2)
        to_go = {sequence: sequence.remaining for sequence in prefills}
        for leader, position in (s.leader for s in self.waiting if s.leader and s.is_following):
            if leader in to_go:  # A leader counts as short if its follower's prefix is.
                to_go[leader] = min(to_go[leader], position - leader.computed)
        for sequence in sorted(prefills, key=to_go.__getitem__):
            if sequence is prefills[0]:
                kept = 0
            without_logits = sequence.logits_from - sequence.computed
            count = min(sequence.runnable, budget - kept, without_logits + 1 + spare_rows)
            if count > 0:
                counts[sequence] = count
                budget -= count
                spare_rows -= max(0, count - without_logits - 1)
        return [(sequence, counts[sequence]) for sequence in ready if sequence in counts]

    def _allocate(self, sequence: Sequence, count: int, now_s: float) -> int:
        """Returns how many tokens have room. If the pool is full it takes fewer, and then pre-empts
        the youngest request, which may be this one. Background work ends instead."""
        while sequence.allocation:
            if self._cache.allocate(sequence, count):
                return count
            if self.background.drop_prefetch(now_s):
                continue
            if count > 1:
                count //= 2
            elif task := self.background.active:
                sequence.lacked_room = True
                self.background.end(task, now_s, is_complete=False)
            elif self._offload.hurry():  # Stores are about to unpin their pages.
                break
            else:
                youngest = self.running[-1]
                self._cache.free(youngest)
                self._requeue(youngest)
                self.counters["preemptions"] += 1
        return 0

    def _requeue(self, sequence: Sequence) -> None:
        """Puts a request that has been freed at the head of the queue."""
        self.running.remove(sequence)
        self.waiting.insert(0, sequence)
        self._out_of_room = None
