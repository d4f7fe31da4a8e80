"""Finds and loads a request's state in the lower tiers. The request may wait; no step does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from warmturn.cache.keys import RecordAddress
from warmturn.cache.prefix_cache import Match
from warmturn.cache.report import ALLOWANCE_S
from warmturn.kernels.step import Ints
from warmturn.offload.codec import PageMemory, RecordCodec
from warmturn.offload.load import Load
from warmturn.offload.lookup import Planner, ResumePlan, question
from warmturn.offload.seeker import Seeker, Wait
from warmturn.offload.survey import Question, survey
from warmturn.offload.tier import OffloadTier

PATIENCE_S = 2.0  # for a lookup, a pending store, or a load beyond what recomputing would take
MOST_LOADS = 3  # that may fail for one request


class Fetcher:
    def __init__(
        self,
        tiers: list[OffloadTier],
        planner: Planner,
        codec: RecordCodec,
        clock: Callable[[], float],
    ):
        self._tiers, self._planner, self._codec, self._clock = tiers, planner, codec, clock

    def is_waiting(self, seeker: Seeker) -> bool:
        if (wait := seeker.wait) and not wait.is_over():
            if self._clock() < wait.until_s:
                return True
            wait.give_up()
        seeker.wait = None
        return False

    def plan(self, seeker: Seeker, match: Match) -> ResumePlan | None:
        """None if it must wait first."""
        now_s, usable = self._clock(), seeker.failed_loads < MOST_LOADS
        tiers = self._tiers if usable and seeker.outputs_from > match.resume else []
        tiers = [tier for tier in tiers if not (tier.is_down and seeker.failed_loads)]
        plan = self._planner.plan(seeker, match, tiers, not seeker.has_awaited_stores, now_s)
        # A failed load has corrected what is believed, and its damaged records may not be gone yet.
        may_ask = not (seeker.has_asked_remote or seeker.failed_loads)
        remote = next((tier for tier in tiers if tier.is_remote and not tier.is_down), None)
        if remote and may_ask and self._is_worth_asking(remote, seeker, plan):
            seeker.has_asked_remote = True
            self._ask(remote, seeker, question(seeker, match))
            return None
        pending = [
            (t, a.name) for t, each in plan.sources.items() for a in each if a.name in t.pending
        ]
        if pending and not seeker.has_awaited_stores:
            seeker.has_awaited_stores = True
            seeker.wait = Wait(
                now_s + PATIENCE_S, lambda: not any(n in t.pending for t, n in pending)
            )
            return None
        return plan

    def start(
        self,
        plan: ResumePlan,
        page_of: Callable[[RecordAddress], Ints],
        into: PageMemory | None = None,
    ) -> tuple[Load, float]:
        """The load, and when it will be late. It goes to the device, unless `into` stands in."""
        now_s, saved = self._clock(), plan.position - plan.replay_tokens - plan.match.resume
        expected_s = max(
            self._planner.compute_s(saved, now_s), 2 * self._planner.load_s(plan.sources, now_s)
        )
        codec = replace(self._codec, memory=into) if into else self._codec
        return Load(codec, plan.sources, page_of, self._clock), now_s + PATIENCE_S + expected_s

    def _is_worth_asking(self, remote: OffloadTier, seeker: Seeker, plan: ResumePlan) -> bool:
        now_s = self._clock()
        at_stake_s = self._planner.compute_s(seeker.outputs_from - plan.position, now_s)
        trips_s = 2 * (remote.latency.seconds(1, now_s) or 0)  # to look, and to load
        return remote in plan.sources or (at_stake_s > 0 and trips_s - ALLOWANCE_S < at_stake_s)

    def _ask(self, remote: OffloadTier, seeker: Seeker, asked: Question) -> None:
        """The answers correct what the remote tier is believed to hold."""
        answers: dict[RecordAddress, bool] = {}
        layout, trips, is_over = self._codec.geometry.layout, 0, False
        local = [tier for tier in self._tiers if not tier.is_remote]

        def has(addresses: list[RecordAddress]) -> list[bool]:
            nonlocal trips
            unknown = [a for a in addresses if not any(a.name in tier.present for tier in local)]
            if unknown:
                trips += 1
                answers.update(zip(unknown, remote.has([a.name for a in unknown]), strict=True))
            return [answers.get(address, True) for address in addresses]

        def done(result: object, took_s: float) -> None:
            nonlocal is_over
            is_over = True
            if isinstance(result, Exception):
                remote.fault("read", result)
            elif trips:
                remote.latency.note(trips, took_s, self._clock())
            remote.saw(address.name for address, is_there in answers.items() if is_there)
            remote.lost(address for address, is_there in answers.items() if not is_there)

        remote.run(remote.readers, partial(survey, layout, asked, has), done)
        late = partial(remote.give_up, "a lookup")
        seeker.wait = Wait(self._clock() + 3 * PATIENCE_S, lambda: is_over or remote.is_down, late)
