"""Runs the blends of admitted requests, one step's work at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

from warmturn.cache.report import Report
from warmturn.cache.tree import Ids
from warmturn.engine.background import BackgroundQueue, BackgroundTask
from warmturn.engine.blend.blending import BlendContext, Blending, part_ids, reused_positions
from warmturn.engine.sequence import Priority, Sequence
from warmturn.request import Blend

_MOST_IDLE_PARTS = 256


@dataclass(eq=False)
class _Request:
    """What the `n` choices of a blending request share. One of them blends at a time."""

    blend: Blend
    choices: list[Sequence]
    current: Blending | None = None
    report: Report | None = None  # Of its first blend, which speaks for all its choices.
    # Its first blend used no part, and was reported as exact. So its other choices must not blend.
    is_plain: bool = False


class Blender:
    """Blocks each blending sequence from its admission until its parts are in place.

    The scheduler admits, pre-empts and prefills such a sequence as any other. With `idle_queue`,
    the parts that a request had no need of are computed in idle time, for the next that has.
    """

    def __init__(self, context: BlendContext, idle_queue: BackgroundQueue | None):
        self._context = context
        self._idle_queue = idle_queue
        self._requests: dict[Sequence, _Request] = {}
        self._blendings: dict[Sequence, Blending] = {}  # The one whose turn is next comes first.
        self._idle_parts: set[tuple[str | None, bytes]] = set()

    @property
    def pending_idle_work(self) -> int:
        return len(self._idle_parts)

    def add(self, choices: list[Sequence], blend: Blend) -> None:
        """Takes a request's sequences before they are admitted."""
        if blend.share == 1:  # To recompute every token is to prefill as usual.
            self._cache_when_idle(choices[0], blend, choices[0].length)
        elif blend.parts:
            request = _Request(blend, choices)
            for sequence in choices:
                sequence.is_blending = True
                self._requests[sequence] = request

    def remove(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._requests.pop(sequence, None)

    def release_preempted(self) -> None:
        """Frees the parts that sequences were using when they lost their pages."""
        for sequence, blending in list(self._blendings.items()):
            if sequence.allocation is not blending.allocation:
                self._stop(sequence)

    def attach(self, running: Iterable[Sequence]) -> None:
        """Begins the blend of each sequence that has just been admitted."""
        self.release_preempted()  # The load of its prefix may have failed.
        for sequence in running if self._requests else ():
            request = self._requests.get(sequence)
            allocation = sequence.allocation
            assert allocation
            is_new = not (allocation.awaits_blend or allocation.exact_end is not None)
            if request and is_new and not request.is_plain:
                allocation.awaits_blend = True
                self._blendings[sequence] = Blending(sequence, request.blend, self._context)

    def step(self) -> Sequence | None:
        """Does one step's work for the first sequence that need not wait, and returns that one."""
        for sequence, blending in list(self._blendings.items()):
            request = self._requests[sequence]
            if request.current not in (None, blending):
                continue
            request.current = blending
            has_worked = next(blending.steps, None)
            if has_worked is None:
                self._finish(sequence, blending, request)
                return sequence
            if has_worked:
                self._blendings[sequence] = self._blendings.pop(sequence)
                return sequence
        return None

    def _finish(self, sequence: Sequence, blending: Blending, request: _Request) -> None:
        """Hands the sequence back to the scheduler, with the other choices that are waiting."""
        if request.report is None:
            request.report = blending.report()
            request.is_plain = not blending.end
            self._cache_when_idle(sequence, request.blend, blending.allocation.resumed_at)
        exact_end = sequence.computed
        for each in request.choices:
            if not (each in self._blendings and each.allocation):
                continue
            # A copy would overwrite the cached pages of a choice that has a longer exact prefix.
            can_copy = not each.allocation.is_loading and each.computed <= exact_end
            takes_copy = each is not sequence and blending.end > 0 and can_copy
            if not (each is sequence or takes_copy or request.is_plain):
                continue  # It will blend by itself.
            self._stop(each)
            each.allocation.awaits_blend = False
            if takes_copy:
                blending.copy_to(each)
            if not request.is_plain:
                self._context.cache.end_blend(each, max(blending.end, each.computed))
            if not each.has_started:
                each.report = request.report

    def _stop(self, sequence: Sequence) -> None:
        if blending := self._blendings.pop(sequence, None):
            blending.steps.close()
            request = self._requests[sequence]
            if request.current is blending:
                request.current = None

    def _cache_when_idle(self, sequence: Sequence, blend: Blend, resumed_at: int) -> None:
        for part in blend.parts:
            if not reused_positions(part, blend, resumed_at):
                self._queue_part(part_ids(part, sequence.tokens), sequence.salt)

    def _queue_part(self, ids: Ids, salt: str | None) -> None:
        key = salt, ids.tobytes()
        parts = self._idle_parts
        if self._idle_queue is None or key in parts or len(parts) == _MOST_IDLE_PARTS:
            return
        own = Sequence.background(Priority.IDLE_PREFILL, ids, salt, {})
        own.is_blending = True  # Only blends will use it, and they have no drafter's state.
        if self._context.cache.match_on_device(own).resume < own.length:
            parts.add(key)
            self._idle_queue.add(
                BackgroundTask(own, lambda *_: parts.remove(key), good_resume=own.length)
            )
