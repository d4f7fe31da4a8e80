"""Runs a trace through one deployment, at its recorded times or in a closed loop."""

import heapq
from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property
from itertools import count

from warmturn.plan.clairvoyant import Future, read_future
from warmturn.plan.fleet import Fleet
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.served import Served, can_serve
from warmturn.plan.setup import CLAIRVOYANT, Case, Setup
from warmturn.plan.tier import SimulatedRequest
from warmturn.plan.totals import RunCounter, RunTotals
from warmturn.workload.trace import Trace, TraceEntry


class Simulator:
    def __init__(self, trace: Trace, setup: Setup):
        self.trace = trace
        self.setup = setup

    def run(
        self, case: Case, progress: Callable[[int], object] = lambda requests: None
    ) -> RunTotals:
        """`progress` hears how many more requests have been replayed."""
        entries = self.trace.entries
        if can_serve(self.setup, case):
            tally = RunCounter(self.setup, case, [], len(entries), progress)
            self._as_served(Served(self.setup, case), tally)
            return tally.result()
        future = self._future if case.policy == CLAIRVOYANT else None
        fleet = Fleet(self.setup, case, entries, future)
        lower = [level for machine in fleet.machines for level in machine.levels[1:]]
        tally = RunCounter(self.setup, case, lower, len(entries), progress)
        (self._closed_loop if self.setup.is_closed_loop else self._open_loop)(fleet, tally)
        return tally.result()

    @cached_property
    def _future(self) -> Future:
        return read_future(self.trace.entries, self.setup)

    def _as_served(self, served: Served, tally: RunCounter) -> None:
        for entry in self.trace.entries:
            tally.add_idle(sum(map(served.apply_event, self.trace.events.get(entry, ()))))
            tally.add(entry, served.serve(entry), {}, entry.time_s)

    def _open_loop(self, fleet: Fleet, tally: RunCounter) -> None:
        for entry in self.trace.entries:
            tally.add_idle(sum(map(fleet.apply_event, self.trace.events.get(entry, ()))))
            machine, job = fleet.arrive(entry, entry.time_s)
            started = machine.start(job)
            assert started
            tally.add(
                entry, fleet.explain(job, started[0]), started[1].loaded, entry.time_s, machine
            )
            machine.finish(job, entry.time_s + entry.served_s)

    def _closed_loop(self, fleet: Fleet, tally: RunCounter) -> None:
        """A replica admits requests in order. They share its prefill, and decode side by side."""
        speeds = self.setup.speeds
        serials = count()
        awaited = Counter({entry: len(entry.after) for entry in self.trace.entries})
        waiters: dict[TraceEntry, list[TraceEntry]] = {}
        events: list[
            tuple[float, int, TraceEntry | tuple[SimulatedReplica, SimulatedRequest]]
        ] = []  # arrivals and ends
        for entry in self.trace.entries:
            for earlier in entry.after:
                waiters.setdefault(earlier, []).append(entry)
            if not entry.after:
                heapq.heappush(events, (entry.time_s, next(serials), entry))
        queues = {machine: deque[tuple[SimulatedRequest, float]]() for machine in fleet.machines}
        prefilled_s = dict.fromkeys(fleet.machines, 0.0)
        while events:
            now_s, _, event = heapq.heappop(events)
            if isinstance(event, TraceEntry):
                machine, job = fleet.arrive(event, now_s)
                queues[machine].append((job, now_s))
            else:
                machine, job = event
                machine.finish(job, now_s)
                tally.ended_s = now_s
                for entry in waiters.get(job.entry, ()):
                    awaited[entry] -= 1
                    if not awaited[entry]:
                        heapq.heappush(events, (now_s + entry.pause_s, next(serials), entry))
            while (queue := queues[machine]) and (started := machine.start(queue[0][0])):
                (job, arrived_s) = queue.popleft()
                (report, start) = started
                tokens = sum(report.computed.values()) + report.rebuilt_tokens
                begun_s = max(prefilled_s[machine], now_s + machine.load_s(start))
                first_s = prefilled_s[machine] = begun_s + tokens / speeds.prefill_tokens_per_s
                report = fleet.explain(job, report)
                tally.add(job.entry, report, start.loaded, now_s, machine, first_s - arrived_s)
                end_s = first_s + job.entry.output_tokens / speeds.decode_tokens_per_s
                heapq.heappush(events, (end_s, next(serials), (machine, job)))
