"""Decides which tokens run in each step. It touches no tensor, and is told the time."""

from collections import Counter
from collections.abc import Callable

from warmturn.cache.checkpoint import Rank, add_offer
from warmturn.cache.ending import Ending
from warmturn.cache.tree import common_prefix
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.hold_back import ThrashDetector, is_cold
from warmturn.engine.options import EngineOptions
from warmturn.engine.prefetch import Prefetcher
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import Chunk

Batch = list[tuple[Sequence, Chunk]]

_LOOKED_AT = 32


class Scheduler:
    def __init__(self, residency: CacheManager, options: EngineOptions):
        self._residency, self._options = residency, options
        self.waiting: list[Sequence] = []  # both oldest first
        self.running: list[Sequence] = []
        self.counters = Counter(
            prefill_tokens=0,
            preemptions=0,
            recomputed_after_preemption=0,
            rebuilt_tokens=0,
            held_back_requests=0,
        )
        self.prefetcher = Prefetcher(residency, self.counters)
        self._holding = ThrashDetector(options.longest_hold_s)
        # Hears who is running before each step is shared out, and may hold some of them.
        self.escort: Callable[[list[Sequence], float], None] = lambda *_: None
        self._decode_steps_due = 0
        self._blocked: Sequence | None = None  # found no room, and nothing has left since

    def add(self, sequence: Sequence, now_s: float) -> None:
        sequence.waiting_since_s = now_s
        self._residency.begin(sequence, now_s)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, ending: Ending | None, now_s: float) -> None:
        """It has finished or been cancelled. The cache keeps the work that it did."""
        if sequence.running:
            self._blocked = None
        (self.running if sequence.running else self.waiting).remove(sequence)
        self._residency.end(sequence, ending, now_s)

    def queued_tokens(self) -> int:
        """Of prefill. Those far back in the queue are taken to be cold."""
        found = sum(self._residency.lookup(each).resume for each in self.waiting[:_LOOKED_AT])
        running = sum(each.remaining for each in self.running if not each.is_decoding)
        return running + sum(each.length for each in self.waiting) - found

    def overdue(self, now_s: float) -> list[Sequence]:
        """Those that have waited too long. To wait for a prefix or a tier is to be served."""
        timeout_s, late = self._options.queue_timeout, []
        if timeout_s is None:
            return []
        for sequence in self.waiting + self.running:
            if sequence.furthest:
                continue
            follows = sequence.leader and sequence.leader[0].furthest and sequence.is_following
            if follows or sequence.wait or (sequence.running and sequence.running.is_waiting):
                sequence.waiting_since_s = now_s
            elif now_s - sequence.waiting_since_s > timeout_s:
                late.append(sequence)
        return late

    def poll(self, now_s: float) -> None:
        """Takes in what the lower tiers have done."""
        if self._residency.lower.poll():
            self._blocked = None  # a store may have let go of its pages
        for sequence in self.running[::-1]:
            if sequence.running and sequence.running.load and not self._residency.land(sequence):
                self._requeue(sequence)
        self.prefetcher.step(now_s)

    def schedule(self, now_s: float) -> Batch:
        self.poll(now_s)
        self._admit(now_s)
        self.escort(self.running, now_s)
        counts: dict[Sequence, int] = {}
        wanted = self._share_out()
        for sequence in list(self.running):
            if sequence in wanted and (count := self._reserve(sequence, wanted[sequence])):
                counts[sequence] = count
        return [(s, self._residency.chunk(s, count)) for s, count in counts.items()]

    def advance(self, batch: Batch) -> None:
        """Call when the batch has run, before new tokens are appended."""
        self._decode_steps_due = max(0, self._decode_steps_due - 1)
        for sequence, chunk in batch:
            start, end = chunk.position, chunk.position + len(chunk.tokens)
            if not sequence.is_decoding:
                self._decode_steps_due = self._options.prefill_decode_interval
                self.counters["rebuilt_tokens" if chunk.replays else "prefill_tokens"] += (
                    end - start
                )
            if start < sequence.furthest and not chunk.replays:
                self.counters["recomputed_after_preemption"] += min(end, sequence.furthest) - start
            self.move_on(sequence, end - start)

    def move_on(self, sequence: Sequence, count: int) -> None:
        """That many more of its tokens have been computed."""
        self._residency.advance(sequence, count)
        sequence.furthest = max(sequence.furthest, sequence.computed)
        sequence.outputs_from = max(sequence.outputs_from, sequence.computed)

    def _admit(self, now_s: float) -> None:
        """In order of arrival, except for those that wait for a shared prefix or a tier. While the
        pool thrashes, a cold one waits until nothing else is running."""
        fetcher, holding = self._residency.lower.fetcher, self._holding
        for sequence in sorted(
            self.waiting, key=lambda s: s.turn.held_s > 0 and holding.may_hold(s, now_s)
        ):
            if len(self.running) == self._options.max_num_seqs or sequence is self._blocked:
                return
            may_hold = self.running and holding.may_hold(sequence, now_s)
            if may_hold and sequence.turn.held_s:
                return
            if sequence.is_following or fetcher.is_waiting(sequence):
                continue
            for other in self.running:
                self._residency.publish(other)
            plan = fetcher.plan(sequence, self._residency.lookup(sequence))
            if plan is None:
                continue
            # To follow is better than to load or rebuild the same.
            sequence.leader = self._find_leader(sequence, max(plan.match.resume, plan.position - 1))
            if sequence.leader:
                continue
            if may_hold and is_cold(sequence, plan) and not self._residency.is_roomy(sequence):
                self._residency.cache.hold_back(sequence.turn, self._options.longest_hold_s)
                self.counters["held_back_requests"] += 1
                continue
            if not self._residency.admit(sequence, plan):
                if self.prefetcher.give_way():
                    self._admit(now_s)
                    return
                is_storing = self._residency.lower.hurry()
                assert self.running or is_storing, (
                    "a request that was accepted does not fit an empty pool"
                )
                self._blocked = sequence
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            if sequence.report and not sequence.furthest:
                holding.note(sequence.report, now_s)
            if sequence.turn.held_s:
                self._free_followers(sequence)

    def _free_followers(self, leader: Sequence) -> None:
        """Those held back that share most of its prompt are cold no more."""
        for other in self.waiting:
            if other.turn.held_s and 2 * common_prefix(other.tokens, leader.tokens) > other.length:
                self._residency.cache.hold_back(other.turn, 0.0)

    def _find_leader(self, sequence: Sequence, resume: int) -> tuple[Sequence, int] | None:
        """The running sequence that is about to compute the most of this one's prefix."""
        prefix, best, leader = sequence.tokens[: sequence.outputs_from], resume, None
        for other in self.running:
            if other.salt == sequence.salt and other.remaining:
                shared = common_prefix(prefix, other.tokens)
                if shared > max(best, other.computed):
                    best, leader = shared, other
        if leader is None or not self._residency.can_share(leader, best):
            return None
        add_offer(leader.offers, best, Rank.FORK)
        return leader, best

    def _share_out(self) -> dict[Sequence, int]:
        """Decoding comes first, then the shortest prefills: a warm turn need not wait for a cold
        one. Half of what is left is kept for the oldest prefill, which therefore cannot starve."""
        budget, outputs = self._options.max_num_batched_tokens, self._options.max_num_seqs
        ready = [sequence for sequence in self.running if sequence.runnable]
        counts = dict.fromkeys([s for s in ready if s.is_decoding][:budget], 1)
        prefills = [s for s in ready if not s.is_decoding]
        if not prefills or (counts and self._decode_steps_due):
            return counts
        budget -= len(counts)
        outputs -= len(self.running)  # each has one row of logits; scoring a prompt takes the rest
        kept = min(prefills[0].remaining, (budget + 1) // 2)
        to_go = {sequence: sequence.remaining for sequence in prefills}
        for leader, position in (s.leader for s in self.waiting if s.leader and s.is_following):
            if leader in to_go:  # it is as urgent as the prefix that another waits for is short
                to_go[leader] = min(to_go[leader], position - leader.computed)
        for sequence in sorted(prefills, key=to_go.__getitem__):
            if sequence is prefills[0]:
                kept = 0
            silent = sequence.outputs_from - sequence.computed
            count = min(sequence.runnable, budget - kept, silent + 1 + outputs)
            if count > 0:
                counts[sequence] = count
                budget -= count
                outputs -= max(0, count - silent - 1)
        return counts

    def _reserve(self, sequence: Sequence, count: int) -> int:
        """Finds room by taking fewer tokens, then by pre-empting the youngest, be it this one."""
        while sequence.running:
            if self._residency.reserve(sequence, count):
                return count
            if self.prefetcher.give_way():
                continue
            if count > 1:
                count //= 2
            elif self._residency.lower.hurry():  # stores are about to let go of their pages
                break
            else:
                self._requeue(self.running[-1])
                self.counters["preemptions"] += 1
        return 0

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._residency.release(sequence)
        self._blocked = None
        self.waiting.insert(0, sequence)
