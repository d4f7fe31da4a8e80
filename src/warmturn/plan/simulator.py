"""Runs a trace through one deployment, at its recorded times or in a closed loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from warmturn.plan.clairvoyant import Future, read_future
from warmturn.plan.closed_loop import ClosedLoop
from warmturn.plan.fleet import Fleet
from warmturn.plan.setup import CLAIRVOYANT, Case, Setup
from warmturn.plan.totals import RunCounter, RunTotals
from warmturn.workload.trace import Trace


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
        setup = replace(self.setup, replicas=case.replicas or self.setup.replicas)
        fleet = Fleet(setup, case, entries, future)
        counter = RunCounter(setup, case, fleet, len(entries), progress)
        if setup.is_closed_loop:
            ClosedLoop(setup, case, fleet, counter).run(entries)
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
