"""A summary in words and tables, as both the terminal and the page show it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from warmturn.plan.setup import PEER, TIERS
from warmturn.plan.summary import FleetSummary, ModelSummary, PlanSummary, RunSummary, TargetSummary
from warmturn.plan.units import count_text, size_text, time_text

Columns = dict[str, list[str]]  # under each heading, a cell for each run

_UNKNOWN = "-"
_WAITS = {"p50": "Median", "p95": "p95", "max": "Worst"}
HIT_RATE = (
    "Reused tokens over all prompt tokens. New tokens count as misses, so even an infinite cache "
    "stays below 100%. The cross-turn hit rate, which the dashboard and bench also show, leaves "
    "them out."
)
CAUSES = {
    "new": "New",
    "evicted": "Evicted",
    "other_replica": "Other replica",
    "no_checkpoint": "No checkpoint",
    "cheaper_than_loading": "Cheaper than loading",
    "last_token": "Last token",
    "prompt_logprobs": "Prompt log-probabilities",
    "rebuilt": "Window rebuilt",
    "idle": "In idle time",
}


@dataclass(frozen=True)
class RunTable:
    """A table with a row for each run."""

    title: str
    keys: Columns  # that tell the runs apart. The policy is the last
    values: Columns


def facts(summary: PlanSummary) -> dict[str, str]:
    """The lines above the tables, which say what was replayed and how."""
    model = summary.model
    trace = summary.trace
    settings = summary.settings
    speeds = summary.speeds
    is_closed_loop = settings.replay == "closed-loop"
    first = summary.runs[0]
    parts: dict[str, list[str | int | float | None]] = {
        "Model": [
            f"{printable(model.name)} ({model.model_type})",
            model.kv_cache_dtype != "auto" and f"KV in {model.kv_cache_dtype}",
            model.tensor_parallel_size > 1 and f"over {model.tensor_parallel_size} ranks",
        ],
        "State": [*_state(model)],
        "Trace": [
            f"{printable(trace.path)} ({trace.format})" if trace.path else trace.format,
            counted(trace.requests, "request"),
            trace.conversations and counted(trace.conversations, "conversation"),
            time_text(trace.span_s),
        ],
        "Replay": [
            "in a closed loop" if is_closed_loop else "at the trace's times",
            f"{count_text(first.prompt_tokens)} prompt tokens counted",
            settings.warmup and f"after a warm-up of {_percent(settings.warmup)}",
            settings.block_tokens > 1 and f"in blocks of {settings.block_tokens:,} tokens",
            settings.replicas > 1 and not summary.fleets and f"on {settings.replicas:,} replicas",
            settings.routing and f"routed by {settings.routing}",
            model.window and f"window offload {settings.window_offload}",
        ],
        "Stated speeds": [
            f"prefill {speeds.prefill_tokens_per_s:,.12g} tokens/s",
            (depth := speeds.prefill_doubling_tokens) and f"half that at token {depth:,}",
            is_closed_loop and f"decode {speeds.decode_tokens_per_s:,.12g} tokens/s",
            *(f"{tier} {speeds.bytes_per_s[tier] / 1e9:.3g} GB/s" for tier in _used(summary.runs)),
        ],
    }
    return {name: ", ".join(str(part) for part in each if part) for name, each in parts.items()}


def _state(model: ModelSummary) -> Iterator[str]:
    if model.full_bytes_per_token:
        yield f"full {size_text(model.full_bytes_per_token)} a token"
    if model.window:
        yield f"window {size_text(model.window_bytes_per_token)} a token for {model.window:,}"
    if model.recurrent_bytes:
        yield f"recurrent {size_text(model.recurrent_bytes)} a checkpoint"


def question(target: TargetSummary) -> str:
    """The heading of the targets. `answer` gives each policy's line below it."""
    return f"The smallest {target.tier} cache for a hit rate of {_percent(target.target_hit_rate)}"


def answer(target: TargetSummary) -> str:
    beside = f", beside {sizes_text(target.beside)}" if target.beside else ""
    if target.size_bytes is None:
        return f"out of reach: an infinite {target.tier} cache gives {target.hit_rate:.2%}{beside}"
    if not target.size_bytes:
        return (
            f"{sizes_text(target.beside)} gives {target.hit_rate:.2%} with no {target.tier} cache"
        )
    return f"{sizes_text({target.tier: target.size_bytes})} gives {target.hit_rate:.2%}{beside}"


def fleet_question(fleet: FleetSummary) -> str:
    """The heading of the fleets. `fleet_answer` gives each one's line below it."""
    return f"The fewest replicas for a p95 time to first token of {time_text(fleet.target_ttft_s)}"


def fleet_answer(fleet: FleetSummary) -> str:
    replicas = counted(fleet.replicas or fleet.max_replicas, "replica")
    text = f"{replicas} with {sizes_text(fleet.sizes)}: {time_text(fleet.ttft_p95_s)}"
    return text if fleet.replicas else f"out of reach of {text}"


def tables(summary: PlanSummary) -> Iterator[RunTable]:
    runs = summary.runs
    lower = _lower(summary.runs)
    keys = {t.title(): [tier_size_text(run.sizes[t]) for run in runs] for t in ("device", *lower)}
    if summary.fleets:
        keys["Replicas"] = [f"{run.replicas:,}" for run in runs]
    keys["Policy"] = [printable(run.policy) for run in runs]
    work = {"Hit rate": [f"{run.hit_rate:.1%}" for run in runs]}
    for cause in causes(runs):
        work[CAUSES[cause]] = [count_text(by_cause(run)[cause]) for run in runs]
    if summary.speeds.prefill_doubling_tokens:
        work["Prefill work"] = [count_text(run.prefill_work) for run in runs]
    work["Prefill time"] = [time_text(run.prefill_s) for run in runs]
    if any(run.replicas > 1 for run in runs):
        work["Busiest over mean"] = [f"{run.busiest_over_mean:.2f}" for run in runs]
    yield RunTable("Hit rate, and recomputed tokens by cause", keys, work)
    if _used(runs):
        yield RunTable(
            f"Traffic {'of the lower tiers' if lower else 'between replicas'}", keys, _traffic(runs)
        )
    if summary.settings.replay == "closed-loop":
        pace = {"Turns/s": [count_text(r.turns_per_s) if r.turns_per_s else _UNKNOWN for r in runs]}
        for name, heading in _WAITS.items():
            pace[heading] = [time_text(r.ttft_s[name]) if r.ttft_s else _UNKNOWN for r in runs]
        if any(run.held_back_requests for run in runs):
            pace["Held back"] = [count_text(run.held_back_requests) for run in runs]
        if any(run.prefetched_tokens for run in runs):
            pace["Prefetched tokens"] = [count_text(run.prefetched_tokens) for run in runs]
        yield RunTable("Throughput, and time to first token", keys, pace)


def _traffic(runs: list[RunSummary]) -> Columns:
    columns = {}
    for tier in _used(runs):
        loaded = [run.loaded_bytes.get(tier, {}) for run in runs]
        stored = [run.stored_bytes.get(tier, {}) for run in runs]
        for way, moved in (("From", loaded), ("To", stored)):
            columns[f"{way} {tier}"] = [_moved_text(sum(each.values())) for each in moved]
    if "disk" in _lower(runs):
        columns["To disk a day"] = [_moved_text(run.disk_write_bytes_per_day) for run in runs]
    if PEER in _used(runs):
        columns["Network a second"] = [_moved_text(run.peer_bytes_per_s) for run in runs]
    return columns | {"Transfer time": [time_text(run.transfer_s) for run in runs]}


def by_cause(run: RunSummary) -> dict[str, int]:
    tokens = run.computed | {"rebuilt": run.rebuilt_tokens, "idle": run.idle_tokens}
    return {cause: tokens.get(cause, 0) for cause in CAUSES}


def causes(runs: list[RunSummary]) -> list[str]:
    return [cause for cause in CAUSES if any(by_cause(run)[cause] for run in runs)]


def sizes_text(sizes: Mapping[str, int]) -> str:
    return " + ".join(f"{size_text(size)} {tier}" for tier, size in sizes.items() if size)


def tier_size_text(size_bytes: int) -> str:
    return size_text(size_bytes) if size_bytes else "none"


def _percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def printable(text: str) -> str:
    """Masks what a file's name may hold: control codes, and bytes that are not UTF-8."""
    return "".join(each if each.isprintable() else "?" for each in text)


def _lower(runs: list[RunSummary]) -> list[str]:
    return [tier for tier in TIERS[1:] if any(run.sizes[tier] for run in runs)]


def _used(runs: list[RunSummary]) -> list[str]:
    """The places beyond the device that state may move to and from."""
    return [tier for tier in (*TIERS[1:], PEER) if any(tier in run.reused for run in runs)]


def _moved_text(size_bytes: int | None) -> str:
    return _UNKNOWN if size_bytes is None else size_text(size_bytes, 3) if size_bytes else "0"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
