"""Work for when no request is in flight. It runs in small steps, and holds nothing meanwhile."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.draft_model import Shadows
from warmturn.kernels.step import Floats, KernelRunner
from warmturn.offload.lookup import ResumePlan

log = logging.getLogger(__name__)

STEP_TOKENS = 16  # a request that arrives waits for no more than these
MOST_PLANS, PLANS_BYTES = 64, 64 << 20  # each holds its conversation until it has been run


@dataclass(frozen=True)
class Chore:
    sequence: Sequence
    counter: str  # of its tokens
    # Hears the last logits, which may have no rows, or None if it was given up.
    done: Callable[[Floats | None], None]
    offloads: bool = True  # whether its state is kept: in lower tiers, and for a drafter
    least_resume: int = 0  # it is given up unless some tier can resume it here or later
    prepare: Callable[[], None] = lambda: None  # is called when it is about to take room


@dataclass
class _Plan:
    """Its chores are worked out on another thread, once its time has come."""

    make: Callable[[], list[Chore]]
    size_bytes: int
    chores: Future[list[Chore]] | None = None


class Idle:
    def __init__(
        self,
        residency: CacheManager,
        runner: KernelRunner,
        counters: Counter[str],
        step_tokens: int,
        clock: Callable[[], float],
        shadows: Shadows | None = None,
    ):
        self._residency, self._runner, self._counters = residency, runner, counters
        self._clock, self._step_tokens = clock, min(STEP_TOKENS, step_tokens)
        self._shadows = shadows
        self._plans: dict[Hashable, _Plan] = {}  # oldest first; they come before `_later`
        self._later: list[Chore] = []
        self._current: Chore | None = None
        self.is_held = False  # its last step found that it must wait for a lower tier
        self._planner = ThreadPoolExecutor(1, "warmturn planner")
        self.wake: Callable[[], object] = lambda: None  # when there is a step to take again

    def __len__(self) -> int:
        return len(self._plans) + len(self._later)

    @property
    def postponed(self) -> int:
        return len(self._later)

    def plan(self, key: Hashable, make: Callable[[], list[Chore]], size_bytes: int) -> None:
        """`size_bytes` is the memory that `make` holds. The oldest plans give way to it."""
        if size_bytes > PLANS_BYTES:
            return
        plans = self._plans
        plans[key] = _Plan(make, size_bytes)
        while len(plans) > MOST_PLANS or sum(p.size_bytes for p in plans.values()) > PLANS_BYTES:
            self.cancel(next(iter(plans)))

    def postpone(self, chore: Chore) -> None:
        """For what no conversation is waiting on."""
        self._later.append(chore)

    def cancel(self, key: Hashable) -> None:
        self.pause()
        self._plans.pop(key, None)

    def clear(self) -> None:
        self.pause()
        self._plans.clear()
        while self._later:
            self._later.pop().done(None)

    def pause(self, offloads: bool = False) -> None:
        """The cache keeps what has been done, and the chore goes on from there."""
        if self._current:
            self._residency.end(self._current.sequence, None, self._clock(), offloads)
            if self._shadows:
                self._shadows.end(self._current.sequence, None, self._clock(), offloads)
            self._current = None

    def step(self) -> bool:
        """False if there is nothing to do for now."""
        if self.is_held:
            self._residency.lower.poll()
        chores, self.is_held = self._later, False
        if self._plans:
            key, plan = next(iter(self._plans.items()))
            if plan.chores is None:
                plan.chores = self._planner.submit(plan.make)
                plan.chores.add_done_callback(lambda _: self.wake())
            if not plan.chores.done():
                return False
            if error := plan.chores.exception():  # it touched no state, and costs only time
                log.error("Idle work could not be planned", exc_info=error)
            chores = [] if error else plan.chores.result()
            if not chores:
                del self._plans[key]
                return True
        if not chores:
            return False
        over, logits = self._advance(chores[0])
        if over:
            self.pause(chores[0].offloads)
            chores.pop(0).done(logits)
        return not self.is_held

    def close(self) -> None:
        self._planner.shutdown()

    def _advance(self, chore: Chore) -> tuple[bool, Floats | None]:
        residency, sequence = self._residency, chore.sequence
        if self._current is not chore and not self._start(chore):
            return not self.is_held, None
        running = sequence.running
        assert running
        if running.load and not residency.land(sequence):
            self.pause()  # the next step looks for it again, in the tiers that are left
            return False, None
        if shadows := chore.offloads and self._shadows:
            shadows.escort([sequence], self._clock())
        if running.is_waiting:
            self.is_held = True
            return False, None
        count = min(self._step_tokens, sequence.remaining)
        while not residency.reserve(sequence, count):
            if not (count := count // 2):
                return True, None
        logits, _ = self._runner.run([chunk := residency.chunk(sequence, count)])
        residency.advance(sequence, count)
        if shadows:
            shadows.follow([(sequence, chunk)])
        self._counters[chore.counter] += count
        return not sequence.remaining, logits

    def _start(self, chore: Chore) -> bool:
        """False if it is given up, or is held."""
        residency, sequence, lower = self._residency, chore.sequence, self._residency.lower
        self.pause()
        match = residency.lookup(sequence)
        plan: ResumePlan | None = ResumePlan(match, match.resume)
        if match.resume < chore.least_resume:
            is_waiting = lower.fetcher.is_waiting(sequence)
            plan = None if is_waiting else lower.fetcher.plan(sequence, match)
        # Pages that are being copied out cannot be freed, so others would be evicted instead.
        if not plan or (lower.is_pinning and not residency.is_roomy(sequence)):
            self.is_held = True
            return False
        if plan.replay_tokens or not chore.least_resume <= plan.position < sequence.length:
            return False
        chore.prepare()
        residency.begin(sequence, self._clock())
        self._current = chore
        return residency.admit(sequence, replace(plan, match=residency.lookup(sequence)))
