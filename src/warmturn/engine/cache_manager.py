"""Gives each sequence its KV cache: from the prefix cache, from a lower tier, or as new pages.

A sequence goes through these calls, in this order:

    begin      it has arrived
    match      where can it resume?
    admit      lock that prefix, take pages for the rest, and start any load
    allocate   make room for the tokens of one step; `chunk` then describes them to the kernels
    advance    those tokens have been computed; `commit` lets other sequences find them
    free       give up its pages, and offload what it computed. After a pre-emption, `match` is next
    end        it is over
"""

from dataclasses import replace
from typing import Any

from warmturn.cache.addressed_store import AddressedStore
from warmturn.cache.checkpoint import SPACING_TOKENS, Rank, add_offer
from warmturn.cache.ending import Ending
from warmturn.cache.events import Announce
from warmturn.cache.held_state import ResumeState
from warmturn.cache.keys import KEY_TOKENS, RecordAddress
from warmturn.cache.layout import StateClass
from warmturn.cache.policies.hinted import Hinted
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import Lease, Match, PrefixCache
from warmturn.cache.report import Report
from warmturn.cache.rewinds import chance_kept
from warmturn.cache.tree import Ids, path_to
from warmturn.engine.retention import PROTECTED_SHARE, Retention
from warmturn.engine.rings import Rings
from warmturn.engine.sequence import Allocation, Priority, Sequence
from warmturn.kernels.step import PAGE_TOKENS, Chunk
from warmturn.offload.load import LoadState
from warmturn.offload.lookup import Query, ResumePlan
from warmturn.offload.manager import OffloadManager
from warmturn.offload.selection import TurnOffloader
from warmturn.offload.tier_index import StoredTurn
from warmturn.pool.pages import PagePool, RequestState
from warmturn.workload.tracing import TracedRequest, Tracer

# Decoding commits this often, so that routers hear of its pages. It need not be more often, because
# the scheduler commits every running sequence before it matches another.
_DECODE_COMMIT_TOKENS = 4 * PAGE_TOKENS
_FEW_PAGES = 8  # To hash this many takes less time than to find their keys in the tree.


class CacheManager:
    """Joins one model's prefix cache, its page pool and its offload tiers.

    `is_exact` says whether the kernels make a hit bit-identical to a cold run. `announce` hears of
    each page that comes to the device or leaves it.
    """

    def __init__(
        self,
        pool: PagePool,
        policy: EvictionPolicy,
        offload: OffloadManager,
        announce: Announce = lambda *_: None,
        *,
        enable_prefix_caching: bool = True,
        is_exact: bool = True,
        rings: Rings | None = None,
        tracer: Tracer | None = None,
    ):
        self.pool = pool
        self.layout = pool.geometry.layout
        self.has_rings = rings is not None
        self._offload = offload
        self._announce = announce
        self._is_caching = enable_prefix_caching
        self.is_exact = is_exact
        self._rings = rings
        self._tracer = tracer
        self._store = AddressedStore(
            pool,
            _addresses_on_device,
            added=lambda state, new: announce("device", new, state.keys),
            removed=lambda gone: announce("device", gone, None),
        )
        hinted = Hinted(policy, int(pool.capacity_bytes * PROTECTED_SHARE))
        self.prefix_cache = PrefixCache(self.layout, self._store, hinted)
        self.retention = Retention(self.prefix_cache, hinted, offload, tracer)
        self._offloader = TurnOffloader(self.prefix_cache, pool, offload)
        self._loading: dict[Sequence, None] = {}

    def begin(self, sequence: Sequence, now_s: float) -> None:
        """Notes its arrival. `end` must follow, whether or not it is ever admitted."""
        if sequence.priority.fills_cache:
            sequence.worth = self._worth_of_prefilling(sequence, now_s)
        prompt = sequence.slice(0, sequence.prompt_length)
        is_request = sequence.priority <= Priority.PART
        sequence.turn = self.prefix_cache.begin(
            prompt, sequence.salt, sequence.turn_start, now_s, is_request
        )
        sequence.arrived_s = now_s

    def match_on_device(self, sequence: Sequence) -> Match:
        return self.prefix_cache.lookup(sequence.tokens, sequence.salt, sequence.latest_resume)

    def match(self, sequence: Sequence) -> ResumePlan | None:
        """Plans where it resumes. Returns None while a lower tier has yet to answer."""
        if sequence.load.state is LoadState.WAITING:
            return None
        match = self.match_on_device(sequence)
        self._adopt_keys(sequence, match)
        limit = sequence.latest_resume
        query = Query(sequence.keys, sequence.length, limit, match, sequence.offers)
        return self._offload.lookup(sequence.load, query)

    def admit(self, sequence: Sequence, plan: ResumePlan) -> bool:
        """Resumes it as planned, and starts any load. Returns False if there is no room.

        A request needs room for its whole prompt. A prefetch or an idle prefill needs room only to
        begin, since it can stop at any point.
        """
        report = self._report(sequence, plan)
        forks = plan.match.forks()
        lease, state = self._open(sequence, plan)
        window_end = min(plan.position - plan.replay_tokens + 1, sequence.length)
        can_stop = sequence.priority is Priority.PREFETCH or sequence.priority.fills_cache
        full_end = max(window_end if can_stop else sequence.length, plan.position)
        if not self._grow(state, full_end, window_end, sequence.worth):
            self.pool.close(state)
            if lease:
                self.prefix_cache.release(lease)
            return False
        allocation = Allocation(state, lease, plan.position, plan.replay_tokens, plan.needs_load)
        sequence.allocation = allocation
        sequence.computed = plan.match.resume
        if not sequence.has_started:
            sequence.report = report
        for position in forks:
            add_offer(sequence.offers, position, Rank.FORK)
        for position in sequence.shared_ends:  # A second prompt has now come to it.
            if plan.position <= position <= plan.match.known:
                add_offer(sequence.offers, position, Rank.END)
        if plan.needs_load:
            self._offload.load(sequence.load, plan, state.page)
            self._loading[sequence] = None
        else:
            self._resume(sequence, allocation)
        return True

    def finish_loads(self) -> list[Sequence]:
        """Call after `OffloadManager.poll`. A sequence whose load is complete becomes runnable.

        Returns those whose load has failed. They have been freed, and must be matched again.
        """
        failed = []
        for sequence in list(self._loading):
            if sequence.load.state is LoadState.LOADED:
                self._finish_load(sequence)
            elif sequence.load.state is LoadState.FAILED:
                self.free(sequence)
                failed.append(sequence)
        return failed

    def allocate(self, sequence: Sequence, count: int) -> bool:
        """Makes room for its next `count` tokens, by evicting if need be."""
        allocation = sequence.allocation
        assert allocation
        if sequence.may_end_here and self.layout.recurrent_bytes:
            # The client never sees a stop string, so its next turn would depart here.
            allocation.new_checkpoints[sequence.computed] = Rank.MESSAGE
            sequence.stop_points.append(sequence.computed)
            sequence.may_end_here = False
            self.commit(sequence)
            allocation.writable_end = 0
        end = sequence.computed + count
        if end <= allocation.writable_end:
            return True
        if not self._grow(allocation.state, end, end, sequence.worth):
            return False
        allocation.writable_end = end + -end % PAGE_TOKENS
        return True

    def allocate_lookahead(self, sequence: Sequence, count: int) -> int:
        """Makes room for up to `count` drafted tokens after its next, and returns how many.

        They may be rejected, so they evict nothing, and stop short of any regular checkpoint.
        """
        allocation = sequence.allocation
        start = sequence.computed + 1
        assert allocation
        end = min(start + count, start - start % SPACING_TOKENS + SPACING_TOKENS - 1)
        if (
            end > allocation.writable_end
            and self.pool.need_bytes(allocation.state, end, end) <= self.pool.free_bytes
        ):
            self.allocate(sequence, end - sequence.computed)
        return min(end, allocation.writable_end) - start

    def allocate_ahead(self, sequence: Sequence) -> bool:
        """Makes room for a token that has yet to be sampled, and may never be computed.

        Returns False for a recurrent model that has no ring, or whose next position needs a
        checkpoint, since the update could not be undone.
        """
        end = sequence.computed + 1
        if self.layout.recurrent_bytes and (
            not self._rings or end % SPACING_TOKENS == 0 or end in sequence.offers
        ):
            return False
        return self.allocate(sequence, 1)

    def chunk(self, sequence: Sequence, count: int) -> Chunk:
        """Describes its next tokens to the kernels, with the checkpoints to write among them."""
        allocation = sequence.allocation
        start = sequence.computed
        assert allocation
        end = start + count
        is_replay = allocation.replay_tokens > 0
        may_have_offers = count > 1 or end in sequence.offers or end % SPACING_TOKENS == 0
        if may_have_offers and self._is_caching and not is_replay:
            self._place_checkpoints(sequence, allocation, start, end)
        outputs = max(0, end - max(start, sequence.logits_from))
        tokens = sequence.slice(start, end)
        state = allocation.state
        return Chunk(tokens, start, outputs, state.page_tables, state.snapshots, is_replay)

    def begin_step(self, sequences: list[Sequence], now_s: float) -> None:
        """Call before any of a step's sequences is lent a ring. There may be none."""
        if self._rings:
            self._rings.begin_step(sequences, now_s)

    def lend_ring(self, sequence: Sequence, chunk: Chunk, verified_end: int) -> None:
        """Call just before a chunk runs, if its tokens from `verified_end` on may be rejected."""
        if self._rings and sequence.allocation:
            self._rings.lend(sequence.allocation, chunk, verified_end)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Notes that `count` more of its tokens have been computed."""
        allocation = sequence.allocation
        assert allocation
        computed = sequence.computed + count
        sequence.computed = computed
        allocation.state.position = computed
        if allocation.replay_tokens and computed == allocation.resumed_at:
            # Only the window's tail is right, so only a checkpoint here may share any of it.
            self.pool.end_replay(allocation.state)
            allocation.replay_tokens = 0
            allocation.new_checkpoints[computed] = Rank.LAST_MESSAGE
        if self.layout.window:  # It may have left a page of its window behind.
            tail_start = self.layout.tail_start(computed)
            is_due = tail_start > 0 and tail_start % PAGE_TOKENS == 0
        else:
            is_due = computed % _DECODE_COMMIT_TOKENS == 0
        if count > 1 or allocation.new_checkpoints or is_due:
            self.commit(sequence)

    def end_blend(self, sequence: Sequence, position: int) -> None:
        """Notes that CacheBlend has filled its pages up to a position. Neither that state nor any
        that it goes on to compute will be cached."""
        allocation = sequence.allocation
        assert allocation
        self.commit(sequence)
        allocation.exact_end = sequence.computed
        sequence.computed = position
        allocation.state.position = position

    def commit(self, sequence: Sequence) -> None:
        """Puts what it has computed in the prefix cache, where other sequences can find it."""
        allocation = sequence.allocation
        assert allocation
        if allocation.is_loading or allocation.exact_end is not None:
            return
        lease = allocation.lease
        if (
            lease
            and not allocation.replay_tokens
            and (allocation.new_checkpoints or lease.position < sequence.computed)
        ):
            if self._rings and allocation.new_checkpoints:
                self._rings.flush(allocation)
            tokens = sequence.slice(0, sequence.computed)
            self.prefix_cache.commit(lease, tokens, allocation.new_checkpoints, allocation.state)
            allocation.new_checkpoints.clear()
        self.pool.release_unneeded(allocation.state)

    def free(
        self,
        sequence: Sequence,
        offloads: bool = True,
        ending: Ending | None = None,
        now_s: float | None = None,
    ) -> None:
        """Cancels any lookup or load, and gives up its pages. What it computed stays cached, with a
        checkpoint at its end, and with `offloads` also goes to the lower tiers."""
        self._offload.cancel(sequence.load)
        self._loading.pop(sequence, None)
        if not (allocation := sequence.allocation):
            return
        if allocation.exact_end is not None:  # All that is left of it is its exact prefix.
            sequence.computed = allocation.exact_end
            allocation.exact_end = None
        if not (allocation.is_loading or allocation.replay_tokens):
            allocation.new_checkpoints = {sequence.computed: Rank.END}
            self.commit(sequence)
            if offloads and allocation.lease:
                self._store_turn(sequence, allocation, ending, now_s)
        self.pool.close(allocation.state)
        if self._rings:
            self._rings.take_back(allocation)
        if allocation.lease:
            self.prefix_cache.release(allocation.lease)
        sequence.allocation = None

    def end(
        self, sequence: Sequence, ending: Ending | None, now_s: float, offloads: bool = True
    ) -> None:
        """Frees it for good. `ending` is None for background work."""
        has_run = sequence.allocation and not sequence.allocation.is_loading
        self.free(sequence, offloads, ending, now_s)
        # An idle prefill that found no room has still evicted what it could, and a plan must too.
        if self._tracer and (has_run or sequence.priority is Priority.IDLE_PREFILL):
            self._tracer.ended(sequence.keys, _for_trace_log(sequence, ending, now_s))
        ids = sequence.slice(0, max(sequence.computed, sequence.prompt_length))
        turn = sequence.turn
        self.prefix_cache.end(turn, ids, sequence.salt, ending or turn.ending, now_s)

    # Questions that the scheduler asks before it admits a sequence.

    def fits_without_evicting(self, sequence: Sequence) -> bool:
        return self.pool.geometry.request_bytes(sequence.length) <= self.pool.free_bytes

    def can_share(self, leader: Sequence, position: int) -> bool:
        """Whether another sequence could resume at a position that `leader` is about to pass."""
        rank = min(Rank.FORK, leader.offers.get(position, Rank.FORK))
        return self._is_caching and (
            not self.layout.recurrent_bytes
            or self.prefix_cache.policy.wants(leader.turn, position, rank)
        )

    def hold_back(self, sequence: Sequence, longest_s: float) -> None:
        """Tells the policy that it may be kept waiting for that long."""
        self.prefix_cache.hold_back(sequence.turn, longest_s)

    # The cache as a whole.

    def drop(self, ids: Ids, salt: str | None) -> None:
        """Evicts every prompt that begins as `ids` does. No sequence may be admitted."""
        self.prefix_cache.drop(ids, salt)

    def reset(self, now_s: float) -> None:
        """Empties the device's cache. No sequence may be admitted."""
        self.prefix_cache.clear()
        if self._tracer:
            self._tracer.reset(now_s)
        self._announce("device", None, None)

    def record_names(self) -> dict[str, int]:
        """What the device has announced and still holds, oldest first."""
        return self._store.counts

    def status(self) -> dict[str, Any]:
        """The status of each tier, beginning with the device."""
        pool = self.pool
        device = {
            "capacity_bytes": pool.capacity_bytes,
            "used_bytes": pool.capacity_bytes - pool.free_bytes,
            "pinned_bytes": pool.pinned_bytes,
            "used_bytes_by_class": {each.value: pool.used_bytes(each) for each in StateClass},
            "moved_bytes_by_class": {each.value: pool.copied_bytes[each] for each in StateClass},
        }
        return {"device": device} | self._offload.status()

    def _adopt_keys(self, sequence: Sequence, match: Match) -> None:
        """Takes the keys of the cached prefix from the tree, so that it is not hashed again."""
        pages = match.held // KEY_TOKENS
        if pages > sequence.keys.known_pages + _FEW_PAGES:
            spans = self.prefix_cache.state.full_spans(path_to(match.last))
            sequence.keys.adopt(self._store.addresses(spans)[:pages])

    def _report(self, sequence: Sequence, plan: ResumePlan) -> Report:
        report = plan.report(sequence.length, sequence.load.failed_until)
        if sequence.logits_from < sequence.length - 1:  # No cache holds logits.
            held = plan.match.held
            report = Report({}, {"prompt_logprobs": held, "new": sequence.length - held})
        return replace(report, exact=self.is_exact or not report.cached_tokens)

    def _open(self, sequence: Sequence, plan: ResumePlan) -> tuple[Lease | None, RequestState]:
        """Locks what the device has of the plan, and makes page tables that share those pages."""
        cache = self.prefix_cache
        salt = sequence.salt
        turn = sequence.turn
        lease = None
        cached = ResumeState()
        is_on_device = not (plan.needs_load or plan.replay_tokens)
        if self._is_caching and is_on_device:
            lease, cached = cache.acquire(plan.match, salt, turn)
        elif self._is_caching:
            lease = cache.acquire_full_kv(plan.match, plan.device_kv_end, salt, turn)
            cached = ResumeState(lease.position, cache.state.full_spans(path_to(lease.node)))
        state = self.pool.open(cached, sequence.max_length)
        state.keys = sequence.keys
        if plan.replay_tokens:
            self.pool.start_window(state, plan.position - plan.replay_tokens)
        elif plan.needs_load:
            self.pool.start_window(state, self.layout.tail_start(plan.position))
        return lease, state

    def _finish_load(self, sequence: Sequence) -> None:
        allocation = sequence.allocation
        reads = sequence.load.reads
        assert allocation
        assert allocation.lease
        assert reads
        del self._loading[sequence]
        position = allocation.resumed_at
        allocation.is_loading = False
        allocation.state.position = position
        allocation.state.is_foreign |= reads.is_foreign
        rank = min(sequence.offers.get(position, Rank.LAST_MESSAGE), Rank.FORK)
        checkpoints = {} if allocation.replay_tokens else {position: rank}
        window_start = position if allocation.replay_tokens else self.layout.tail_start(position)
        tokens = sequence.slice(0, position)
        self.prefix_cache.commit(
            allocation.lease, tokens, checkpoints, allocation.state, window_start
        )
        if sequence.report and not sequence.has_started:
            moved_bytes = {each.value: reads.moved_bytes[each] for each in StateClass}
            load_ms = 1000 * reads.took_s
            sequence.report = replace(sequence.report, moved_bytes=moved_bytes, load_ms=load_ms)
        self._resume(sequence, allocation)

    def _resume(self, sequence: Sequence, allocation: Allocation) -> None:
        """Makes it runnable, once all the state that it resumes from is in the pool."""
        sequence.computed = allocation.resumed_at - allocation.replay_tokens
        if allocation.replay_tokens:
            self.pool.start_replay(allocation.state, sequence.computed)
        elif (rank := sequence.offers.get(sequence.computed)) in (Rank.END, Rank.FORK):
            allocation.new_checkpoints[sequence.computed] = rank
            self.commit(sequence)
        if sequence.report and allocation.state.is_foreign and not sequence.has_started:
            sequence.report = replace(sequence.report, exact=False)

    def _place_checkpoints(
        self, sequence: Sequence, allocation: Allocation, start: int, end: int
    ) -> None:
        """Takes the offers in a chunk that the policy wants and has room for, the best first."""
        offers = {
            at: sequence.offers.get(at, Rank.SPACING)
            for at in range(start + 1, end + 1)
            if at in sequence.offers or at % SPACING_TOKENS == 0
        }
        size_bytes = self.pool.geometry.page_bytes(StateClass.RECURRENT)
        for position, rank in sorted(offers.items(), key=lambda offer: offer[1]):
            if (
                (self.layout.has_checkpoints or rank <= Rank.FORK)
                and self.prefix_cache.policy.wants(sequence.turn, position, rank)
                and size_bytes <= self.pool.capacity_bytes - self.pool.pinned_bytes
                and self.prefix_cache.make_room(lambda: size_bytes, sequence.worth)
            ):
                allocation.new_checkpoints[position] = rank
                if size_bytes:
                    self.pool.add_snapshot(allocation.state, position)

    def _grow(self, state: RequestState, full_end: int, window_end: int, worth: float) -> bool:
        """Allocates pages up to those positions, evicting only what is worth less than `worth`."""
        pool = self.pool
        # Evict only if that can be enough. A shared page needs no copy once the cache has let go.
        least_bytes = pool.need_bytes(state, full_end, window_end, copies=False)
        if least_bytes > pool.capacity_bytes - pool.pinned_bytes:
            return False
        if not self.prefix_cache.make_room(
            lambda: pool.need_bytes(state, full_end, window_end), worth
        ):
            return False
        pool.grow(state, full_end, window_end)
        return True

    def _store_turn(
        self, sequence: Sequence, allocation: Allocation, ending: Ending | None, now_s: float | None
    ) -> None:
        """Offloads its end, and the better checkpoints among the tokens that it computed."""
        if not self._offload.has_tiers_in_use:
            return
        first = allocation.resumed_at + (allocation.resumed_at not in sequence.shared_ends)
        end = sequence.computed
        offers = {
            at: r for at, r in sequence.offers.items() if first <= at < end and r <= Rank.FORK
        }
        ended_s = self.prefix_cache.forecast.now_s if now_s is None else now_s
        turn = StoredTurn(
            sequence.prompt_length, sequence.turn_start, sequence.arrived_s, ended_s, ending
        )
        self._offloader.store(sequence.keys, offers | {end: Rank.END}, turn)

    def _worth_of_prefilling(self, sequence: Sequence, now_s: float) -> float:
        """The tokens that its state is expected to save for each byte and second.

        Its conversation is taken to be as likely to come back for it as for its last turn's end.
        """
        match = self.match_on_device(sequence)
        forecast = self.prefix_cache.forecast
        if not (match.last and (turn := match.last.turn) and turn.habit.wait):
            return 0.0
        forecast.now_s = now_s
        tokens = sequence.length - match.resume
        size_bytes = self.layout.size_bytes(StateClass.FULL, tokens + PAGE_TOKENS)
        hits_per_s = forecast.rate(turn)[0] * chance_kept(turn, turn.end)
        return hits_per_s * tokens / (size_bytes + self.layout.checkpoint_bytes)


def _addresses_on_device(
    state: RequestState, state_class: StateClass, start: int, end: int
) -> list[RecordAddress]:
    """The device announces only whole pages, each with the span in which it ends."""
    assert state.keys
    if state_class is StateClass.RECURRENT:
        return [state.keys.address(state_class, end)]
    return state.keys.whole_pages(state_class, start, end)


def _for_trace_log(sequence: Sequence, ending: Ending | None, now_s: float) -> TracedRequest:
    return TracedRequest(
        sequence.arrived_s,
        now_s,
        sequence.prompt_length,
        sequence.computed,
        ending,
        sequence.conversation,
        sequence.boundaries,
        sequence.scores_prompt,
        sequence.stop_points,
        sequence.lacked_room,
    )
