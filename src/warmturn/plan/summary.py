"""What a plan found. `--json` prints it as it is, and the tables and the page are made from it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from warmturn.cache.layout import StateClass
from warmturn.plan.replica_search import PERCENTILE, ReplicaSearch
from warmturn.plan.search import INFINITE_BYTES, SizeSearch, hit_rate
from warmturn.plan.setup import CLAIRVOYANT, PEER, TIERS, Setup, Speeds
from warmturn.plan.sizing import Sizing
from warmturn.plan.sweep import SweepResult
from warmturn.plan.totals import RunTotals
from warmturn.plan.units import size_text
from warmturn.workload.trace import Trace

_DAY_S = 86400
_PERCENTILES = {"p50": 50, "p95": 95, "max": 100}


@dataclass(frozen=True)
class PlanInputs:
    """The model, the trace and the options that a plan was made from."""

    model: str
    sizing: Sizing
    kv_cache_dtype: str
    tensor_parallel_size: int
    path: Path | None
    trace: Trace
    setup: Setup


@dataclass(frozen=True)
class ModelSummary:
    """The JSON's `model`: its name and the size of its state."""

    name: str
    model_type: str
    full_bytes_per_token: int
    window_bytes_per_token: int
    window: int | None
    recurrent_bytes: int
    kv_cache_dtype: str
    tensor_parallel_size: int


@dataclass(frozen=True)
class TraceSummary:
    """The JSON's `trace`: what was replayed, warm-up included."""

    path: str | None
    format: str
    requests: int
    conversations: int | None
    prompt_tokens: int
    span_s: float


@dataclass(frozen=True)
class ReplaySummary:
    """The JSON's `settings`: how the trace was replayed."""

    replay: str
    warmup: float
    window_offload: str
    block_tokens: int
    replicas: int
    routing: str | None


@dataclass(frozen=True)
class RunSummary:
    """One of the JSON's `runs`: the results of a policy at one size of each tier."""

    policy: str
    device_cache_bytes: int
    host_cache_bytes: int
    disk_cache_bytes: int
    replicas: int
    requests: int
    oversized_requests: int
    prompt_tokens: int
    hit_rate: float
    reused: dict[str, int]
    computed: dict[str, int]
    rebuilt_tokens: int
    idle_tokens: int
    prefetched_tokens: int
    held_back_requests: int
    moved_bytes: dict[str, int]
    loaded_bytes: dict[str, dict[str, int]]
    stored_bytes: dict[str, dict[str, int]]
    prefill_work: int  # in tokens at the start of a prompt
    prefill_s: float
    transfer_s: float
    span_s: float
    disk_write_bytes_per_day: int | None
    peer_bytes_per_s: int | None  # lent and spilled, over all the replicas
    turns_per_s: float | None
    ttft_s: dict[str, float] | None
    busiest_over_mean: float  # of the replicas' prompt tokens

    @property
    def sizes(self) -> dict[str, int]:
        sizes = self.device_cache_bytes, self.host_cache_bytes, self.disk_cache_bytes
        return dict(zip(TIERS, sizes, strict=True))

    @property
    def prefill_tokens(self) -> int:
        return sum(self.computed.values()) + self.rebuilt_tokens + self.idle_tokens


@dataclass(frozen=True)
class TargetSummary:
    """One of the JSON's `targets`: the smallest size at which a policy reaches a hit rate."""

    policy: str
    target_hit_rate: float
    tier: str
    size_bytes: int | None  # None if no size reaches it
    hit_rate: float  # at that size, or else with no limit
    beside: dict[str, int]  # the sizes of the other tiers that there are


@dataclass(frozen=True)
class FleetSummary:
    """One of the JSON's `fleets`: the fewest replicas with these tiers that meet the target."""

    policy: str
    target_ttft_s: float
    sizes: dict[str, int]  # of the tiers that each replica has
    replicas: int | None  # None if the most that were tried miss it
    ttft_p95_s: float  # with those replicas, or else with the most
    max_replicas: int


@dataclass(frozen=True)
class PlanSummary:
    """All that a plan found, in the shape of its JSON."""

    model: ModelSummary
    trace: TraceSummary
    settings: ReplaySummary
    speeds: Speeds
    runs: list[RunSummary]
    targets: list[TargetSummary]
    fleets: list[FleetSummary]
    least_device_cache_bytes: int
    notes: list[str]


def summarise(inputs: PlanInputs, found: SweepResult) -> PlanSummary:
    setup = inputs.setup
    layout = inputs.setup.layout
    entries = inputs.trace.entries
    return PlanSummary(
        ModelSummary(
            inputs.model,
            inputs.sizing.model_type,
            layout.full_bytes_per_token,
            layout.window_bytes_per_token,
            layout.window,
            layout.recurrent_bytes,
            inputs.kv_cache_dtype,
            inputs.tensor_parallel_size,
        ),
        TraceSummary(
            str(inputs.path) if inputs.path else None,
            inputs.trace.format,
            len(entries),
            len({entry.conversation for entry in entries} - {None}) or None,
            sum(entry.prompt_tokens for entry in entries),
            round(entries[-1].time_s - entries[0].time_s, 6),
        ),
        ReplaySummary(
            "closed-loop" if setup.is_closed_loop else "recorded",
            setup.warmup,
            setup.window_offload,
            setup.block_tokens,
            setup.replicas,
            setup.routing if setup.replicas > 1 or found.fleets else None,
        ),
        setup.speeds,
        [_result(run, setup) for run in found.runs],
        [_target(search, run) for search, run in found.answers.items()],
        sorted(
            (_fleet(search, run) for search, run in found.fleets.items()),
            key=lambda fleet: fleet.replicas or math.inf,
        ),
        found.least_device_bytes,
        list(_notes(inputs, found)),
    )


def _result(run: RunTotals, setup: Setup) -> RunSummary:
    speeds = setup.speeds
    sizes = dict(zip(TIERS, run.case.sizes, strict=True))
    lower = [tier for tier in TIERS[1:] if sizes[tier]]
    lower += [PEER] if setup.peer_cache and run.replicas > 1 else []
    loaded = {tier: _by_class(run.loaded_bytes, tier) for tier in lower}
    stored = {tier: _by_class(run.stored_bytes, tier) for tier in lower}
    transfer_s = math.fsum(
        sum(way[tier].values()) / speeds.bytes_per_s[tier]
        for way in (loaded, stored)
        for tier in lower
    )
    work = run.prefill_work + run.idle_tokens
    written_bytes = sum(stored.get("disk", {}).values())
    peer_bytes = sum(sum(way.get(PEER, {}).values()) for way in (loaded, stored))
    waits_s = run.first_token_s
    return RunSummary(
        run.case.policy,
        *run.case.sizes,
        replicas=run.replicas,
        requests=run.requests,
        oversized_requests=run.oversized_requests,
        prompt_tokens=run.prompt_tokens,
        hit_rate=hit_rate(run),
        reused={tier: run.reused[tier] for tier in ("device", *lower)},
        computed=dict(run.computed),
        rebuilt_tokens=run.rebuilt_tokens,
        idle_tokens=run.idle_tokens,
        prefetched_tokens=run.prefetched_tokens,
        held_back_requests=run.held_back_requests,
        moved_bytes=_by_class(run.loaded_bytes, *lower),
        loaded_bytes=loaded,
        stored_bytes=stored,
        prefill_work=round(work),
        prefill_s=round(work / speeds.prefill_tokens_per_s, 6),
        transfer_s=round(transfer_s, 6),
        span_s=(span_s := round(run.span_s, 6)),
        disk_write_bytes_per_day=round(written_bytes * _DAY_S / span_s) if span_s else None,
        peer_bytes_per_s=round(peer_bytes / span_s) if span_s else None,
        turns_per_s=round(run.requests / span_s, 6) if waits_s and span_s else None,
        ttft_s=_percentiles(run) if waits_s else None,
        busiest_over_mean=round(run.busiest_tokens * run.replicas / max(1, run.prompt_tokens), 6),
    )


def _by_class(counts: Counter[tuple[str, StateClass]], *tiers: str) -> dict[str, int]:
    totals = {each.value: sum(counts[tier, each] for tier in tiers) for each in StateClass}
    return {name: size_bytes for name, size_bytes in totals.items() if size_bytes}


def _percentiles(run: RunTotals) -> dict[str, float]:
    return {name: run.first_token_percentile_s(share) for name, share in _PERCENTILES.items()}


def _target(search: SizeSearch, run: RunTotals) -> TargetSummary:
    sizes = dict(zip(TIERS, run.case.sizes, strict=True))
    size_bytes = sizes.pop(search.tier)
    return TargetSummary(
        run.case.policy,
        search.hit_rate,
        search.tier,
        None if size_bytes == INFINITE_BYTES else size_bytes,
        hit_rate(run),
        {tier: size for tier, size in sizes.items() if size},
    )


def _fleet(search: ReplicaSearch, run: RunTotals) -> FleetSummary:
    return FleetSummary(
        run.case.policy,
        search.ttft_s,
        {tier: size for tier, size in zip(TIERS, run.case.sizes, strict=True) if size},
        run.replicas if search.is_met(run) else None,
        run.first_token_percentile_s(PERCENTILE),
        search.most_replicas,
    )


def _notes(inputs: PlanInputs, found: SweepResult) -> Iterator[str]:
    yield "Every figure is simulated. Times follow from the stated speeds, which are not measured."
    if any(run.case.policy == CLAIRVOYANT for run in found.runs):
        yield (
            "clairvoyant is not a bound. It evicts what is needed last at the recorded times, "
            "whatever its size, so another policy can beat it."
        )
    if (depth := inputs.setup.speeds.prefill_doubling_tokens) is None:
        yield "Prefill takes as long for every token. --prefill-doubling says how it slows."
    elif depth == inputs.sizing.doubling_tokens:
        yield "How prefill slows with depth is estimated from the config. See --prefill-doubling."
    yield from inputs.sizing.notes
    yield from inputs.trace.notes
    if (ranks := inputs.tensor_parallel_size) > 1:
        yield f"Sizes and speeds are totals over all {ranks} ranks."
    if found.fleets:
        yield "Sizes and speeds are those of each replica."
    elif (replicas := inputs.setup.replicas) > 1:
        yield f"Sizes and speeds are those of each of the {replicas:,} replicas."
    block = inputs.setup.block_tokens
    per_id = inputs.trace.tokens_per_id
    if block % per_id and per_id % block:
        yield (
            f"Blocks of {block:,} tokens do not line up with the trace's, of {per_id:,}, so each "
            "resume point is rounded down to one of those."
        )
    context = inputs.sizing.max_positions or math.inf
    if too_long := sum(entry.prompt_tokens > context for entry in inputs.trace.entries):
        yield (
            f"Prompts longer than the model's context of {context:,} tokens are replayed all the "
            f"same: {too_long:,} of them."
        )
    least = size_text(found.least_device_bytes)
    oversized = {run.case.sizes[0]: run.oversized_requests for run in found.runs}
    if counts := [f"{count:,} at {size_text(size)}" for size, count in oversized.items() if count]:
        yield (
            f"A server needs a device cache of {least} for the longest request. With less it would "
            f"refuse or cut short some that are counted here: {', '.join(counts)}."
        )
    if any(run.case.sizes[0] == search.least_bytes for search, run in found.answers.items()):
        yield f"No target is below {least}, which a server needs for the longest request."
