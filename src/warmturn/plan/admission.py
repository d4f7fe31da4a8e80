"""A simulated replica's queue, which holds requests back by the server's own rules."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from warmturn.cache.report import Report
from warmturn.engine.hold_back import HoldLimits, ThrashDetector, is_cold, is_warmed_by
from warmturn.plan.least_size import request_bytes
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.setup import Setup
from warmturn.plan.tier import ResumeOption, SimulatedRequest


@dataclass(order=True)
class Waiting:
    """A request that has yet to be admitted. They sort in order of arrival."""

    serial: int
    request: SimulatedRequest = field(compare=False)
    arrived_s: float = field(compare=False)
    was_held_back: bool = field(default=False, compare=False)


class AdmissionQueue:
    """Admits in order of arrival. While the cache thrashes, cold requests wait up to their limits,
    or until nothing else is running."""

    def __init__(self, setup: Setup, replica: SimulatedReplica, limits: HoldLimits):
        self._setup = setup
        self._replica = replica
        self._device = replica.tiers[0]
        self._hold_s = limits.usual_s
        self._thrashing = ThrashDetector(limits)
        self._serials = count()
        self._ready: list[Waiting] = []  # a heap, as is the next
        self._held: list[Waiting] = []
        self._running = 0
        self.cold_prefilled_s = 0.0  # when the last that was held back will have its first token

    def add(self, request: SimulatedRequest, now_s: float) -> None:
        heapq.heappush(self._ready, Waiting(next(self._serials), request, now_s))

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def admit(self, now_s: float) -> Iterator[tuple[Waiting, Report, ResumeOption]]:
        """Starts every request that can start now."""
        while True:
            while self._held and not self._may_hold(self._held[0], now_s):
                heapq.heappush(self._ready, heapq.heappop(self._held))
            while self._ready and self._must_wait(self._ready[0], now_s):
                self._hold_back(heapq.heappop(self._ready))
            queue = self._ready if self._ready or self._running else self._held
            if not (queue and (started := self._replica.start(queue[0].request))):
                return
            waiting = heapq.heappop(queue)
            self._running += 1
            self._thrashing.note(started[0], now_s)
            if waiting.was_held_back:
                self._release_warmed(waiting.request)
            yield waiting, *started

    def finish(self, request: SimulatedRequest, now_s: float) -> None:
        self._running -= 1
        self._replica.finish(request, now_s)

    def _may_hold(self, waiting: Waiting, now_s: float) -> bool:
        return self._thrashing.may_hold(waiting.arrived_s, now_s, now_s < self.cold_prefilled_s)

    def _must_wait(self, waiting: Waiting, now_s: float) -> bool:
        if not self._may_hold(waiting, now_s):
            return False
        request = waiting.request
        turn = request.turns[self._device]
        if turn.held_s or not self._running:
            return turn.held_s > 0
        entry = request.entry
        if request_bytes(self._setup, entry) <= self._device.cache.store.free_bytes:
            return False
        option, known = self._replica.preview(entry, request.prompt)
        per_id = self._setup.layout.tokens_per_id
        return is_cold(turn, entry.prompt_tokens, option.position * per_id, known * per_id)

    def _hold_back(self, waiting: Waiting) -> None:
        waiting.was_held_back = True
        self._device.cache.hold_back(waiting.request.turns[self._device], self._hold_s)
        heapq.heappush(self._held, waiting)

    def _release_warmed(self, admitted: SimulatedRequest) -> None:
        held = []
        for each in sorted(self._held):
            request = each.request
            is_alike = request.entry.salt == admitted.entry.salt
            if is_alike and is_warmed_by(request.prompt, admitted.prompt):
                self._device.cache.hold_back(request.turns[self._device], 0.0)
                heapq.heappush(self._ready, each)
            else:
                held.append(each)
        self._held = held
