"""A simulated replica's prefetches, which are timed and valued by the server's own rules."""

from collections.abc import Callable
from functools import partial

from warmturn.cache.tree import common_prefix
from warmturn.cache.turn import Turn
from warmturn.engine.prefetch import MOST_WATCHED, next_load_s, worth_of_loading
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.setup import Setup
from warmturn.plan.tier import SimulatedRequest, SimulatedTier
from warmturn.plan.totals import RunCounter

Schedule = Callable[[float, Callable[[float], None]], None]  # calls back at a time, with that time


class SimulatedPrefetcher:
    """Loads histories back to the device, one at a time. Each takes its room when its load ends."""

    def __init__(
        self, setup: Setup, replica: SimulatedReplica, counter: RunCounter, schedule: Schedule
    ):
        device = replica.tiers[0]
        assert isinstance(device, SimulatedTier)
        self._device = device
        self._replica = replica
        self._counter = counter
        self._schedule = schedule
        self._costs = setup.speeds.cost_model()
        self._watched: dict[Turn, SimulatedRequest] = {}  # oldest first
        self._loading: set[Turn] = set()
        self._free_s = 0.0  # when the loads that have been started will be over

    def watch(self, request: SimulatedRequest, now_s: float) -> None:
        """Starts to watch a request that has just ended."""
        turn = request.turns[self._device]
        self._watched[turn] = request
        self._reschedule(turn, now_s)
        if len(self._watched) > MOST_WATCHED:
            del self._watched[next(iter(self._watched))]

    def forget(self, arrived: SimulatedRequest) -> None:
        """Stops watching any turn that a new request goes on from."""
        for turn in [turn for turn, each in self._watched.items() if _goes_on(arrived, each)]:
            del self._watched[turn]

    def _reschedule(self, turn: Turn, now_s: float) -> None:
        if (due_s := next_load_s(self._device.cache, turn, now_s)) is not None:
            self._schedule(due_s, partial(self._start, turn))

    def _start(self, turn: Turn, now_s: float) -> None:
        if not (request := self._watched.get(turn)):
            return
        self._reschedule(turn, now_s)
        if turn not in self._loading and (found := self._replica.plan_prefetch(request)):
            self._loading.add(turn)
            self._free_s = max(self._free_s, now_s) + self._costs.load_s(found[1].bytes_by_tier())
            self._schedule(self._free_s, partial(self._finish, turn))

    def _finish(self, turn: Turn, now_s: float) -> None:
        self._loading.remove(turn)
        request = self._watched.get(turn)
        if not (request and (found := self._replica.plan_prefetch(request))):
            return
        match, option = found
        saved = option.position - match.resume
        kv_ids = max(0, option.position - match.held)
        worth = worth_of_loading(self._device.cache, turn, saved, kv_ids, now_s)
        if self._device.prefetch(request, match, option.position, worth):
            self._counter.add_prefetch(saved * self._device.layout.tokens_per_id, option.loaded)


def _goes_on(later: SimulatedRequest, earlier: SimulatedRequest) -> bool:
    start = earlier.turn_start
    return (
        later.entry.salt == earlier.entry.salt
        and 0 < start <= len(later.prompt)
        and later.prompt[start - 1] == earlier.prompt[start - 1]  # which is quick to rule most out
        and common_prefix(later.prompt, earlier.prompt) >= start
    )
