"""A replay in which requests take time, and each is sent once those before it have ended."""

import heapq
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count

from warmturn.engine.hold_back import hold_limits
from warmturn.plan.admission import AdmissionQueue
from warmturn.plan.fleet import Fleet
from warmturn.plan.prefetch import SimulatedPrefetcher
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.setup import CLAIRVOYANT, Case, Setup
from warmturn.plan.tier import SimulatedRequest
from warmturn.plan.totals import RunCounter, request_work
from warmturn.workload.trace import TraceEntry


class ClosedLoop:
    """The requests that a replica admits take turns at its prefill, and decode side by side."""

    def __init__(self, setup: Setup, case: Case, fleet: Fleet, counter: RunCounter):
        self._setup = setup
        self._fleet = fleet
        self._counter = counter
        self._costs = setup.speeds.cost_model()
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._serials = count()
        self._awaited = Counter[TraceEntry]()  # how many requests each has yet to wait for
        self._waiters: dict[TraceEntry, list[TraceEntry]] = {}
        limits = hold_limits(case.policy, setup.max_hold_back_s)
        self._hold_s = limits.usual_s
        self._queues = {each: AdmissionQueue(setup, each, limits) for each in fleet.replicas}
        self._prefilled_s = dict.fromkeys(fleet.replicas, 0.0)
        self._prefetchers = {
            replica: SimulatedPrefetcher(setup, replica, counter, self._schedule)
            for replica in fleet.replicas
            if replica.offload_tiers and case.policy != CLAIRVOYANT
        }

    def run(self, entries: list[TraceEntry]) -> None:
        for entry in entries:
            self._awaited[entry] = len(entry.after)
            for earlier in entry.after:
                self._waiters.setdefault(earlier, []).append(entry)
            if not entry.after:
                self._schedule(entry.time_s, partial(self._arrive, entry))
        while self._events:
            now_s, _, event = heapq.heappop(self._events)
            event(now_s)

    def _schedule(self, at_s: float, event: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (at_s, next(self._serials), event))

    def _arrive(self, entry: TraceEntry, now_s: float) -> None:
        replica, request = self._fleet.arrive(entry, now_s)
        if prefetcher := self._prefetchers.get(replica):
            prefetcher.forget(request)
        self._queues[replica].add(request, now_s)
        self._admit(replica, now_s)
        if self._hold_s:
            self._schedule(now_s + self._hold_s, partial(self._end_hold, replica))

    def _end_hold(self, replica: SimulatedReplica, now_s: float) -> None:
        if self._queues[replica].is_holding:
            self._admit(replica, now_s)

    def _admit(self, replica: SimulatedReplica, now_s: float) -> None:
        speeds = self._setup.speeds
        for waiting, report, option in self._queues[replica].admit(now_s):
            request = waiting.request
            entry = request.entry
            loaded_s = now_s + self._costs.load_s(option.bytes_by_tier())
            prefill_s = request_work(self._setup, entry, report) / speeds.prefill_tokens_per_s
            first_token_s = max(self._prefilled_s[replica], loaded_s) + prefill_s
            self._prefilled_s[replica] = first_token_s
            self._fleet.note_busy(replica, first_token_s)
            if waiting.was_held_back:
                self._queues[replica].cold_prefilled_s = first_token_s
                self._schedule(first_token_s, partial(self._end_hold, replica))
            self._counter.add(
                entry,
                self._fleet.explain(request, report),
                option.loaded,
                now_s,
                replica,
                first_token_s - waiting.arrived_s,
                waiting.was_held_back,
            )
            decode_s = entry.output_tokens / speeds.decode_tokens_per_s
            self._schedule(first_token_s + decode_s, partial(self._finish, replica, request))

    def _finish(self, replica: SimulatedReplica, request: SimulatedRequest, now_s: float) -> None:
        self._queues[replica].finish(request, now_s)
        self._counter.ended_s = now_s
        if prefetcher := self._prefetchers.get(replica):
            prefetcher.watch(request, now_s)
        for entry in self._waiters.get(request.entry, ()):
            self._awaited[entry] -= 1
            if not self._awaited[entry]:
                self._schedule(now_s + entry.pause_s, partial(self._arrive, entry))
        self._admit(replica, now_s)
