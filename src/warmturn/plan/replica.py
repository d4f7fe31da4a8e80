"""The tiers of one server: where a request resumes, and what it leaves in each."""

from collections import Counter
from dataclasses import dataclass, replace

from warmturn.cache.checkpoint import (
    SPACING_TOKENS,
    Rank,
    add_offer,
    prompt_offers,
    turn_start,
)
from warmturn.cache.layout import StateClass
from warmturn.cache.policies.lru import INTERVAL_TOKENS
from warmturn.cache.policies.named import make_policy
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import Match
from warmturn.cache.report import Report, causes
from warmturn.cache.tree import Ids
from warmturn.offload.cost import ALLOWANCE_S
from warmturn.plan.clairvoyant import Clairvoyant, Future
from warmturn.plan.setup import TIERS, Case, Setup
from warmturn.plan.tier import SimulatedRequest, SimulatedTier
from warmturn.workload.trace import TraceEntry, TraceEvent

FULL, WINDOW, RECURRENT = StateClass


@dataclass(frozen=True)
class ResumeOption:
    """A way for a request to resume."""

    position: int
    reused: dict[str, int]  # ids by tier
    loaded: dict[tuple[str, StateClass], int]  # bytes
    replay_tokens: int = 0


class SimulatedReplica:
    """The device is the first level. Each lower one, as in the server, has a core of its own."""

    def __init__(self, setup: Setup, case: Case, entries: list[TraceEntry], future: Future | None):
        self._setup = setup
        self._entries = entries
        self._future = future
        self._layout = setup.layout
        self._replay_tokens = None if setup.window_offload == "store" else setup.replay_tokens

        def policy() -> EvictionPolicy:
            return make_policy(case.policy, is_strict=True) if future is None else Clairvoyant()

        self.levels = [SimulatedTier("device", self._layout, case.sizes[0], policy())]
        for name, size_bytes in zip(TIERS[1:], case.sizes[1:], strict=True):
            layout = self._layout
            if not self._stores_windows(name):
                layout = replace(layout, window=None, window_bytes_per_token=0)
            if size_bytes:
                self.levels.append(SimulatedTier(name, layout, size_bytes, policy()))
        self._positions: dict[SimulatedRequest, int] = {}  # that those running resumed at

    def arrive(self, entry: TraceEntry, now_s: float, is_request: bool = True) -> SimulatedRequest:
        setup = self._setup
        ids = entry.all_ids
        end = len(ids) - entry.undone_ids
        if self._layout.tokens_per_id == 1:
            offers = prompt_offers(entry.prompt_ids, entry.boundaries)
            start = turn_start(offers)
        else:  # what is rewritten is most often in the last block
            start = max(0, end - 1)
            offers = {end - 1: Rank.MESSAGE}
        uses: dict[int, float] = {}
        if self._future is not None:
            for at, index in self._future[entry].items():
                ahead_s = self._entries[index].time_s - entry.time_s
                uses[at] = now_s + ahead_s if setup.is_closed_loop else index
        job = SimulatedRequest(
            entry,
            ids[: entry.prompt_ids],
            ids[:end],
            offers,
            setup.aligned(start),
            uses,
            is_request,
        )
        for level in self.levels:
            level.arrive(job, now_s)
        return job

    def offer(self, entry: TraceEntry, prompt: Ids) -> tuple[ResumeOption, int]:
        """How it would resume, and how many of its ids have been here."""
        matches = [self._lookup(level, entry, prompt) for level in self.levels]
        return min(self._starts(entry, matches), key=self._cost_s), max(m.known for m in matches)

    def start(self, job: SimulatedRequest) -> tuple[Report, ResumeOption] | None:
        """None if the device has no room for it yet."""
        entry = job.entry
        device = self.levels[0]
        matches = [self._lookup(level, entry, job.prompt) for level in self.levels]
        working_bytes = self._working_bytes(job) if self._setup.is_closed_loop else None
        if working_bytes is not None and not device.has_room(job, matches[0], working_bytes):
            return None
        starts = self._starts(entry, matches)
        best = min(starts, key=self._cost_s)
        stored = max((each.position for each in starts if each.loaded), default=0)
        job.offers = self._offers(job, matches[0], best.position)
        device.start(job, matches[0], best.position, working_bytes)
        self._positions[job] = best.position
        return self._report(entry, best, matches, stored), best

    def finish(self, job: SimulatedRequest, now_s: float) -> None:
        position = self._positions.pop(job)
        self.levels[0].finish(job, now_s)
        for level in self.levels[1:]:
            first = position if level.layout.has_checkpoints else 0
            offers = {
                at: rank
                for at, rank in job.offers.items()
                if at >= first and (rank <= Rank.FORK or at == job.start)
            }
            level.store(job, offers, now_s)

    def apply_event(self, event: TraceEvent) -> int:
        """Returns how many tokens that took. The clairvoyant has no use for any of it."""
        entry = event.entry
        if event.kind == "reset":
            self.levels[0].cache.clear()
        if event.kind == "hint":
            for level in self.levels:
                level.cache.expect(entry.all_ids, entry.salt, event.return_in_s, entry.time_s)
        if event.kind != "idle" or self._future is not None:
            return 0
        started = self.start(job := self.arrive(entry, entry.time_s, is_request=False))
        assert started
        self.finish(job, entry.time_s + entry.served_s)
        return sum(started[0].computed.values())

    def load_s(self, start: ResumeOption) -> float:
        speeds = self._setup.speeds.bytes_per_s
        return sum(size_bytes / speeds[tier] for (tier, _), size_bytes in start.loaded.items())

    def _lookup(self, level: SimulatedTier, entry: TraceEntry, prompt: Ids) -> Match:
        match = level.cache.lookup(prompt, entry.salt, entry.limit)
        # A block may end inside an id, and a checkpoint for it then lies at that id's start.
        per_id = self._layout.tokens_per_id
        block = self._setup.block_tokens
        if -(match.resume * per_id) % block >= per_id:
            return level.cache.lookup(prompt, entry.salt, self._setup.aligned(match.resume))
        return match

    def _starts(self, entry: TraceEntry, matches: list[Match]) -> list[ResumeOption]:
        starts: list[ResumeOption] = []
        for level, match in zip(self.levels, matches, strict=True):
            if level.layout == self._layout and (not starts or match.resume > matches[0].resume):
                starts.append(self._start_at(match.resume, matches, level.name if starts else ""))
            position = self._setup.aligned(min(match.held, entry.limit))
            gain_tokens = (position - matches[0].resume) * self._layout.tokens_per_id
            if self._replay_tokens and gain_tokens > self._replay_tokens:
                start = self._start_at(position, matches, "")
                starts.append(replace(start, replay_tokens=self._replay_tokens))
        return starts

    def _start_at(self, position: int, matches: list[Match], checkpoint_from: str) -> ResumeOption:
        """Full KV comes from the nearest tier that has it."""
        reused = {}
        loaded = {}
        found = 0
        size_bytes = self._layout.size_bytes
        for level, match in zip(self.levels, matches, strict=True):
            if (ids := min(match.held, position) - found) > 0:
                reused[level.name] = ids
                found = found + ids
                if level is not self.levels[0]:
                    loaded[level.name, FULL] = size_bytes(FULL, ids)
        if checkpoint_from:
            tail = position - self._layout.tail_start(position)
            loaded[checkpoint_from, WINDOW] = size_bytes(WINDOW, tail)
            loaded[checkpoint_from, RECURRENT] = size_bytes(RECURRENT, 0)
        return ResumeOption(position, reused, loaded)

    def _cost_s(self, start: ResumeOption) -> float:
        tokens = start.replay_tokens - start.position * self._layout.tokens_per_id
        prefill_s = tokens / self._setup.speeds.prefill_tokens_per_s
        return prefill_s + max(0.0, self.load_s(start) - ALLOWANCE_S)

    def _stores_windows(self, tier: str) -> bool:
        if not self._replay_tokens or self._setup.window_offload == "rebuild":
            return not self._replay_tokens
        speeds = self._setup.speeds
        layout = self._layout
        tail_bytes = layout.window_bytes_per_token * (layout.window or 0)
        moving_s = 2 * tail_bytes / speeds.bytes_per_s[tier]
        return moving_s - ALLOWANCE_S <= self._replay_tokens / speeds.prefill_tokens_per_s

    def _offers(self, job: SimulatedRequest, match: Match, position: int) -> dict[int, Rank]:
        if self._future is not None:
            return dict.fromkeys(job.uses, Rank.END)
        end = len(job.ids)
        per_id = self._layout.tokens_per_id
        found = [*((at, Rank.FORK) for at in match.forks()), *job.offers.items()]
        # As in the server, a joint that a second prompt comes to is as good as an end.
        joints = [at for at, rank in job.entry.boundaries.items() if rank == Rank.FORK]
        found += [(at, Rank.END) for at in joints if position <= at <= match.known]
        if not self._layout.has_checkpoints:
            found = [(at, rank) for at, rank in found if at >= position and rank <= Rank.FORK]
        else:
            step = SPACING_TOKENS if per_id == 1 else max(1, INTERVAL_TOKENS // per_id)
            found += [(at, Rank.SPACING) for at in range(position // step * step + step, end, step)]
            if position > match.resume:  # what was loaded or rebuilt
                found.append((position, Rank.LAST_MESSAGE))
        # A later prompt holds a partial block's tokens, but under another id.
        is_partial = (
            self._layout.has_checkpoints and per_id > 1 and end * per_id > job.entry.prompt_tokens
        )
        offers: dict[int, Rank] = {}
        for at, rank in [*found, (end, Rank.MESSAGE), (end - is_partial, Rank.END)]:
            if 0 < (at := self._setup.aligned(at)) <= end:
                add_offer(offers, at, rank)
        return offers

    def _working_bytes(self, job: SimulatedRequest) -> int:
        """What a running request needs beside the full KV that it files."""
        layout = self._layout
        entry = job.entry
        tokens = entry.prompt_tokens + entry.output_tokens
        return (
            max(0, tokens - len(job.ids) * layout.tokens_per_id) * layout.full_bytes_per_token
            + min(tokens, layout.window or 0) * layout.window_bytes_per_token
            + layout.recurrent_bytes
        )

    def _report(
        self, entry: TraceEntry, start: ResumeOption, matches: list[Match], stored: int
    ) -> Report:
        length = entry.prompt_tokens
        per_id = self._layout.tokens_per_id
        reused = Counter[str]()
        position = 0
        for tier, ids in start.reused.items():
            reused[tier] = min(ids * per_id, length - 1 - position)
            position += reused[tier]
        held = max(m.held for m in matches)
        known = max(m.known for m in matches)
        ends = (min(length, each * per_id) for each in (stored, held, known))
        return Report(
            reused, causes(position, length, 0, *ends), rebuilt_tokens=start.replay_tokens
        )
