"""Chooses where a request resumes: by loading, rebuilding or recomputing, whichever costs least."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from warmturn.cache.keys import RecordAddress, page_start
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.prefix_cache import Match
from warmturn.cache.report import ALLOWANCE_S, Report, causes
from warmturn.offload.codec import RecordCodec
from warmturn.offload.cost import Speed
from warmturn.offload.seeker import Seeker
from warmturn.offload.survey import Question, Stock, survey
from warmturn.offload.tier import OffloadTier

UNMEASURED_S_PER_TOKEN = 0.01


@dataclass(frozen=True)
class ResumePlan:
    match: Match
    position: int  # that it resumes at
    sources: dict[OffloadTier, list[RecordAddress]] = field(default_factory=dict)
    replay_tokens: int = 0  # before `position`, to rebuild the window
    held: int = 0  # some tier has full KV up to here
    stored: int = 0  # and it could have resumed here, at a price
    inexact: int = 0  # or here, from state of other numerics

    @property
    def base(self) -> int:
        """How much of the device's full KV it takes. A page is loaded whole, or not at all."""
        return (
            self.position if self.position <= self.match.held else page_start(self.match.held + 1)
        )

    def reused(self) -> dict[str, int]:
        """Tokens, by the tier that their full KV is from."""
        on_device = min(self.match.held, self.position)
        reused = Counter(device=on_device)
        for tier, addresses in self.sources.items():
            for each in addresses:
                if each.state_class is StateClass.FULL and each.end > on_device:
                    reused[tier.name] += min(each.end, self.position) - max(each.start, on_device)
        return dict(reused)

    def report(self, length: int, failed_until: int) -> Report:
        held = max(self.held, self.match.held)
        ends = failed_until, self.stored, held, self.match.known, self.inexact
        computed = causes(self.position, length, *ends)
        return Report(self.reused(), computed, rebuilt_tokens=self.replay_tokens)


class Planner:
    def __init__(self, layout: Layout, replay_tokens: int | None, codec: RecordCodec):
        """`replay_tokens` is None if windows cannot or may not be rebuilt."""
        self._layout, self.replay_tokens, self._codec = layout, replay_tokens, codec
        self.prefill = Speed(fresh_s=float("inf"))

    def compute_s(self, tokens: int, now_s: float) -> float:
        measured_s = self.prefill.seconds(tokens, now_s)
        return tokens * UNMEASURED_S_PER_TOKEN if measured_s is None else measured_s

    def load_s(self, sources: dict[OffloadTier, list[RecordAddress]], now_s: float) -> float:
        took_s = 0.0
        for tier, addresses in sources.items():
            size_bytes = sum(map(self._codec.record_bytes, addresses))
            latency_s = tier.latency.seconds(1, now_s) or 0
            took_s += max(latency_s, tier.read_speed.seconds(size_bytes, now_s) or 0)
        return took_s

    def prefers_storing(self, tier: OffloadTier, window_bytes: int, now_s: float) -> bool:
        """Whether to write a window's tail and read it back costs less than to rebuild it."""
        speeds = (tier.write_speed, tier.read_speed)
        moving_s = sum(speed.seconds(window_bytes, now_s) or 0 for speed in speeds)
        return not self.replay_tokens or moving_s - ALLOWANCE_S <= self.compute_s(
            self.replay_tokens, now_s
        )

    def plan(
        self,
        seeker: Seeker,
        match: Match,
        tiers: Sequence[OffloadTier],
        pending: bool,
        now_s: float,
    ) -> ResumePlan:
        """With `pending`, stores that are under way count as done."""

        def option(position: int, rest: list[RecordAddress], replay_tokens: int = 0) -> ResumePlan:
            full = [a for a in stock.full if a.start < position] if position > match.held else []
            sources = nearest(full + rest, tiers, pending)
            assert sources is not None
            return ResumePlan(match, position, sources, replay_tokens)

        def has(addresses: list[RecordAddress]) -> list[bool]:
            return [bool(_source(address, tiers, pending)) for address in addresses]

        def has_any_numerics(addresses: list[RecordAddress]) -> list[bool]:
            found = zip(addresses, has(addresses), strict=True)
            return [is_ours or any(a.name in t.foreign for t in tiers) for a, is_ours in found]

        def cost_s(plan: ResumePlan) -> float:
            tokens = seeker.length - plan.position + plan.replay_tokens
            return self.compute_s(tokens, now_s) + max(
                0, self.load_s(plan.sources, now_s) - ALLOWANCE_S
            )

        stock = Stock(match.held)
        if tiers:
            stock = survey(self._layout, question(seeker, match), has)
        options = [ResumePlan(match, match.resume)]
        if stock.resume > match.resume:
            options.append(option(stock.resume, stock.rest))
        for held in {match.held, stock.held}:
            position = min(held, seeker.outputs_from)
            if self.replay_tokens and position - self.replay_tokens > match.resume:
                options.append(option(position, [], self.replay_tokens))
        best = min(options, key=cost_s)
        stored = max((each.position for each in options if each.sources), default=0)
        inexact = 0
        if any(tier.foreign for tier in tiers):
            wider = survey(self._layout, question(seeker, match), has_any_numerics)
            if self._reach(wider) > self._reach(stock):
                inexact = self._reach(wider)
        return replace(best, held=stock.held, stored=stored, inexact=inexact)

    def _reach(self, stock: Stock) -> int:
        """How far it saves a prompt from being computed."""
        needs_checkpoint = self._layout.has_checkpoints and not self.replay_tokens
        return stock.resume if needs_checkpoint else stock.held


def nearest(
    addresses: list[RecordAddress], tiers: Sequence[OffloadTier], pending: bool = False
) -> dict[OffloadTier, list[RecordAddress]] | None:
    """Where to load each from. None if any is nowhere."""
    sources: dict[OffloadTier, list[RecordAddress]] = {}
    for address in addresses:
        if not (tier := _source(address, tiers, pending)):
            return None
        sources.setdefault(tier, []).append(address)
    return sources


def _source(
    address: RecordAddress, tiers: Sequence[OffloadTier], pending: bool
) -> OffloadTier | None:
    name = address.name
    return next((t for t in tiers if name in t.present or (pending and name in t.pending)), None)


def question(seeker: Seeker, match: Match) -> Question:
    limits = (seeker.length, seeker.outputs_from, match.resume, match.held)
    return Question(seeker.line, *limits, tuple(seeker.offers))
