"""Replays a server's own log through that server's scheduler and pool, to the page."""

from dataclasses import replace

from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import Layout
from warmturn.cache.policies.named import make_policy
from warmturn.cache.report import Report, causes
from warmturn.engine.background import BackgroundTask
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.options import EngineOptions
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.sequence import Priority, Sequence
from warmturn.offload.codec import RecordCodec
from warmturn.offload.manager import OffloadManager
from warmturn.offload.tier import TierContext
from warmturn.offload.workers import Mailbox
from warmturn.plan.setup import CLAIRVOYANT, Case, Setup
from warmturn.plan.sizing import read_sizing
from warmturn.pool.pages import Geometry, PagePool
from warmturn.workload.trace import Trace, TraceEntry, TraceEvent

_MOST_BLOCKS = 1 << 24  # beyond these a page makes no difference, and their counts take memory


def as_served(setup: Setup, trace: Trace, model: str) -> tuple[Setup, Trace]:
    """If the trace is the log of a server of that model, counts bytes as that server did."""
    if not (server := trace.server):
        return setup, trace
    layout = read_sizing(model, server.kv_cache_dtype).layout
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
    return replace(setup, layout=logged, server=server), replace(trace, notes=(*trace.notes, note))


def can_serve(setup: Setup, case: Case) -> bool:
    is_plain = not (setup.is_closed_loop or any(case.sizes[1:]) or case.policy == CLAIRVOYANT)
    is_plain &= setup.replicas == 1
    return bool(
        setup.server and is_plain and case.sizes[0] // setup.server.block_bytes <= _MOST_BLOCKS
    )


class _NoMemory:
    def copy(self, *pages: object) -> None:
        pass

    zero = copy_tokens = copy


class Served:
    """One request runs at a time."""

    def __init__(self, setup: Setup, case: Case):
        server = setup.server
        assert server
        used = (server.block_bytes,) * server.recurrent_blocks
        geometry = Geometry(setup.layout, server.block_bytes, used)
        self._pool = PagePool(geometry, case.sizes[0] // server.block_bytes, _NoMemory())
        codec = RecordCodec(geometry, _NoMemory(), b"", "")  # type: ignore[arg-type]
        context = TierContext(Mailbox(), lambda: 0.0, lambda *_: None)
        offload = OffloadManager(
            [], self._pool, codec, context, setup.replay_tokens, setup.window_offload
        )
        self._cache = CacheManager(self._pool, make_policy(case.policy, is_strict=True), offload)
        options = EngineOptions(max_num_batched_tokens=server.step_tokens)
        self._scheduler = Scheduler(self._cache, offload, options)

    def _step(self, now_s: float) -> None:
        self._scheduler.admit(now_s)
        self._scheduler.advance(self._scheduler.schedule(now_s))

    def serve(self, entry: TraceEntry) -> Report:
        ids = entry.all_ids
        length = entry.prompt_tokens
        scheduler = self._scheduler
        sequence = Sequence(
            ids[:length], len(ids) + 1, entry.salt, entry.boundaries, entry.is_scored
        )
        if self._pool.geometry.request_bytes(len(ids)) > self._pool.capacity_bytes:
            return Report(
                {}, causes(0, length, 0, 0, 0, self._cache.match_on_device(sequence).known)
            )
        scheduler.add(sequence, entry.time_s)
        self._step(entry.time_s)
        while sequence.computed < len(ids) - entry.undone_ids:
            if not sequence.remaining:
                sequence.append(int(ids[sequence.length]))
                sequence.may_end_here = sequence.computed in entry.stop_points
            self._step(entry.time_s)
        scheduler.remove(sequence, entry.ending, entry.time_s + entry.served_s)
        assert sequence.report
        return sequence.report

    def apply_event(self, event: TraceEvent) -> int:
        """Returns how many tokens that took."""
        entry = event.entry
        line = TokenKeys(event.entry.all_ids, event.entry.salt)
        if event.kind == "idle":
            return self._work_ahead(entry)
        if event.kind == "reset":
            self._cache.reset(entry.time_s)
        elif event.kind == "retire":
            self._cache.retention.retire(line, event.after, entry.time_s)
        else:
            self._cache.retention.expect(line, event.return_in_s, entry.time_s)
        return 0

    def _work_ahead(self, entry: TraceEntry) -> int:
        """It gets as far as it did on the server."""
        queue = self._scheduler.background
        counters = self._scheduler.counters
        sequence = Sequence.background(
            Priority.IDLE_PREFILL, entry.all_ids, entry.salt, entry.boundaries
        )
        queue.add(task := BackgroundTask(sequence, lambda *_: None))
        before = counters["idle_prefill_tokens"]
        self._step(entry.time_s)
        while queue.tasks and sequence.computed < sequence.length - entry.undone_ids:
            self._step(entry.time_s + entry.served_s)
        if queue.tasks:
            queue.cancel(task, entry.time_s + entry.served_s)
        return counters["idle_prefill_tokens"] - before
