"""Moves sequences' state between the cache and the pool."""

from dataclasses import replace
from typing import Any

from warmturn.cache.addressed_store import AddressedStore
from warmturn.cache.checkpoint import SPACING_TOKENS, Rank, add_offer
from warmturn.cache.ending import Ending
from warmturn.cache.held_state import HeldState, Resume
from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.policies.hinted import Hinted
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import Lease, Match, PrefixCache
from warmturn.cache.report import Report
from warmturn.cache.rewinds import keeps
from warmturn.cache.tree import Ids, common_prefix, path_to
from warmturn.engine.rings import Rings
from warmturn.engine.sequence import Allocation, Sequence
from warmturn.kernels.step import PAGE_TOKENS, Chunk
from warmturn.offload.fetching import MOST_LOADS
from warmturn.offload.lookup import ResumePlan
from warmturn.offload.manager import OffloadManager
from warmturn.offload.selection import Offloader
from warmturn.offload.tier_index import StoredTurn
from warmturn.pool.pages import PagePool, RequestState
from warmturn.workload.tracing import Tracer

PROMISED_SHARE = 0.5  # of the pool, at most, is kept for conversations that said they will be back


class CacheManager:
    def __init__(
        self,
        pool: PagePool,
        policy: EvictionPolicy,
        lower: OffloadManager,
        caching: bool = True,
        exact: bool = True,
    ):
        """`exact` is whether the kernels make a hit bit-identical to a cold run."""
        self.pool, self.lower, self.caching, self.exact = pool, lower, caching, exact
        self._layout, announce = pool.geometry.layout, lower.context.announce
        self.policy = Hinted(policy, int(pool.capacity_bytes * PROMISED_SHARE))
        self.labels = AddressedStore(
            pool,
            _label,
            added=lambda state, new: announce("device", new, state.line),
            removed=lambda gone: announce("device", gone, None),
        )
        self.device = HeldState("device", self._layout, self.labels, self.policy)
        self.cache = PrefixCache(self._layout, [self.device])
        self._offloader = Offloader(lower, pool, self.cache.tree, self.device)
        self.tracer: Tracer | None = None
        self.rings: Rings | None = None

    def begin(self, sequence: Sequence, now_s: float) -> None:
        """It has arrived. `end` must follow, whether or not it is ever admitted."""
        prompt, start = sequence.tokens[: sequence.prompt_length], sequence.turn_start
        if sequence.is_optional:
            sequence.worth = self._worth(sequence, now_s)
        sequence.turn = self.cache.begin(prompt, sequence.salt, start, now_s, sequence.is_asked)
        sequence.arrived_s = now_s

    def end(
        self, sequence: Sequence, ending: Ending | None, now_s: float, offloads: bool = True
    ) -> None:
        """The ending is None if no client asked for it."""
        if sequence.running:
            has_run = not sequence.running.load
            self.release(sequence, offloads, ending, now_s)
            if self.tracer and has_run:
                self.tracer.ended(sequence.line, sequence.served(ending, now_s))
        ids, turn = sequence.tokens[: max(sequence.computed, sequence.prompt_length)], sequence.turn
        self.cache.end(turn, ids, sequence.salt, ending or turn.ending, now_s)

    def lookup(self, sequence: Sequence) -> Match:
        return self.cache.lookup(sequence.tokens, sequence.salt, limit=sequence.outputs_from)

    def is_roomy(self, sequence: Sequence) -> bool:
        """Whether it would evict nothing."""
        return self.pool.geometry.request_bytes(sequence.length) <= self.pool.free_bytes

    def admit(self, sequence: Sequence, plan: ResumePlan) -> bool:
        """Resumes the sequence, if there is room for all its tokens beside those running. An
        optional one needs room only to begin, beside what is worth as much as it is."""
        report, forks = self._report(sequence, plan), plan.match.forks()
        lease, state = self._open(sequence, plan)
        window_end = min(plan.position - plan.replay_tokens + 1, sequence.length)
        full_end = window_end if sequence.is_optional else sequence.length
        if not self._grow(state, max(full_end, plan.position), window_end, sequence.worth):
            self.pool.close(state)
            if lease:
                self.cache.release(lease)
            return False
        running = sequence.running = Allocation(state, lease, plan.position)
        running.replay_tokens, sequence.computed = plan.replay_tokens, plan.match.resume
        sequence.has_asked_remote = sequence.has_awaited_stores = False
        if not sequence.furthest:
            sequence.report = report
        for position in forks:
            add_offer(sequence.offers, position, Rank.FORK)
        for position in sequence.joints:  # one that a second prompt comes to is as good as an end
            if plan.position <= position <= plan.match.known:
                add_offer(sequence.offers, position, Rank.END)
        if plan.sources:
            running.load, running.late_at_s = self.lower.fetcher.start(plan, state.page)
        else:
            self._begin(sequence)
        return True

    def land(self, sequence: Sequence) -> bool:
        """Files a load that is complete. False if it has failed, is late, or is refused."""
        running = sequence.running
        assert running
        assert running.load
        load, lease, position = running.load, running.lease, running.resumed_at
        if load.outstanding and self.lower.context.clock() < running.late_at_s:
            return True
        if load.outstanding or load.has_failed:
            for tier in load.outstanding:
                tier.give_up("a load")
            sequence.failed_loads += MOST_LOADS if load.outstanding else 1
            sequence.failed_until = max(sequence.failed_until, position)
        if not load.is_complete:
            return False
        assert lease
        running.load, running.state.position = None, position
        running.state.is_foreign |= load.is_foreign
        rank = sequence.offers.get(position, Rank.LAST_MESSAGE)
        due = {} if running.replay_tokens else {position: min(rank, Rank.FORK)}
        window_start = position if running.replay_tokens else self._layout.tail_start(position)
        self.cache.commit(lease, sequence.tokens[:position], due, running.state, window_start)
        if sequence.report and not sequence.furthest:
            moved_bytes = {each.value: load.moved_bytes[each] for each in StateClass}
            sequence.report = replace(
                sequence.report, moved_bytes=moved_bytes, load_ms=1000 * load.took_s
            )
        self._begin(sequence)
        return True

    def can_share(self, leader: Sequence, position: int) -> bool:
        """Whether a request could resume at a position that the leader is about to pass."""
        rank = min(Rank.FORK, leader.offers.get(position, Rank.FORK))
        return self.caching and (
            not self._layout.recurrent_bytes or self.cache.wants(leader.turn, position, rank)
        )

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Makes room for the sequence's next tokens."""
        assert sequence.running
        state, end = sequence.running.state, sequence.computed + count
        if sequence.may_end_here and self._layout.recurrent_bytes:
            # The client never sees a stop string, so its next turn would depart here.
            sequence.running.due[sequence.computed] = Rank.MESSAGE
            sequence.stop_points.append(sequence.computed)
            self.publish(sequence)
            sequence.running.writable, sequence.may_end_here = 0, False
        if end <= sequence.running.writable:
            return True
        if not self._grow(state, end, end, sequence.worth):
            return False
        sequence.running.writable = end + -end % PAGE_TOKENS
        return True

    def stretch(self, sequence: Sequence, count: int) -> int:
        """Reserves up to so many tokens past its next, of which any may be taken back. They evict
        nothing, and reach no place where a checkpoint could be taken."""
        assert sequence.running
        start, state = sequence.computed + 1, sequence.running.state
        end = min(start + count, start - start % SPACING_TOKENS + SPACING_TOKENS - 1)
        is_short = end > sequence.running.writable
        if is_short and self.pool.need_bytes(state, end, end) <= self.pool.free_bytes:
            self.reserve(sequence, end - sequence.computed)
        return min(end, sequence.running.writable) - start

    def chunk(self, sequence: Sequence, count: int) -> Chunk:
        """The reserved tokens as input for the kernels, with the checkpoints that have room."""
        assert sequence.running
        state, start, end = sequence.running.state, sequence.computed, sequence.computed + count
        replays = bool(sequence.running.replay_tokens)
        if self.caching and not replays:
            offers = {
                at: sequence.offers.get(at, Rank.SPACING)
                for at in range(start + 1, end + 1)
                if at in sequence.offers or at % SPACING_TOKENS == 0
            }
            for position, rank in sorted(offers.items(), key=lambda offer: offer[1]):
                is_useful = self._layout.has_checkpoints or rank <= Rank.FORK
                is_wanted = is_useful and self.cache.wants(sequence.turn, position, rank)
                if is_wanted and self._snapshot(state, position, sequence.worth):
                    sequence.running.due[position] = rank
        full, window, recurrent = (table.rows for table in state.tables.values())
        outputs = max(0, end - max(start, sequence.outputs_from))
        tokens = sequence.tokens[start:end]
        return Chunk(tokens, start, outputs, full, window, recurrent, state.snapshots, replays)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Call when a chunk has run."""
        running = sequence.running
        assert running
        sequence.computed = running.state.position = sequence.computed + count
        if running.replay_tokens and sequence.computed == running.resumed_at:
            # Only the tail is right, and only a checkpoint there publishes any of it.
            self.pool.end_replay(running.state)
            running.replay_tokens, running.due[sequence.computed] = 0, Rank.LAST_MESSAGE
        # While decoding it is enough to do this when a window page is left behind, or when
        # a page fills.
        behind = (
            self._layout.tail_start(sequence.computed) if self._layout.window else sequence.computed
        )
        if count > 1 or running.due or behind % PAGE_TOKENS == 0 < behind:
            self.publish(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Files what the sequence has computed, so that others can find it."""
        running = sequence.running
        assert running
        if running.load:
            return
        if (
            running.lease
            and not running.replay_tokens
            and (running.due or running.lease.position < sequence.computed)
        ):
            if self.rings and running.due:
                self.rings.flush(running)
            tokens = sequence.tokens[: sequence.computed]
            self.cache.commit(running.lease, tokens, running.due, running.state)
            running.due.clear()
        self.pool.shed(running.state)

    def release(
        self,
        sequence: Sequence,
        offloads: bool = True,
        ending: Ending | None = None,
        now_s: float | None = None,
    ) -> None:
        """Frees the sequence's pages, and leaves a checkpoint where it got to."""
        running, end = sequence.running, sequence.computed
        assert running
        if running.load:
            running.load.abandon()
        elif not running.replay_tokens:
            running.due = {end: Rank.END}
            self.publish(sequence)
            if offloads and running.lease:
                own = range(running.resumed_at + (running.resumed_at not in sequence.joints), end)
                offers = {
                    at: r for at, r in sequence.offers.items() if r <= Rank.FORK and at in own
                }
                times_s = sequence.arrived_s, self.cache.forecast.now_s if now_s is None else now_s
                stay = StoredTurn(sequence.prompt_length, sequence.turn_start, *times_s, ending)
                self._offloader.store(sequence.line, offers | {end: Rank.END}, stay)
        self.pool.close(running.state)
        if self.rings:
            self.rings.take_back(running)
        if running.lease:
            self.cache.release(running.lease)
        sequence.running = None

    def retire(self, line: TokenKeys, after: int, now_s: float, everywhere: bool = True) -> None:
        """Its checkpoints past a position are to go first, on the device or on every tier."""
        if after >= len(line.ids) - 1:
            return
        for shelf in self.lower.shelves if everywhere else ():
            shelf.retire(line, after)
        self.cache.mark(self.device, line.ids[:after], line.salt)  # so that the rest stays
        self.policy.retire(self.cache.checkpoints(self.device, line.ids, line.salt, after))
        if self.tracer:
            self.tracer.told(line, now_s, retired_after=after)

    def expect(self, line: TokenKeys, return_in_s: float, now_s: float) -> None:
        """The client whose turn ended with the line has said when it will be back."""
        self.cache.expect(line.ids, line.salt, return_in_s, now_s)
        for shelf in self.lower.shelves:
            shelf.expect(line, return_in_s, now_s)
        if self.tracer:
            self.tracer.told(line, now_s, return_in_s=return_in_s)

    def held_bytes(self, lines: list[Ids], checkpoints: int) -> int:
        """At most what that many checkpoints keep, on lines that branch from the first."""
        tokens = len(lines[0]) + sum(len(line) - common_prefix(line, lines[0]) for line in lines)
        size_bytes = self._layout.size_bytes
        window_tokens = min(tokens, checkpoints * (self._layout.window or 0))
        return (
            size_bytes(StateClass.FULL, tokens + PAGE_TOKENS * checkpoints)
            + size_bytes(StateClass.WINDOW, window_tokens + PAGE_TOKENS * checkpoints)
            + self._layout.recurrent_bytes * checkpoints
        )

    def status(self) -> dict[str, Any]:
        """Of each tier."""
        pool = self.pool
        device = {
            "capacity_bytes": pool.capacity_bytes,
            "used_bytes": pool.capacity_bytes - pool.free_bytes,
            "pinned_bytes": pool.pinned_bytes,
            "used_bytes_by_class": {each.value: pool.used_bytes(each) for each in StateClass},
            "moved_bytes_by_class": {each.value: pool.copied_bytes[each] for each in StateClass},
        }
        return {"device": device} | {tier.name: tier.status() for tier in self.lower.tiers}

    def _open(self, sequence: Sequence, plan: ResumePlan) -> tuple[Lease | None, RequestState]:
        lease, resume, is_whole = None, Resume(), not (plan.sources or plan.replay_tokens)
        if self.caching and is_whole:
            lease, resume = self.cache.acquire(plan.match, sequence.salt, sequence.turn)
        elif self.caching:
            lease, _ = self.cache.acquire(
                replace(plan.match, tier=None, resume=plan.base), sequence.salt, sequence.turn
            )
            resume = self.device.full_kv(path_to(lease.node))
        state = self.pool.open(resume, sequence.max_length)
        state.line = sequence.line
        if not is_whole:
            start = (
                plan.position - plan.replay_tokens
                if plan.replay_tokens
                else self._layout.tail_start(plan.position)
            )
            self.pool.start_window(state, start)
        return lease, state

    def _begin(self, sequence: Sequence) -> None:
        """Call once all that it resumes from is in the pool."""
        running = sequence.running
        assert running
        sequence.computed = running.resumed_at - running.replay_tokens
        if running.replay_tokens:
            self.pool.start_replay(running.state, sequence.computed)
        elif (rank := sequence.offers.get(sequence.computed)) in (Rank.END, Rank.FORK):
            running.due[sequence.computed] = rank
            self.publish(sequence)
        if sequence.report and running.state.is_foreign and not sequence.furthest:
            sequence.report = replace(sequence.report, exact=False)

    def _report(self, sequence: Sequence, plan: ResumePlan) -> Report:
        report, held = plan.report(sequence.length, sequence.failed_until), plan.match.held
        if sequence.outputs_from < sequence.length - 1:  # no cache holds logits
            report = Report({}, {"prompt_logprobs": held, "new": sequence.length - held})
        return replace(report, exact=self.exact or not report.cached_tokens)

    def _worth(self, sequence: Sequence, now_s: float) -> float:
        """Of the state that it would add, if its conversation came back for that as it would for
        the end of its last turn."""
        match, forecast = self.lookup(sequence), self.cache.forecast
        if not (match.last and (turn := match.last.turn) and turn.habit.wait):
            return 0.0
        tokens, forecast.now_s = sequence.length - match.resume, now_s
        size_bytes = self._layout.size_bytes(StateClass.FULL, tokens + PAGE_TOKENS)
        hits_per_s = forecast.rate(turn)[0] * keeps(turn, turn.end)
        return hits_per_s * tokens / (size_bytes + self._layout.checkpoint_bytes)

    def _grow(self, state: RequestState, full_end: int, window_end: int, worth: float) -> bool:
        def need_bytes() -> int:
            return self.pool.need_bytes(state, full_end, window_end)

        # Evict only if that can be enough. A borrowed page needs no copy once the cache lets go.
        least_bytes = self.pool.need_bytes(state, full_end, window_end, copies=False)
        if least_bytes > self.pool.capacity_bytes - self.pool.pinned_bytes:
            return False
        if not self.cache.make_room(self.device, need_bytes, worth):
            return False
        self.pool.grow(state, full_end, window_end)
        return True

    def _snapshot(self, state: RequestState, position: int, worth: float) -> bool:
        size_bytes = self.pool.geometry.page_bytes(StateClass.RECURRENT)
        if size_bytes > self.pool.capacity_bytes - self.pool.pinned_bytes:
            return False
        if not self.cache.make_room(self.device, lambda: size_bytes, worth):
            return False
        if size_bytes:
            self.pool.add_snapshot(state, position)
        return True


def _label(
    state: RequestState, state_class: StateClass, start: int, end: int
) -> list[RecordAddress]:
    """The device tells only of whole pages, each in the span where it ends."""
    assert state.line
    if state_class is StateClass.RECURRENT:
        return [state.line.address(state_class, end)]
    return state.line.whole_pages(state_class, start, end)
