"""Prometheus metrics. One has vLLM's name where it has vLLM's meaning."""

import copy
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest

from warmturn.observe.reasons import CAUSES
from warmturn.observe.tally import Tally
from warmturn.observe.turn import TurnRecord

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS_S = [step * 10**power / 1000 for power in range(6) for step in (1, 1.5, 2, 3, 5, 7.5)]
_COUNTERS = {
    "prefill_tokens": "Tokens prefilled for requests, those after a pre-emption included.",
    "recomputed_after_preemption": "Tokens computed again after a pre-emption.",
    "rebuilt_tokens": "Tokens replayed to rebuild windows.",
    "idle_prefill_tokens": "Tokens prefilled in idle time, for turns yet to come.",
    "prefetched_tokens": "Tokens loaded from lower tiers, for turns yet to come.",
    "held_back_requests": "Cold requests that waited while the pool thrashed.",
    "peer_lent_bytes": "Bytes of state lent to other replicas, for their requests.",
    "peer_spilled_bytes": "Bytes of state sent to other replicas to keep.",
    "peer_adopted_tokens": "Tokens of the histories that were kept for other replicas.",
    "audit_tokens": "Tokens recomputed to check hits.",
    "audits": "Hits that were recomputed and compared.",
    "audit_mismatches": "Audits that found wrong state.",
    "audits_skipped": "Hits that were drawn for an audit and never compared.",
    "draft_prefill_tokens": "Prompt tokens that the drafter computed.",
    "head_rebuild_tokens": "Tokens that the model ran again in idle time, for a drafter's head.",
    "draft_moved_bytes": "Bytes of the drafter's state loaded from lower tiers.",
    "retries": "Requests that the router sent again, before their first byte.",
    "unexplained_turns": "Turns that the router was too busy to record.",
}
_IN_VLLM = {
    "preemptions": ("num_preemptions", "Sequences set aside for room."),
    "drafts": ("spec_decode_num_drafts", "Drafts that were checked."),
    "drafted_tokens": ("spec_decode_num_draft_tokens", "Their tokens."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Those of them that saved a step."),
}

Samples = Iterable[tuple[dict[str, str], float]]


@dataclass(frozen=True)
class MetricFamily:
    """One counter or gauge, with a sample for each set of labels."""

    kind: Literal["counter", "gauge"]
    name: str
    meaning: str
    samples: Samples

    def to_metric(self) -> Metric:
        """The same, as Prometheus's library holds it."""
        metric = Metric(self.name, self.meaning, self.kind)
        name = self.name + ("_total" if self.kind == "counter" else "")
        for labels, value in self.samples:
            metric.add_sample(name, labels, value)
        return metric


class Scrape:
    """One body of `/metrics`, which may tell of several models."""

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}

    def add(self, model_name: str, metrics: Iterable[Metric]) -> None:
        """Adds metrics, and labels each of their series with the model."""
        for metric in metrics:
            empty = Metric(metric.name, metric.documentation, metric.type)
            merged = self._metrics.setdefault(metric.name, empty)
            for name, labels, value, *_ in metric.samples:
                merged.add_sample(name, {"model_name": model_name} | labels, value)

    def collect(self) -> Iterable[Metric]:
        """The metrics that have been added, as Prometheus's library asks for them."""
        return self._metrics.values()

    def render(self) -> bytes:
        """The body, in Prometheus's text format."""
        return generate_latest(self)


class Metrics:
    """Accumulates one model's turns."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._lock = threading.Lock()
        self._tally = Tally()
        self._outcomes = Counter(stop=0, length=0, abort=0, error=0)
        self._queue = self._histogram("request_queue_time", "From arrival to the first step.")
        self._first_token = self._histogram("time_to_first_token", "From arrival to a token.")
        self._gap = self._histogram("inter_token_latency", "Between two tokens of one reply.")
        self._total = self._histogram("e2e_request_latency", "From arrival to the end.")

    def record(self, turn: TurnRecord) -> None:
        with self._lock:
            self._tally.add(turn)
            self._outcomes[turn.outcome] += 1
        if turn.queue_s is not None:
            self._queue.observe(turn.queue_s)
        self._total.observe(turn.total_s)
        if turn.first_token_s is not None:
            self._first_token.observe(turn.first_token_s)

    def token_gap(self, gap_s: float) -> None:
        self._gap.observe(gap_s)

    def collect(self, status: Mapping[str, Any]) -> list[Metric]:
        """The model's metrics, without the process's or any label that names the model."""
        with self._lock:
            tally = copy.deepcopy(self._tally)
            outcomes = self._outcomes.copy()
        families = [
            _counter("vllm:request_success", "Requests ended.", _by("finished_reason", outcomes)),
            *of_reuse(tally, status["tiers"]),
            *_of_tokens(tally),
            *of_tiers(status["tiers"]),
            *_of_engine(status),
        ]
        return [*map(MetricFamily.to_metric, families), *self._registry.collect()]

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name = f"vllm:{name}_seconds"
        return Histogram(name, meaning, registry=self._registry, buckets=_BUCKETS_S)


def of_reuse(tally: Tally, tiers: Iterable[str]) -> Iterator[MetricFamily]:
    # A series starts at 0, since `rate` misses a rise that comes with the first sample.
    by_tier = _by("tier", dict.fromkeys(tiers, 0) | tally.reused)
    by_cause = _by("cause", dict.fromkeys(CAUSES, 0) | tally.computed)
    rate = [] if tally.cross_turn_hit_rate is None else _one(tally.cross_turn_hit_rate)
    reusable = _one(tally.reusable_tokens)
    yield _gauge("warmturn:cross_turn_hit_rate", "Reused over reusable tokens, so far.", rate)
    yield _counter("warmturn:reused_tokens", "Prompt tokens reused.", by_tier)
    yield _counter("warmturn:reusable_tokens", "What an infinite cache would reuse.", reusable)
    yield _counter("warmturn:computed_tokens", "Prompt tokens computed.", by_cause)


def _of_tokens(tally: Tally) -> Iterator[MetricFamily]:
    prompt = _one(tally.prompt_tokens)
    device = _one(tally.reused["device"])
    rewritten = _one(tally.rewritten_tokens)
    yield _counter("warmturn:rewritten_tokens", "New tokens that repeat a reply.", rewritten)
    yield _counter("vllm:prompt_tokens", "Prompt tokens, reused or computed.", prompt)
    yield _counter("vllm:prompt_tokens_cached", "Reused from any tier.", _one(tally.reused.total()))
    yield _counter("vllm:prefix_cache_queries", "Prompt tokens looked up.", prompt)
    yield _counter("vllm:prefix_cache_hits", "Prompt tokens reused from the device.", device)
    yield _counter("vllm:generation_tokens", "Tokens in replies.", _one(tally.output_tokens))


def of_tiers(tiers: Mapping[str, Any]) -> Iterator[MetricFamily]:
    def by_tier(key: str) -> Samples:
        return _by("tier", {name: tier[key] for name, tier in tiers.items() if key in tier})

    def by_class(key: str) -> Samples:
        return [
            ({"tier": name, "class": state_class}, size_bytes)
            for name, tier in tiers.items()
            for state_class, size_bytes in tier.get(f"{key}_by_class", {}).items()
        ]

    yield _gauge("warmturn:capacity_bytes", "What a tier can hold.", by_tier("capacity_bytes"))
    yield _gauge("warmturn:used_bytes", "What a tier holds.", by_class("used_bytes"))
    yield _gauge("warmturn:pinned_bytes", "What running requests use.", by_tier("pinned_bytes"))
    yield _counter("warmturn:moved_bytes", "Bytes of state copied.", by_class("moved_bytes"))
    yield _counter("warmturn:stored_bytes", "Bytes of state written.", by_class("stored_bytes"))
    yield _counter("warmturn:loaded_bytes", "Bytes of state read.", by_class("loaded_bytes"))
    yield _counter("warmturn:load_seconds", "Time that loads took.", by_tier("load_s"))
    yield _gauge("warmturn:tier_up", "Whether a lower tier answers.", by_tier("up"))
    faults = _faults(tiers)
    yield _counter("warmturn:tier_faults", "Faults, none of which changes an answer.", faults)
    if device := tiers.get("device"):
        share = _one(device["pinned_bytes"] / device["capacity_bytes"])
        yield _gauge("vllm:kv_cache_usage_perc", "The pinned share of the pool, 0 to 1.", share)


def _of_engine(status: Mapping[str, Any]) -> Iterator[MetricFamily]:
    yield _gauge("vllm:num_requests_running", "Sequences in the batch.", _one(status["running"]))
    yield _gauge("vllm:num_requests_waiting", "Sequences in the queue.", _one(status["waiting"]))
    for name, count in status["counters"].items():
        if name in _IN_VLLM:
            yield _counter(f"vllm:{_IN_VLLM[name][0]}", _IN_VLLM[name][1], _one(count))
        else:
            meaning = _COUNTERS.get(name, "A counter of GET /cache.")
            yield _counter(f"warmturn:{name}", meaning, _one(count))
    if ranks := status.get("ranks"):
        calls = _one(ranks["collectives"])
        sent = _by("kind", {each: ranks[f"{each}_bytes"] for each in ("activation", "layer_split")})
        yield _counter("warmturn:rank_collectives", "Collectives among the ranks.", calls)
        yield _counter("warmturn:rank_sent_bytes", "Bytes that they carried between ranks.", sent)
    if speculation := status.get("speculation"):
        saved = _one(speculation["saved_s"])
        yield _gauge("warmturn:speculation_saved_seconds", "An estimate, net of all costs.", saved)
        used = _by(
            "tier",
            {n: t["used_bytes"] for n, t in speculation["tiers"].items() if "used_bytes" in t},
        )
        yield _gauge("warmturn:draft_used_bytes", "What a tier holds for the drafter.", used)
        faults = _faults(speculation["tiers"])
        yield _counter("warmturn:draft_tier_faults", "Faults of the drafter's tiers.", faults)


def _faults(tiers: Mapping[str, Any]) -> Samples:
    return [
        ({"tier": name, "kind": kind}, count)
        for name, tier in tiers.items()
        for kind, count in tier.get("faults", {}).items()
    ]


def of_replica(replica: Mapping[str, Any]) -> Iterator[MetricFamily]:
    """A router's metrics of one replica, from its entry in `/replicas`."""

    def by_replica(key: str) -> Samples:
        return _by("replica", {replica["url"]: replica[key]})

    up = _by("replica", {replica["url"]: replica["state"] == "up"})
    yield _gauge("warmturn:replica_up", "Whether a replica takes requests.", up)
    yield _gauge("warmturn:replica_in_flight", "Requests there now.", by_replica("in_flight"))
    yield _gauge("warmturn:replica_index_keys", "Keys known of it.", by_replica("index_keys"))
    yield _counter("warmturn:replica_requests", "Prompts sent there.", by_replica("requests"))
    yield _counter("warmturn:replica_prompt_tokens", "Their tokens.", by_replica("prompt_tokens"))
    yield _counter("warmturn:replica_resyncs", "Gaps in its events.", by_replica("resyncs"))


def _counter(name: str, meaning: str, samples: Samples) -> MetricFamily:
    return MetricFamily("counter", name, meaning, samples)


def _gauge(name: str, meaning: str, samples: Samples) -> MetricFamily:
    return MetricFamily("gauge", name, meaning, samples)


def _one(value: float) -> Samples:
    return [({}, value)]


def _by(label: str, values: Mapping[str, float]) -> Samples:
    return [({label: key}, value) for key, value in values.items()]
