"""Adds up a replay, past its warm-up."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from warmturn.cache.layout import StateClass
from warmturn.cache.report import Report
from warmturn.plan.fleet import Fleet
from warmturn.plan.least_size import request_bytes
from warmturn.plan.setup import PEER, Case, Setup
from warmturn.workload.trace import TraceEntry

_REQUESTS_PER_PROGRESS = 32


@dataclass
class RunTotals:
    """What one replay of a trace adds up to."""

    case: Case
    replicas: int = 1
    requests: int = 0
    oversized_requests: int = 0  # A server with this device cache could not run these.
    prompt_tokens: int = 0
    busiest_tokens: int = 0  # The most prompt tokens that went to one replica.
    reused: Counter[str] = field(default_factory=Counter)  # tokens by tier
    computed: Counter[str] = field(default_factory=Counter)  # tokens by cause
    rebuilt_tokens: int = 0
    prefill_work: float = 0.0  # of the requests, in tokens at the start of a prompt
    held_back_requests: int = 0
    prefetched_tokens: int = 0
    idle_tokens: int = 0  # Those of the idle prefills in a server's log.
    # Of the lower tiers and the peers, by tier and class:
    loaded_bytes: Counter[tuple[str, StateClass]] = field(default_factory=Counter)
    stored_bytes: Counter[tuple[str, StateClass]] = field(default_factory=Counter)
    span_s: float = 0.0  # from the first request that counts to the last
    first_token_s: list[float] = field(default_factory=list)  # of each, in a closed loop

    def first_token_percentile_s(self, percent: float) -> float:
        ordered = sorted(self.first_token_s)
        return round(ordered[math.ceil(len(ordered) * percent / 100) - 1], 6)


def request_work(setup: Setup, entry: TraceEntry, report: Report) -> float:
    """The work of a request's prefill, which runs from where any rebuilt window begins."""
    start = report.cached_tokens - report.rebuilt_tokens
    return setup.speeds.prefill_work(start, entry.prompt_tokens)


class RunCounter:
    """Adds each replayed request to a `RunTotals`, once the warm-up is over."""

    def __init__(
        self,
        setup: Setup,
        case: Case,
        fleet: Fleet,
        requests: int,
        progress: Callable[[int], object],
    ):
        self._fleet = fleet
        self._progress = progress
        self._setup = setup
        self._run = RunTotals(case, setup.replicas)
        self._seen = 0
        self._warmup = int(requests * setup.warmup)
        self._stored_before: Counter[tuple[str, StateClass]] = Counter()
        self._started_s = 0.0
        self.ended_s = 0.0
        self._loads: Counter[object] = Counter()

    def add(
        self,
        entry: TraceEntry,
        report: Report,
        loaded: Mapping[tuple[str, StateClass], int],
        now_s: float,
        replica: object = None,
        first_token_s: float | None = None,
        was_held_back: bool = False,
    ) -> None:
        run = self._run
        self.ended_s = now_s
        if self._seen == self._warmup:
            self._stored_before = self._stored()
            self._started_s = now_s
        self._seen += 1
        if self._seen % _REQUESTS_PER_PROGRESS == 0:
            self._progress(_REQUESTS_PER_PROGRESS)
        if self._seen <= self._warmup:
            return
        run.requests += 1
        run.oversized_requests += request_bytes(self._setup, entry) > run.case.sizes[0]
        run.prompt_tokens += entry.prompt_tokens
        self._loads[replica] += entry.prompt_tokens
        run.reused.update(report.reused)
        run.computed.update(report.computed)
        run.rebuilt_tokens += report.rebuilt_tokens
        run.prefill_work += request_work(self._setup, entry, report)
        run.held_back_requests += was_held_back
        run.loaded_bytes.update(loaded)
        if first_token_s is not None:
            run.first_token_s.append(first_token_s)

    def add_idle(self, tokens: int) -> None:
        self._run.idle_tokens += tokens * (self._seen >= self._warmup)

    def add_prefetch(self, tokens: int, loaded: Mapping[tuple[str, StateClass], int]) -> None:
        if self._seen > self._warmup:
            self._run.prefetched_tokens += tokens
            self._run.loaded_bytes.update(loaded)

    def result(self) -> RunTotals:
        self._progress(self._seen % _REQUESTS_PER_PROGRESS)
        self._run.stored_bytes = self._stored() - self._stored_before
        self._run.span_s = self.ended_s - self._started_s
        self._run.busiest_tokens = max(self._loads.values(), default=0)
        return self._run

    def _stored(self) -> Counter[tuple[str, StateClass]]:
        stored = Counter({(PEER, c): size for c, size in self._fleet.spilled_bytes.items()})
        for tier in (tier for replica in self._fleet.replicas for tier in replica.offload_tiers):
            stored.update({(tier.name, c): size for c, size in tier.written_bytes.items()})
        return stored
