"""Runs a trace through one deployment, at its recorded times or in a closed loop."""

import heapq
from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property
from itertools import count

from warmturn.plan.clairvoyant import Future, read_future
from warmturn.plan.level import Job
from warmturn.plan.machine import Machine
from warmturn.plan.served import Served, can_serve
from warmturn.plan.setup import CLAIRVOYANT, Case, Setup
from warmturn.plan.tally import Run, Tally
from warmturn.workload.trace import Entry, Trace


class Replayer:
    def __init__(self, trace: Trace, setup: Setup):
        self.trace, self.setup = trace, setup

    def run(self, case: Case, progress: Callable[[int], object] = lambda requests: None) -> Run:
        """`progress` hears how many more requests have been replayed."""
        entries = self.trace.entries
        if can_serve(self.setup, case):
            tally = Tally(self.setup, case, [], len(entries), progress)
            self._as_served(Served(self.setup, case), tally)
            return tally.result()
        future = self._future if case.policy == CLAIRVOYANT else None
        machine = Machine(self.setup, case, entries, future)
        tally = Tally(self.setup, case, machine.levels[1:], len(entries), progress)
        (self._closed_loop if self.setup.is_closed_loop else self._open_loop)(machine, tally)
        return tally.result()

    @cached_property
    def _future(self) -> Future:
        return read_future(self.trace.entries, self.setup)

    def _as_served(self, served: Served, tally: Tally) -> None:
        for entry in self.trace.entries:
            tally.add_idle(sum(map(served.heed, self.trace.asides.get(entry, ()))))
            tally.add(entry, served.serve(entry), {}, entry.time_s)

    def _open_loop(self, machine: Machine, tally: Tally) -> None:
        for entry in self.trace.entries:
            tally.add_idle(sum(map(machine.heed, self.trace.asides.get(entry, ()))))
            job = machine.arrive(entry, entry.time_s)
            started = machine.start(job)
            assert started
            tally.add(entry, started[0], started[1].loaded, entry.time_s)
            machine.finish(job, entry.time_s + entry.served_s)

    def _closed_loop(self, machine: Machine, tally: Tally) -> None:
        """Requests are admitted in order. They share the prefill, and decode side by side."""
        speeds, serials = self.setup.speeds, count()
        awaited = Counter({entry: len(entry.after) for entry in self.trace.entries})
        waiters: dict[Entry, list[Entry]] = {}
        events: list[tuple[float, int, Entry | Job]] = []  # an entry arrives, and a job ends
        for entry in self.trace.entries:
            for earlier in entry.after:
                waiters.setdefault(earlier, []).append(entry)
            if not entry.after:
                heapq.heappush(events, (entry.time_s, next(serials), entry))
        queue: deque[tuple[Job, float]] = deque()
        prefilled_s = 0.0
        while events:
            now_s, _, event = heapq.heappop(events)
            if isinstance(event, Entry):
                queue.append((machine.arrive(event, now_s), now_s))
            else:
                machine.finish(event, now_s)
                tally.ended_s = now_s
                for entry in waiters.get(event.entry, ()):
                    awaited[entry] -= 1
                    if not awaited[entry]:
                        heapq.heappush(events, (now_s + entry.pause_s, next(serials), entry))
            while queue and (started := machine.start(queue[0][0])):
                (job, arrived_s), (report, start) = queue.popleft(), started
                tokens = sum(report.computed.values()) + report.rebuilt_tokens
                loaded_s = now_s + machine.load_s(start)
                prefilled_s = max(prefilled_s, loaded_s) + tokens / speeds.prefill_tokens_per_s
                tally.add(job.entry, report, start.loaded, now_s, prefilled_s - arrived_s)
                end_s = prefilled_s + job.entry.output_tokens / speeds.decode_tokens_per_s
                heapq.heappush(events, (end_s, next(serials), job))
