"""Replays every policy at every size, and then searches for the targets."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count, product

from warmturn.errors import SetupError
from warmturn.plan.admission import least_device_bytes
from warmturn.plan.ladder import ladder
from warmturn.plan.replay import Replayer
from warmturn.plan.setup import CLAIRVOYANT, TIERS, Case
from warmturn.plan.tally import Run
from warmturn.plan.target import INFINITE_BYTES, Search, resized
from warmturn.plan.units import size_text
from warmturn.plan.workers import Advance, run_cases

# Is given what is being done, and how many requests that takes.
Progress = Callable[[str, int], AbstractContextManager[Advance]]


@dataclass(frozen=True)
class Question:
    policies: list[str]
    sizes: Mapping[str, list[int]]  # in bytes, of the tiers for which any were given
    hit_rate: float | None = None  # the target
    tier: str = "device"  # that is sized for the target, and gets a ladder if it has no sizes
    needs_bound: bool = False  # whether the clairvoyant runs, even if it was not asked for


@dataclass(frozen=True)
class Findings:
    runs: list[Run]  # by size, and then in the order of the policies
    answers: dict[Search, Run]
    least_device_bytes: int  # in which a server runs every request


def sweep(replayer: Replayer, question: Question, jobs: int, progress: Progress) -> Findings:
    entries = replayer.trace.entries

    def run(doing: str, cases: list[Case]) -> dict[Case, Run]:
        with progress(doing, len(cases) * len(entries)) as advance:
            return run_cases(replayer, cases, jobs, advance)

    device_bytes = least_device_bytes(replayer.setup, entries)
    least_bytes = device_bytes if question.tier == "device" else 0
    sizes = {tier: [0] for tier in TIERS} | dict(question.sizes)
    if question.tier not in question.sizes:
        sizes[question.tier] = ladder(entries, replayer.setup.layout, least_bytes)
    if question.tier != "device" and max(sizes["device"]) < device_bytes:
        raise SetupError(
            f"no {question.tier} cache makes up for so small a --device-cache: a server needs "
            f"{size_text(device_bytes)} of it to run the trace's longest request"
        )
    policies = list(dict.fromkeys(question.policies + [CLAIRVOYANT] * question.needs_bound))
    grid = sorted(set(product(sizes["device"], sizes["host"], sizes["disk"])))
    cases = [Case(policy, each) for each in grid for policy in policies]
    runs = run("Replaying", cases)

    searches = dict.fromkeys(
        Search(resized(case, question.tier, INFINITE_BYTES), question.hit_rate, least_bytes)
        for case in cases
        if question.hit_rate and case.policy in question.policies
        if question.tier == "device" or case.sizes[0] >= device_bytes
    )
    for step in count(1):
        if not (probes := [case for each in searches if (case := each.next_case(runs.values()))]):
            break
        runs |= run(f"Searching for the target, step {step}", probes)
    answers = {search: search.answer(runs.values()) for search in searches}

    shown = {
        *cases,
        *(each.case for each in answers.values() if INFINITE_BYTES not in each.case.sizes),
    }
    order = sorted(shown, key=lambda case: (case.sizes, policies.index(case.policy)))
    return Findings([runs[case] for case in order], answers, device_bytes)
