"""Puts entries in order of time, and lays conversations out at a chosen concurrency."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from warmturn.errors import SetupError
from warmturn.workload.conversation import MAX_IDLE_S
from warmturn.workload.trace import Trace, TraceEntry


def by_time(entries: Iterable[TraceEntry]) -> list[TraceEntry]:
    """Sorts stably, so that an entry stays behind one of the same time that it waits for."""
    return sorted(entries, key=lambda entry: entry.time_s)


def end_s(entry: TraceEntry) -> float:
    return entry.time_s + (entry.duration_s or 0.0)


def last_entries(entries: Sequence[TraceEntry]) -> tuple[TraceEntry, ...]:
    """Returns the entries for which none of the others waits."""
    awaited = {each for entry in entries for each in entry.after}
    return tuple(entry for entry in entries if entry not in awaited)


def lay_out(trace: Trace, concurrency: int) -> Trace:
    """Each conversation in turn goes to the first free lane. The entries are changed in place."""
    conversations = _conversations(trace)
    lanes = min(concurrency, len(conversations))
    shortened = sum(map(_start_at_zero, conversations))
    # Lanes open one after another within a typical gap, so that they do not move in step.
    gaps = [b.time_s - a.time_s for each in conversations for a, b in pairwise(each)]
    stagger_s = median(gaps or [0.0]) / lanes
    free: list[tuple[float, int, tuple[TraceEntry, ...]]] = []
    for index, entries in enumerate(conversations):
        start_s, _, before = heapq.heappop(free) if index >= lanes else (index * stagger_s, 0, ())
        last = last_entries(entries)
        for entry in entries:
            if before and not entry.after:
                entry.after = before
                entry.pause_s = entry.time_s
            entry.time_s += start_s
        heapq.heappush(free, (max(map(end_s, entries)), index, last))

    entries = by_time(entry for each in conversations for entry in each)
    falling = sum(entry.time_s > free[0][0] for entry in entries) / len(entries)
    notes = [
        f"Conversations are laid out {lanes} at a time"
        + (", since there are no more" if lanes < concurrency else "")
        + f". The last {falling:.0%} of requests come as the lanes run empty."
    ]
    if shortened:
        notes.append(f"Idle times over {MAX_IDLE_S:.0f} s are cut to that: {shortened} of them.")
    return replace(trace, entries=entries, notes=(*trace.notes, *notes), events={})


def _conversations(trace: Trace) -> list[list[TraceEntry]]:
    found: dict[int, list[TraceEntry]] = defaultdict(list)
    for entry in trace.entries:
        if entry.conversation is None:
            raise SetupError(
                f"--concurrency lays out conversations, and this {trace.format} trace does not "
                "say which requests make one; leave it out to replay the recorded times"
            )
        found[entry.conversation].append(entry)
    return [found[number] for number in sorted(found)]


def _start_at_zero(entries: Sequence[TraceEntry]) -> int:
    """Moves a conversation to time 0, and shortens its long idle times. Returns their number."""
    clock_s = 0.0
    shortened = 0
    sent_s = entries[0].time_s
    busy_until_s = sent_s
    for entry in entries:
        shortened += entry.time_s > busy_until_s + MAX_IDLE_S
        clock_s += min(entry.time_s, busy_until_s + MAX_IDLE_S) - sent_s
        sent_s = entry.time_s
        busy_until_s = max(busy_until_s, end_s(entry))
        entry.time_s = clock_s
        entry.pause_s = min(entry.pause_s, MAX_IDLE_S)
    return shortened
