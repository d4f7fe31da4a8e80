"""Rebuilds a head's missing state in idle time, by running the model over those tokens again."""

from collections import deque
from collections.abc import Callable
from functools import partial

from cachetools import LRUCache

from warmturn.cache.layout import StateClass
from warmturn.engine.background import BackgroundQueue, BackgroundTask
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Priority, Sequence
from warmturn.engine.speculation.draft_cache import Twin
from warmturn.offload.lookup import ResumePlan

_MOST_WAITING = 16
_MOST_PLACES = 4096


class HeadRebuilder:
    """Queues one rebuild at a time, oldest first.

    The tokens that were decoded without drafts are counted by the place at which the head's state
    ends. Many conversations share that place if it is in their system prompt. `pays` is asked
    whether to rebuild, with that count and the number of tokens to compute again.
    """

    def __init__(
        self,
        queue: BackgroundQueue,
        drafter_cache: CacheManager,
        pays: Callable[[int, int], bool],
    ):
        self._queue = queue
        self._drafter_cache = drafter_cache
        self._pays = pays
        self._undrafted_tokens: LRUCache[str, int] = LRUCache(_MOST_PLACES)
        self._waiting = deque[Sequence](maxlen=_MOST_WAITING)
        self._task: BackgroundTask | None = None  # It is in the queue.
        self._has_run = False  # That task has computed something, and has then been paused.

    def note_missing(self, twin: Twin, now_s: float) -> None:
        """Hears that a twin lacks state or room, which matters if it is the rebuild's own.

        The model and the head may have different checkpoints, so a new rebuild goes back until both
        can resume. Any other rebuild ends, and the history's next turn asks again.
        """
        task = self._queue.active
        if not (task and task is self._task and task.sequence is twin.target):
            return
        if self._has_run or twin.has_begun:
            self._queue.end(task, now_s, is_complete=False)
        else:
            assert twin.missing_from is not None
            task.sequence.resume_limit = twin.missing_from
            self._queue.pause(now_s)

    def note_end(self, twin: Twin, is_final: bool) -> None:
        """Hears that a twin has ended. Unless that `is_final`, its target has only been paused."""
        target = twin.target
        missing_from = twin.missing_from
        if target.priority is Priority.HEAD_REBUILD:
            target.resume_limit = max(target.resume_limit, twin.sequence.computed)
            self._has_run |= twin.has_begun and bool(self._task and self._task.sequence is target)
        elif is_final and missing_from is not None and missing_from < target.computed:
            name = target.keys.address(StateClass.RECURRENT, missing_from + 1).name
            undrafted = self._undrafted_tokens.get(name, 0) + target.length - target.prompt_length
            self._undrafted_tokens[name] = undrafted
            if self._pays(undrafted, target.computed - missing_from):
                history = target.slice(0, target.computed)
                rebuild = Sequence.background(
                    Priority.HEAD_REBUILD, history, target.salt, target.offers
                )
                rebuild.resume_limit = missing_from
                self._waiting.append(rebuild)
                self._queue_next()

    def _queue_next(self) -> None:
        if self._task or not self._waiting:
            return
        sequence = self._waiting.popleft()
        # An earlier rebuild may have computed some of what it lacked.
        held = self._drafter_cache.prefix_cache.lookup(sequence.tokens, sequence.salt).resume
        sequence.resume_limit = max(sequence.resume_limit, held)
        self._task = BackgroundTask(sequence, self._on_end, partial(_is_cached, sequence))
        self._has_run = False
        self._queue.add(self._task)

    def _on_end(self, is_complete: bool, _: object) -> None:
        self._task = None
        self._queue_next()


def _is_cached(sequence: Sequence, plan: ResumePlan, now_s: float) -> bool:
    """A history that the model's own cache has evicted is not worth computing for a head."""
    return plan.match.held >= sequence.length
