"""Loads a history back from the lower tiers just before its conversation is expected."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from warmturn.cache.layout import StateClass
from warmturn.cache.policies.queue import PriorityQueue
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.tree import Ids
from warmturn.cache.turn import Turn
from warmturn.engine.background import BackgroundQueue, BackgroundTask
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Priority, Sequence
from warmturn.offload.lookup import ResumePlan

LEAD_S = 2.0  # A load starts this long before the conversation is due.
MOST_WATCHED = 256
_CHANCES = (0.1, 0.4, 0.7)  # Without a hint, it is due when the chance of its return reaches each.


def next_load_s(cache: PrefixCache, turn: Turn, now_s: float) -> float | None:
    """When the history of an ended turn should next be loaded, if ever."""
    if turn.due_s:
        times_s: list[float | None] = [turn.due_s[0], turn.due_s[0] + LEAD_S]
    else:
        assert turn.habit.wait
        times_s = [cache.forecast.returns.due_s(turn.habit.wait, each) for each in _CHANCES]
    return next((each - LEAD_S for each in times_s if each and each - LEAD_S > now_s), None)


def worth_of_loading(
    cache: PrefixCache, turn: Turn, saved: int, kv_ids: int, now_s: float
) -> float:
    """The tokens that a load is expected to save for each byte and second.

    It brings a checkpoint and the full KV of `kv_ids`, and moves the resume point on by `saved`.
    """
    layout = cache.layout
    cache.forecast.now_s = now_s
    saved_per_s = cache.forecast.rate(turn)[0] * saved * layout.tokens_per_id
    size_bytes = layout.size_bytes(StateClass.FULL, kv_ids) + layout.checkpoint_bytes
    return saved_per_s / max(1, size_bytes)


@dataclass
class _Watched:
    """A history that may be asked for again, and its prefetch if one is queued."""

    ids: Ids
    salt: str | None
    turn: Turn
    task: BackgroundTask | None = None


class Prefetcher:
    """Queues a prefetch for each watched history when it is due. `owner` names a conversation."""

    def __init__(self, queue: BackgroundQueue, cache: CacheManager, counters: Counter[str]):
        self._queue = queue
        self._cache = cache.prefix_cache
        self._counters = counters
        self._watched: dict[Hashable, _Watched] = {}  # Oldest first.
        self._due = PriorityQueue[Hashable]()
        counters.update(prefetched_tokens=0)

    @property
    def next_due_s(self) -> float | None:
        return self._due.first()[0] if self._due else None

    def watch(self, owner: Hashable, sequence: Sequence, history: Ids, now_s: float) -> None:
        """Starts to watch a request that has just ended. `history` is a copy of its tokens."""
        if sequence.computed:
            ids = history[: sequence.computed]
            self._watched[owner] = _Watched(ids, sequence.salt, sequence.turn)
            self.reschedule(owner, now_s)
            if len(self._watched) > MOST_WATCHED:
                self.forget(next(iter(self._watched)), now_s)

    def reschedule(self, owner: Hashable, now_s: float) -> None:
        """Works out when its history is next due, if ever."""
        if not (watched := self._watched.get(owner)):
            return
        if (due_s := next_load_s(self._cache, watched.turn, now_s)) is not None:
            self._due.put(owner, due_s)
        else:
            self._due.discard(owner)

    def forget(self, owner: Hashable, now_s: float) -> None:
        watched = self._watched.pop(owner, None)
        if watched and watched.task:
            self._queue.cancel(watched.task, now_s)
        self._due.discard(owner)

    def clear(self, now_s: float) -> None:
        for owner in list(self._watched):
            self.forget(owner, now_s)

    def poll(self, now_s: float) -> None:
        """Queues the prefetches that have come due."""
        while (due_s := self.next_due_s) is not None and due_s <= now_s:
            owner = self._due.first()[1]
            self.reschedule(owner, now_s)
            if not (watched := self._watched[owner]).task:
                watched.task = self._task(watched)
                self._queue.add(watched.task)

    def _task(self, watched: _Watched) -> BackgroundTask:
        sequence = Sequence.background(Priority.PREFETCH, watched.ids, watched.salt, {})
        sequence.turn = watched.turn
        tokens = 0  # That the load adds to what the device can resume.

        def accepts(plan: ResumePlan, now_s: float) -> bool:
            nonlocal tokens
            tokens = plan.position - plan.match.resume
            kv_ids = plan.position - plan.device_kv_end
            sequence.worth = worth_of_loading(self._cache, sequence.turn, tokens, kv_ids, now_s)
            return True

        def on_end(is_complete: bool, _: object) -> None:
            watched.task = None
            self._counters["prefetched_tokens"] += tokens if is_complete else 0

        return BackgroundTask(sequence, on_end, accepts, good_resume=sequence.length)
