"""The scheduler's queue of background work: prefetches, idle prefills, rebuilds and audits."""

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, replace

from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Priority, Sequence
from warmturn.kernels.step import Floats
from warmturn.offload.lookup import ResumePlan
from warmturn.offload.manager import OffloadManager


@dataclass(frozen=True, eq=False)
class BackgroundTask:
    """A sequence that no client is waiting for, and what its owner wants to hear of it."""

    sequence: Sequence
    # It is called at the end, with whether the task is complete, and with an audit's last logits.
    on_end: Callable[[bool, Floats | None], None]
    # It is called with the plan and the time just before the task takes room, and may refuse.
    accepts: Callable[[ResumePlan, float], bool] = lambda plan, now_s: True
    good_resume: int = 0  # If the device can resume it here, the lower tiers are not asked.

    @property
    def computes(self) -> bool:
        return self.sequence.priority is not Priority.PREFETCH


class BackgroundQueue:
    """Holds tasks in order of priority, and admits one at a time.

    A task that computes is admitted only while there are no requests. When one arrives it is
    paused: what it has computed stays in the prefix cache, and it goes on from there later.
    """

    def __init__(self, cache: CacheManager, offload: OffloadManager):
        self.tasks: list[BackgroundTask] = []
        self.active: BackgroundTask | None = None  # It has been admitted.
        self._cache = cache
        self._offload = offload

    def add(self, task: BackgroundTask) -> None:
        insort(self.tasks, task, key=lambda each: each.sequence.priority)

    def count(self, priority: Priority) -> int:
        return sum(task.sequence.priority is priority for task in self.tasks)

    def admit(self, now_s: float, is_idle: bool) -> None:
        """Makes the first task that may run the active one. Tasks that cannot start are ended."""
        while self.tasks and (is_idle or not self.tasks[0].computes):
            task = self.tasks[0]
            allocation = task.sequence.allocation
            if allocation and (task.computes or allocation.is_loading):
                return
            if allocation:
                self.end(task, now_s, is_complete=True)
                continue
            self.pause(now_s)  # This is either a less urgent task, or this one after a failed load.
            if not (plan := self._plan(task)):
                return
            if not self._start(task, plan, now_s):
                self.end(task, now_s, is_complete=False)

    def pause(self, now_s: float, offloads: bool = False) -> None:
        """Frees the active task's pages. It stays in the queue."""
        task = self.active
        self.active = None
        if task and task.computes:
            self._cache.end(task.sequence, None, now_s, offloads)
        elif task:
            self._cache.free(task.sequence, offloads=False)

    def drop_prefetch(self, now_s: float) -> bool:
        """Gives up a prefetch for a request that needs room. Returns whether there was one."""
        task = self.active
        if task and not task.computes:
            self.end(task, now_s, is_complete=False)
            return True
        return False

    def end(
        self, task: BackgroundTask, now_s: float, is_complete: bool, logits: Floats | None = None
    ) -> None:
        """Takes the task out of the queue, and offloads what an idle prefill has computed."""
        self.cancel(task, now_s, offloads=task.sequence.priority.fills_cache)
        task.on_end(is_complete, logits)

    def cancel(self, task: BackgroundTask, now_s: float, offloads: bool = False) -> None:
        """Takes the task out of the queue without telling its owner."""
        if task is self.active:
            self.pause(now_s, offloads)
        self._offload.cancel(task.sequence.load)
        self.tasks.remove(task)

    def clear(self, now_s: float) -> None:
        while self.tasks:
            self.end(self.tasks[0], now_s, is_complete=False)

    def _plan(self, task: BackgroundTask) -> ResumePlan | None:
        """Returns None if the task must wait for a lower tier."""
        sequence = task.sequence
        # Pages that stores have pinned cannot be evicted, so better ones would go in their place.
        if (
            task.computes
            and self._offload.is_pinning
            and not self._cache.fits_without_evicting(sequence)
        ):
            return None
        match = self._cache.match_on_device(sequence)
        if match.resume >= task.good_resume:
            return ResumePlan(match, match.resume)
        return self._cache.match(sequence)

    def _start(self, task: BackgroundTask, plan: ResumePlan, now_s: float) -> bool:
        sequence = task.sequence
        has_work = plan.position < sequence.length if task.computes else plan.needs_load
        if plan.replay_tokens or not (has_work and task.accepts(plan, now_s)):
            return False
        if task.computes:  # A prefetch is not a turn of its own: it keeps that of its history.
            self._cache.begin(sequence, now_s)
        self.active = task
        # Both calls above may have split nodes of the tree, so the match is made again.
        return self._cache.admit(
            sequence, replace(plan, match=self._cache.match_on_device(sequence))
        )
