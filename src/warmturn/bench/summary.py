"""A run's figures. The fields are the keys of `--json`, and None is a figure that is unknown."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from warmturn.bench.client import CompletedTurn
from warmturn.bench.ideal import Basis, Ideal
from warmturn.bench.load import LoadGenerator
from warmturn.bench.stream import Json

Percentiles = dict[str, float]


@dataclass(frozen=True)
class Summary:
    """The figures of one run, as `--json` prints them."""

    model: str | None
    turns: int
    failed_turns: int
    unsent_turns: int
    errors: dict[str, int]
    duration_s: float
    turns_per_s: float
    ttft_s: Percentiles | None
    later_ttft_s: Percentiles | None
    hit_rate: float | None
    cross_turn_hit_rate: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    reply_tokens: int | None
    prefill_tokens: int | None
    idle_prefill_tokens: int | None
    ideal_prefill_tokens: int | None
    prefill_over_ideal: float | None
    ideal_basis: Basis | None
    computed: dict[str, int]
    started_warm: bool


def summarise(
    model: str | None,
    load: LoadGenerator,
    planned: int,
    duration_s: float,
    ideal: Ideal | None,
    work: Json,
) -> Summary:
    """`work` is how far the server's own counters moved."""
    completed = load.completed
    failed = load.errors.total()
    replies = [turn.reply for turn in completed]
    prompt = _total(reply.prompt_tokens for reply in replies)
    # Some servers leave the field out when it is 0, so it is unknown only if it never comes.
    reports_hits = any(reply.cached_tokens is not None for reply in replies)
    cached = sum(reply.cached_tokens or 0 for reply in replies) if reports_hits else None
    prefill = None
    least = None
    if prompt is not None and cached is not None:
        rebuilt = sum(reply.rebuilt_tokens for reply in replies)
        prefill = prompt - cached + rebuilt + work.get("recomputed_after_preemption", 0)
    if prompt is not None and ideal:
        least = prompt - sum(ideal.reused)
    firsts = []
    laters = []
    if reports_hits and ideal:
        firsts = _hits(completed, ideal, first=True)
        laters = _hits(completed, ideal, first=False)
    return Summary(
        model=model,
        turns=len(completed),
        failed_turns=failed,
        unsent_turns=planned - len(completed) - failed,
        errors=dict(load.errors.most_common()),
        duration_s=duration_s,
        turns_per_s=len(completed) / duration_s,
        ttft_s=_ttft(completed),
        later_ttft_s=_ttft([turn for turn in completed if not turn.first]),
        hit_rate=_ratio(cached, prompt),
        # Reuse beyond the ideal in one turn must not hide a miss in another.
        cross_turn_hit_rate=_ratio(sum(map(min, laters)), sum(best for _, best in laters)),
        prompt_tokens=prompt,
        cached_tokens=cached,
        reply_tokens=_total(reply.reply_tokens for reply in replies),
        prefill_tokens=prefill,
        idle_prefill_tokens=work.get("idle_prefill_tokens"),
        ideal_prefill_tokens=least,
        prefill_over_ideal=_ratio(prefill, least),
        ideal_basis=ideal.basis if ideal and completed else None,
        computed=dict(sum((Counter(reply.causes) for reply in replies), Counter[str]())),
        started_warm=bool(ideal and ideal.basis != "lengths")
        and sum(found - best for found, best in firsts) > 0,
    )


def _hits(completed: Sequence[CompletedTurn], ideal: Ideal, first: bool) -> list[tuple[int, int]]:
    """The tokens reused and the ideal, for first or later turns."""
    return [
        (turn.reply.cached_tokens or 0, best)
        for turn, best in zip(completed, ideal.reused, strict=True)
        if turn.first == first
    ]


def _ttft(completed: Sequence[CompletedTurn]) -> Percentiles | None:
    waits = [each.reply.first_token_at - each.reply.sent_at for each in completed]
    names = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {name: float(np.percentile(waits, p)) for name, p in names.items()} if waits else None


def _total(counts: Iterable[int | None]) -> int | None:
    values = list(counts)
    return None if None in values or not values else sum(filter(None, values))


def _ratio(part: int | None, whole: int | None) -> float | None:
    return part / whole if part is not None and whole else None
