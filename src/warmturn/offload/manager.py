"""The one way in to the tiers below the device.

The scheduler, the prefetcher, a drafter and the vLLM connector all use the same five verbs:
`lookup`, `load`, `store`, `cancel` and `poll`. None of them blocks. Worker threads do the I/O, and
`poll` takes in their results, so all bookkeeping stays on the caller's thread.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.offload.codec import PageMemory, RecordCodec
from warmturn.offload.cost import CostModel, Speed
from warmturn.offload.load import MOST_FAILURES, LoadRequest, LoadState, PageOf, Reads
from warmturn.offload.lookup import (
    Query,
    ResumePlan,
    Sources,
    find_stored,
    held_by_any,
    plan_resume,
)
from warmturn.offload.peer import PeerTier
from warmturn.offload.store import PagePins, StoreQueue
from warmturn.offload.tier import LocalTier, OffloadTier, TierContext
from warmturn.offload.workers import Workers

log = logging.getLogger(__name__)

FLUSH_S = 10.0  # How long pending stores get at shutdown.
MOST_NAMES_IN_A_STEP = 128  # A lookup that must hash more than this waits for a worker to do it.
_TIMEOUT_S = 2.0  # For a pending store, or for a load beyond the time that it should take.
_LEAST_TIMED_TOKENS = 16  # A step with fewer tokens says little about the speed of prefill.
_UNMEASURED_S_PER_TOKEN = 0.01


class OffloadManager:
    """Looks up, loads and stores one model's state in its tiers, which are listed nearest first.

    `replay_tokens` is how many tokens must run again to rebuild a window, or None if the model's
    windows cannot be rebuilt. `window_offload` is the option of that name.
    """

    def __init__(
        self,
        tiers: Sequence[OffloadTier],
        pins: PagePins,
        codec: RecordCodec,
        context: TierContext,
        replay_tokens: int | None = None,
        window_offload: str = "store",
    ):
        self.tiers = tiers
        self.local_tiers = [tier for tier in tiers if isinstance(tier, LocalTier)]
        self.peer = next((tier for tier in tiers if isinstance(tier, PeerTier)), None)
        self.codec = codec
        self.numerics_id = codec.numerics_id
        self.replay_tokens = None if window_offload == "store" else replay_tokens
        self._stores_windows = window_offload != "rebuild"
        self._layout = codec.geometry.layout
        self._pins = pins
        self._context = context
        self._clock = context.clock
        self._prefill_speed = Speed(fresh_s=math.inf)
        self._in_flight: dict[LoadRequest, None] = {}  # Those that are WAITING or LOADING.
        self._hasher: Workers | None = None  # It is started by the first long lookup.

    def lookup(self, request: LoadRequest, query: Query) -> ResumePlan | None:
        """Plans where the request resumes. Returns None while it is WAITING: ask again later."""
        if request.state is LoadState.WAITING:
            return None
        can_gain = request.failures < MOST_FAILURES and query.limit > query.match.resume
        usable = self.tiers if can_gain and self.has_tiers_in_use else []
        tiers = [tier for tier in usable if not (tier.is_down and request.failures)]
        costs = self.costs()

        def cost_s(plan: ResumePlan) -> float:
            tokens = query.length - plan.position + plan.replay_tokens
            return costs.resume_s(tokens, self._bytes_by_tier(plan.sources))

        counts_pending = not request.has_awaited_stores
        query = replace(query, checkpoint_addresses=request.checkpoint_addresses)
        brief = query if request.has_asked_hasher else replace(query, before_hashing=_refuse_many)
        replay_tokens = self.replay_tokens
        try:
            plan = plan_resume(self._layout, brief, tiers, cost_s, replay_tokens, counts_pending)
        except _TooManyNamesError:
            self._hash_names(request, query, tiers)
            return None
        remote = next((tier for tier in tiers if tier.is_remote and not tier.is_down), None)
        # A failed load has corrected what is believed, and its damaged records may not be gone yet.
        if remote and not (request.has_asked_remote or request.failures):
            lacking_tokens = query.limit - plan.position
            if remote in plan.sources or costs.is_worth_asking(remote.name, lacking_tokens):
                self._ask_remote(remote, request, query)
                return None
        if not request.has_awaited_stores and self._await_stores(request, plan.sources):
            return None
        return plan

    def load(
        self,
        request: LoadRequest,
        plan: ResumePlan,
        page_of: PageOf,
        into: PageMemory | None = None,
    ) -> None:
        """Starts to read the plan's records into pages of the device, or else of `into`."""
        costs = self.costs()
        saved_tokens = plan.position - plan.replay_tokens - plan.match.resume
        load_s = costs.load_s(self._bytes_by_tier(plan.sources))
        deadline_s = self._clock() + _TIMEOUT_S + max(costs.prefill_s(saved_tokens), 2 * load_s)
        codec = replace(self.codec, memory=into) if into else self.codec
        request.start(Reads(codec, plan, page_of, self._clock), deadline_s)
        self._in_flight[request] = None

    def store(
        self,
        keys: TokenKeys,
        addresses: list[RecordAddress],
        page_of: PageOf,
        if_gone: Callable[[], None] | None,
    ) -> None:
        """Queues those records for each tier that wants and lacks them.

        A remote tier evicts without telling, and one page gone would hide all after it. So with
        `if_gone` it is asked about the records that it is believed to have, and `if_gone` is called
        if it has lost any.
        """
        wanted = {}
        for tier in self.tiers:
            if tier.is_down:
                continue
            own = addresses
            if self._layout.window and not self._stores_windows_in(tier):
                own = [each for each in addresses if each.state_class is not StateClass.WINDOW]
            wanted[tier] = tier.lacking(own)
            if tier.is_remote and if_gone:
                tier.verify(own, if_gone)
        self._stores.add(keys, wanted, page_of)

    def cancel(self, request: LoadRequest) -> None:
        """Ends any lookup or load. Once this returns, the request's pages may be freed."""
        self._in_flight.pop(request, None)
        request.reset()

    def poll(self) -> bool:
        """Takes in the workers' results, and advances each request. Returns whether any came."""
        if not self.tiers:
            return False
        has_heard = self._context.mailbox.deliver()
        self._stores.pump()
        for tier in self.tiers:
            if tier.is_down:
                tier.probe()
        now_s = self._clock()
        self._in_flight = {each: None for each in self._in_flight if not each.advance(now_s)}
        return has_heard

    def wait(self, timeout_s: float) -> None:
        """Blocks until a worker has a result, for at most that long. Then call `poll`."""
        self._context.mailbox.wait(timeout_s)

    def wake_with(self, wake: Callable[[], object]) -> None:
        """From now on, a worker calls `wake` whenever there is something to poll for."""
        self._context.mailbox.wake = wake

    def hurry(self) -> bool:
        """Makes stores unpin their pages soon, for a request that needs the room.

        A tier that is behind loses its store. Returns whether any pages are still pinned.
        """
        if self.tiers:
            self._stores.pump(hurry=True)
        return self.is_pinning

    def note_prefill(self, tokens: int, took_s: float) -> None:
        """Measures the speed of prefill, against which loads are weighed."""
        if tokens >= _LEAST_TIMED_TOKENS:
            self._prefill_speed.note(tokens, took_s, self._clock())

    def costs(self) -> CostModel:
        """The speeds as they have lately been measured."""
        now_s = self._clock()
        prefill_s = self.prefill_s_per_token
        return CostModel(
            _UNMEASURED_S_PER_TOKEN if prefill_s is None else prefill_s,
            {tier.name: tier.read_speed.s_per_unit(now_s) or 0.0 for tier in self.tiers},
            {tier.name: tier.write_speed.s_per_unit(now_s) or 0.0 for tier in self.tiers},
            {tier.name: tier.latency.s_per_unit(now_s) or 0.0 for tier in self.tiers},
        )

    @property
    def prefill_s_per_token(self) -> float | None:
        return self._prefill_speed.s_per_unit(self._clock())

    @property
    def pending_writes(self) -> int:
        """Counts the records that are yet to be stored, and other changes that are under way."""
        return sum(len(tier.pending) + tier.other_writes for tier in self.tiers)

    @property
    def is_pinning(self) -> bool:
        """Whether stores hold pages of the device that they have yet to copy."""
        return bool(self.tiers and self._stores.pinning)

    @property
    def has_tiers_in_use(self) -> bool:
        """Whether a lookup or a store could come to anything. A peer tier is mostly idle."""
        return any(tier is not self.peer or self.peer.is_in_use for tier in self.tiers)

    @property
    def is_any_tier_down(self) -> bool:
        return any(tier.is_down for tier in self.tiers)

    def status(self) -> dict[str, Any]:
        return {tier.name: tier.status() for tier in self.tiers}

    def record_names(self) -> dict[str, dict[str, bool]]:
        """What each tier that announces its records holds, oldest first."""
        return {tier.name: tier.present for tier in self.tiers if tier is not self.peer}

    def clear(self) -> None:
        for tier in self.tiers:
            tier.clear()

    def flush(self) -> None:
        """Blocks until the pending writes are done, for at most `FLUSH_S`."""
        until_s = self._clock() + FLUSH_S
        while self.pending_writes and self._clock() < until_s:
            self.wait(0.1)
            self.poll()
        if self.pending_writes:
            log.warning("After %d s, %d stores were given up", FLUSH_S, self.pending_writes)

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()
        if self.tiers:
            self._stores.close()
        if self._hasher:
            self._hasher.close()

    @cached_property
    def _stores(self) -> StoreQueue:
        """It has a thread, which a server without tiers does not need."""
        return StoreQueue(self._pins, self.codec, self._context)

    def _bytes_by_tier(self, sources: Sources) -> dict[str, int]:
        return {tier.name: self.codec.total_bytes(each) for tier, each in sources.items()}

    def _stores_windows_in(self, tier: OffloadTier) -> bool:
        if tier.needs_windows or (self._stores_windows and not self.replay_tokens):
            return True
        tail_bytes = self._layout.size_bytes(StateClass.WINDOW, self._layout.window or 0)
        return self._stores_windows and self.costs().prefers_storing_window(
            tier.name, tail_bytes, self.replay_tokens or 0
        )

    def _hash_names(self, request: LoadRequest, query: Query, tiers: list[OffloadTier]) -> None:
        """Has a worker hash the names that a lookup needs, while the request waits.

        The worker runs the lookup's search, which leaves the names in the query's `keys` and
        `checkpoint_addresses`. Its answer would be stale by the next step, so it is dropped.
        """
        query = _for_worker(query)
        exists = partial(held_by_any, tiers=tiers, counts_pending=True)
        is_done = threading.Event()

        def search() -> None:
            try:
                find_stored(self._layout, query, exists)
            except Exception:  # Memory has run out. The lookup does what is left.
                log.exception("A prompt's names could not be hashed")
            self._context.mailbox.post(is_done.set)

        self._hasher = self._hasher or self._context.make_workers("hasher", 1)
        self._hasher.submit(search)
        request.has_asked_hasher = True
        request.wait(is_done.is_set, self._clock() + _TIMEOUT_S)
        self._in_flight[request] = None

    def _await_stores(self, request: LoadRequest, sources: Sources) -> bool:
        """Makes the request wait if any of those records is still being stored."""
        storing = {tier: addresses for tier, addresses in sources.items() if tier.pending}
        pending = [(t, a.name) for t, each in storing.items() for a in each if a.name in t.pending]

        def is_ready() -> bool:
            return not any(name in tier.pending for tier, name in pending)

        if pending:
            request.has_awaited_stores = True
            request.wait(is_ready, self._clock() + _TIMEOUT_S)
            self._in_flight[request] = None
        return bool(pending)

    def _ask_remote(self, remote: OffloadTier, request: LoadRequest, query: Query) -> None:
        """Runs the same search against the remote store, to correct what it is believed to hold."""
        answers: dict[RecordAddress, bool] = {}
        nearer = [tier for tier in self.tiers if not tier.is_remote]
        trips = 0
        is_answered = False

        def exists(addresses: list[RecordAddress]) -> list[bool]:
            nonlocal trips
            unknown = [a for a in addresses if not any(a.name in tier.present for tier in nearer)]
            if unknown:
                trips += 1
                answers.update(zip(unknown, remote.has([a.name for a in unknown]), strict=True))
            return [answers.get(address, True) for address in addresses]

        def done(result: object, took_s: float) -> None:
            nonlocal is_answered
            is_answered = True
            if isinstance(result, Exception):
                remote.fault("read", result)
            elif trips:
                remote.latency.note(trips, took_s, self._clock())
            remote.mark_present(address.name for address, is_there in answers.items() if is_there)
            remote.mark_lost(address for address, is_there in answers.items() if not is_there)

        query = _for_worker(query)
        remote.run(remote.readers, partial(find_stored, self._layout, query, exists), done)
        request.has_asked_remote = True
        deadline_s = self._clock() + 3 * _TIMEOUT_S  # A lookup takes several round trips.
        request.wait(lambda: is_answered or remote.is_down, deadline_s, remote)
        self._in_flight[request] = None


class _TooManyNamesError(Exception):
    """A lookup has more names to hash than a step should wait for."""


def _refuse_many(names: int) -> None:
    if names > MOST_NAMES_IN_A_STEP:
        raise _TooManyNamesError


def _for_worker(query: Query) -> Query:
    """A copy of the query for a worker's thread.

    The boundaries are copied, since the caller may add to its own meanwhile. The pauses in hashing
    let the engine's thread take the GIL, for which it would otherwise wait 5 ms each time.
    """
    boundaries = tuple(query.boundaries)
    return replace(query, boundaries=boundaries, before_hashing=lambda _: time.sleep(0))
