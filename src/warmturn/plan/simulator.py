"""Runs a trace through one deployment, at its recorded times or in a closed loop."""

import heapq
from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property
from itertools import count

from warmturn.plan.clairvoyant import Future, read_future
from warmturn.plan.fleet import Fleet
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.setup import CLAIRVOYANT, Case, Setup
from warmturn.plan.tier import SimulatedRequest
from warmturn.plan.totals import RunCounter, RunTotals
from warmturn.workload.trace import Trace, TraceEntry

_ArrivalOrEnd = TraceEntry | tuple[SimulatedReplica, SimulatedRequest]


class Simulator:
    """Replays one trace, once for each policy and set of tier sizes."""

    def __init__(self, trace: Trace, setup: Setup):
        self.trace = trace
        self.setup = setup

    def run(
        self, case: Case, progress: Callable[[int], object] = lambda requests: None
    ) -> RunTotals:
        """`progress` hears how many more requests have been replayed."""
        entries = self.trace.entries
        future = self._future if case.policy == CLAIRVOYANT else None
        fleet = Fleet(self.setup, case, entries, future)
        offload_tiers = [tier for replica in fleet.replicas for tier in replica.offload_tiers]
        counter = RunCounter(self.setup, case, offload_tiers, len(entries), progress)
        if self.setup.is_closed_loop:
            self._closed_loop(fleet, counter)
        else:
            self._open_loop(fleet, counter)
        return counter.result()

    @cached_property
    def _future(self) -> Future:
        return read_future(self.trace.entries, self.setup)

    def _open_loop(self, fleet: Fleet, counter: RunCounter) -> None:
        """Each request arrives at its recorded time, and is over before the next one."""
        for entry in self.trace.entries:
            counter.add_idle(sum(map(fleet.apply_event, self.trace.events.get(entry, ()))))
            replica, request = fleet.arrive(entry, entry.time_s)
            started = replica.start(request)
            assert started
            report, option = started
            counter.add(entry, fleet.explain(request, report), option.loaded, entry.time_s, replica)
            replica.finish(request, entry.time_s + entry.served_s)

    def _closed_loop(self, fleet: Fleet, counter: RunCounter) -> None:
        """A replica admits requests in order. They share its prefill, and decode side by side."""
        costs = self.setup.speeds.cost_model()
        awaited = Counter({entry: len(entry.after) for entry in self.trace.entries})
        waiters: dict[TraceEntry, list[TraceEntry]] = {}
        events: list[tuple[float, int, _ArrivalOrEnd]] = []
        serials = count()

        def schedule(at_s: float, event: _ArrivalOrEnd) -> None:
            heapq.heappush(events, (at_s, next(serials), event))

        for entry in self.trace.entries:
            for earlier in entry.after:
                waiters.setdefault(earlier, []).append(entry)
            if not entry.after:
                schedule(entry.time_s, entry)
        queues = {replica: deque[tuple[SimulatedRequest, float]]() for replica in fleet.replicas}
        prefilled_s = dict.fromkeys(fleet.replicas, 0.0)
        while events:
            now_s, _, event = heapq.heappop(events)
            if isinstance(event, TraceEntry):
                replica, request = fleet.arrive(event, now_s)
                queues[replica].append((request, now_s))
            else:
                replica, request = event
                replica.finish(request, now_s)
                counter.ended_s = now_s
                for entry in waiters.get(request.entry, ()):
                    awaited[entry] -= 1
                    if not awaited[entry]:
                        schedule(now_s + entry.pause_s, entry)
            while (queue := queues[replica]) and (started := replica.start(queue[0][0])):
                request, arrived_s = queue.popleft()
                report, option = started
                entry = request.entry
                tokens = sum(report.computed.values()) + report.rebuilt_tokens
                begun_s = max(prefilled_s[replica], now_s + costs.load_s(option.bytes_by_tier()))
                first_token_s = prefilled_s[replica] = begun_s + costs.prefill_s(tokens)
                report = fleet.explain(request, report)
                counter.add(entry, report, option.loaded, now_s, replica, first_token_s - arrived_s)
                decode_s = entry.output_tokens / self.setup.speeds.decode_tokens_per_s
                schedule(first_token_s + decode_s, (replica, request))
