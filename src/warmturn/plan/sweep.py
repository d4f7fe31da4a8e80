"""Replays every policy at every size, and then searches for the targets."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count, product

from warmturn.errors import SetupError
from warmturn.plan.default_sizes import default_sizes
from warmturn.plan.least_size import least_device_bytes
from warmturn.plan.replica_search import ReplicaSearch
from warmturn.plan.search import INFINITE_BYTES, SizeSearch, resized
from warmturn.plan.setup import TIERS, Case
from warmturn.plan.simulator import Simulator
from warmturn.plan.totals import RunTotals
from warmturn.plan.units import size_text
from warmturn.plan.workers import Advance, run_cases

# Is given what is being done, and how many requests that takes.
Progress = Callable[[str, int], AbstractContextManager[Advance]]


@dataclass(frozen=True)
class SweepOptions:
    """The policies and sizes to replay, and any target to search for."""

    policies: list[str]
    sizes: Mapping[str, list[int]]  # in bytes, of the tiers for which any were given
    hit_rate: float | None = None  # the target
    tier: str = "device"  # that is sized for the target, and gets default sizes if it has none
    ttft_s: float | None = None  # the target for which replicas are counted
    most_replicas: int = 1  # that are tried for it


@dataclass(frozen=True)
class SweepResult:
    """The runs of a sweep, and the run that each search ended at."""

    runs: list[RunTotals]  # by size, and then in the order of the policies
    answers: dict[SizeSearch, RunTotals]
    fleets: dict[ReplicaSearch, RunTotals]
    least_device_bytes: int  # in which a server runs every request


def sweep(
    simulator: Simulator, options: SweepOptions, jobs: int, progress: Progress
) -> SweepResult:
    """Runs all the replays that a plan needs, in up to `jobs` processes at once."""
    entries = simulator.trace.entries

    def run(doing: str, cases: list[Case]) -> dict[Case, RunTotals]:
        with progress(doing, len(cases) * len(entries)) as advance:
            return run_cases(simulator, cases, jobs, advance)

    device_bytes = least_device_bytes(simulator.setup, entries)
    least_bytes = device_bytes if options.tier == "device" else 0
    sizes = {tier: [0] for tier in TIERS} | dict(options.sizes)
    if options.tier not in options.sizes:
        sizes[options.tier] = default_sizes(entries, simulator.setup.layout, least_bytes)
    if options.tier != "device" and max(sizes["device"]) < device_bytes:
        raise SetupError(
            f"no {options.tier} cache makes up for so small a --device-cache: a server needs "
            f"{size_text(device_bytes)} of it to run the trace's longest request"
        )
    if options.ttft_s and max(sizes["device"]) < device_bytes:
        raise SetupError(
            "no number of replicas makes up for so small a --device-cache: a server needs "
            f"{size_text(device_bytes)} of it to run the trace's longest request"
        )
    policies = options.policies
    grid = sorted(set(product(sizes["device"], sizes["host"], sizes["disk"])))
    cases = [Case(policy, each) for each in grid for policy in policies]
    runs = run("Replaying", cases)

    searches = dict.fromkeys(
        SizeSearch(resized(case, options.tier, INFINITE_BYTES), options.hit_rate, least_bytes)
        for case in cases
        if options.hit_rate
        if options.tier == "device" or case.sizes[0] >= device_bytes
    )
    counts = [
        ReplicaSearch(case, options.ttft_s, options.most_replicas)
        for case in cases
        if options.ttft_s and case.sizes[0] >= device_bytes
    ]
    every: list[SizeSearch | ReplicaSearch] = [*searches, *counts]
    for step in count(1):
        if not (probes := [case for each in every if (case := each.next_case(runs.values()))]):
            break
        runs |= run(f"Searching for the target, step {step}", probes)
    answers = {search: search.answer(runs.values()) for search in searches}
    fleets = {search: search.answer(runs.values()) for search in counts}

    shown = {
        *cases,
        *(each.case for each in fleets.values()),
        *(each.case for each in answers.values() if INFINITE_BYTES not in each.case.sizes),
    }
    order = sorted(
        shown, key=lambda case: (case.sizes, runs[case].replicas, policies.index(case.policy))
    )
    return SweepResult([runs[case] for case in order], answers, fleets, device_bytes)
