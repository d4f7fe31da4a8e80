"""The device tier for a plan of a server's own log, which is counted to the page.

Other traces say too little for that, so their device is a `SimulatedTier` like the tiers below it.
"""

from dataclasses import replace
from typing import Self

from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import Layout
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import Match
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.scheduler import BACKGROUND_STEP_TOKENS
from warmturn.engine.sequence import Priority, Sequence
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.offload.codec import RecordCodec
from warmturn.offload.lookup import ResumePlan
from warmturn.offload.manager import OffloadManager
from warmturn.offload.tier import TierContext
from warmturn.offload.workers import Mailbox
from warmturn.plan.setup import Setup
from warmturn.plan.sizing import planned_dtype, read_sizing
from warmturn.plan.tier import ResumeOption, SimulatedRequest
from warmturn.pool.pages import Geometry, PagePool
from warmturn.workload.trace import ServerGeometry, Trace, TraceEvent

_MOST_BLOCKS = 1 << 24  # Beyond these a page makes no difference, and to count them takes memory.


def with_server_geometry(setup: Setup, trace: Trace, model: str) -> tuple[Setup, Trace]:
    """If the trace is the log of a server of that model, counts bytes as that server did."""
    if not (server := trace.server):
        return setup, trace
    layout = read_sizing(model, planned_dtype(server.kv_cache_dtype)).layout
    logged = Layout(
        server.full_bytes_per_token,
        server.window_bytes_per_token,
        server.window,
        server.recurrent_bytes,
    )
    # The server keeps conv state in float32, so its recurrent state is up to twice as large.
    is_alike = layout.recurrent_bytes <= logged.recurrent_bytes <= 2 * layout.recurrent_bytes
    if not (is_alike and replace(layout, recurrent_bytes=logged.recurrent_bytes) == logged):
        return setup, trace
    note = f"State is counted as the log's server kept it, with {server.kv_cache_dtype} KV."
    setup = replace(setup, layout=logged, server=server, block_bytes=server.block_bytes)
    return setup, replace(trace, notes=(*trace.notes, note))


class PagedDevice:
    """The server's own `CacheManager`, over a pool that has no memory behind it.

    One request runs at a time, and all of it is computed as soon as it starts.
    """

    name = "device"

    def __init__(self, layout: Layout, server: ServerGeometry, blocks: int, policy: EvictionPolicy):
        recurrent_used = (server.block_bytes,) * server.recurrent_blocks
        geometry = Geometry(layout, server.block_bytes, recurrent_used)
        pool = PagePool(geometry, blocks, _NoMemory())
        codec = RecordCodec(geometry, _NoMemory(), b"", "")  # type: ignore[arg-type]
        context = TierContext(Mailbox(), lambda: 0.0, lambda *_: None)
        self._manager = CacheManager(pool, policy, OffloadManager([], pool, codec, context))
        self._step_tokens = server.step_tokens
        self._sequences: dict[SimulatedRequest, Sequence] = {}
        self.layout = layout
        self.cache = self._manager.prefix_cache

    @classmethod
    def for_setup(cls, setup: Setup, size_bytes: int, policy: EvictionPolicy) -> Self | None:
        """Returns None unless a server's log is replayed at its recorded times, without peers."""
        if not setup.server or setup.is_closed_loop or setup.has_peers:
            return None
        blocks = size_bytes // setup.server.block_bytes
        is_countable = blocks * setup.replicas <= _MOST_BLOCKS
        return cls(setup.layout, setup.server, blocks, policy) if is_countable else None

    def arrive(self, request: SimulatedRequest, now_s: float) -> None:
        entry = request.entry
        if request.is_request:
            max_length = max(entry.prompt_ids, len(request.ids)) + 1
            sequence = Sequence(
                request.prompt, max_length, entry.salt, entry.boundaries, entry.is_scored
            )
        else:
            sequence = Sequence.background(
                Priority.IDLE_PREFILL, request.prompt, entry.salt, entry.boundaries
            )
        self._sequences[request] = sequence
        self._manager.begin(sequence, now_s)

    def start(self, request: SimulatedRequest, match: Match, option: ResumeOption) -> bool:
        """Resumes and computes it. An idle prefill's `ids` are cut to what had room."""
        sequence = self._sequences[request]
        pool = self._manager.pool
        plan_type = _PlanWithLoad if option.loaded else ResumePlan
        plan = plan_type(match, option.position, replay_tokens=option.replay_tokens)
        fits = pool.geometry.request_bytes(len(request.ids)) <= pool.capacity_bytes
        if fits and self._manager.admit(sequence, plan):
            if plan.needs_load:
                sequence.load.advance(0.0)
                self._manager.finish_loads()
            self._compute(request, sequence)
        if not request.is_request:
            request.ids = request.ids[: sequence.computed]
        return True

    def finish(self, request: SimulatedRequest, now_s: float) -> None:
        ending = request.entry.ending if request.is_request else None
        self._manager.end(self._sequences.pop(request), ending, now_s)

    def apply_event(self, event: TraceEvent) -> None:
        entry = event.entry
        keys = TokenKeys(entry.all_ids, entry.salt)
        if event.kind == "reset":
            self._manager.reset(entry.time_s)
        elif event.kind == "retire":
            self._manager.retention.retire(keys, event.after, entry.time_s)
        else:
            self._manager.retention.expect(keys, event.return_in_s, entry.time_s)

    def _compute(self, request: SimulatedRequest, sequence: Sequence) -> None:
        """Takes the steps that the scheduler would take if this sequence were alone."""
        end = len(request.ids)
        step_tokens = self._step_tokens if request.is_request else BACKGROUND_STEP_TOKENS
        # An idle prefill that lacked room evicted what it could in its last try, as this one must.
        prefill_end = sequence.length if request.entry.lacked_room else min(end, sequence.length)
        while sequence.computed < prefill_end:
            if not self._step(sequence, min(sequence.runnable, step_tokens)):
                return
        stop_points = request.entry.stop_points
        while sequence.computed < end:
            run_end = min(end, self._end_of_decode_run(sequence.computed, stop_points))
            for token_id in request.ids[sequence.length : run_end].tolist():
                sequence.append(token_id)
            sequence.may_end_here = sequence.computed in stop_points
            if not self._step(sequence, 1):
                return
            if sequence.computed < run_end:
                sequence.computed = run_end - 1
                self._step(sequence, 1)

    def _step(self, sequence: Sequence, count: int) -> bool:
        """Computes up to `count` tokens. Returns False if there is no room for even one."""
        while count and not self._manager.allocate(sequence, count):
            count //= 2
        if count:
            self._manager.chunk(sequence, count)
            self._manager.advance(sequence, count)
        return count > 0

    def _end_of_decode_run(self, position: int, stop_points: tuple[int, ...]) -> int:
        """A run ends where decoding takes a page, leaves one, or may stop. Only its first and last
        steps change the cache, so the others are skipped."""
        next_page = position + PAGE_TOKENS - position % PAGE_TOKENS
        tail_start = self.layout.tail_start(position) if self.layout.window else position
        leaves_page = position + PAGE_TOKENS - tail_start % PAGE_TOKENS
        return min(next_page, leaves_page, *(at for at in stop_points if at > position))


class _PlanWithLoad(ResumePlan):
    """The simulated tiers have no records, so this plan's load has nothing to read."""

    needs_load = True


class _NoMemory:
    """Stands in for the device's memory, and copies nothing."""

    def copy(self, *pages: object) -> None:
        pass

    zero = copy_tokens = copy
