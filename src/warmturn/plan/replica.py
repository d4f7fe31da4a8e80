"""A simulated server: where a request resumes, and what it leaves in each tier."""

from collections import Counter
from dataclasses import replace

from warmturn.cache.checkpoint import SPACING_TOKENS, Rank, add_offer, prompt_offers, turn_start
from warmturn.cache.layout import StateClass
from warmturn.cache.policies.lru import INTERVAL_TOKENS
from warmturn.cache.policies.named import make_policy
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import Match
from warmturn.cache.report import Report, causes
from warmturn.cache.tree import Ids
from warmturn.plan.clairvoyant import Clairvoyant, Future
from warmturn.plan.paged_device import PagedDevice
from warmturn.plan.setup import PEER, TIERS, Case, Setup
from warmturn.plan.tier import ResumeOption, SimulatedRequest, SimulatedTier
from warmturn.workload.trace import TraceEntry, TraceEvent

FULL, WINDOW, RECURRENT = StateClass


class SimulatedReplica:
    """A device and the offload tiers below it. As in the server, each has a policy of its own.

    `future` is given only for the clairvoyant policy.
    """

    def __init__(self, setup: Setup, case: Case, entries: list[TraceEntry], future: Future | None):
        self._setup = setup
        self._entries = entries
        self._future = future
        self._layout = setup.layout
        self._costs = setup.speeds.cost_model()
        self._replay_tokens = None if setup.window_offload == "store" else setup.replay_tokens

        def policy() -> EvictionPolicy:
            return make_policy(case.policy, is_strict=True) if future is None else Clairvoyant()

        # The clairvoyant takes checkpoints where no server could know to, so it counts only bytes.
        paged = PagedDevice.for_setup(setup, case.sizes[0], policy()) if future is None else None
        self._device = paged or SimulatedTier(
            "device", self._layout, case.sizes[0], policy(), reserves_room=setup.is_closed_loop
        )
        self.offload_tiers = []
        for name, size_bytes in zip(TIERS[1:], case.sizes[1:], strict=True):
            layout = self._layout
            if not self._stores_windows(name):
                layout = replace(layout, window=None, window_bytes_per_token=0)
            if size_bytes:
                self.offload_tiers.append(SimulatedTier(name, layout, size_bytes, policy()))
        self.tiers: list[SimulatedTier | PagedDevice] = [self._device, *self.offload_tiers]

    def arrive(self, entry: TraceEntry, now_s: float, is_request: bool = True) -> SimulatedRequest:
        ids = entry.all_ids
        end = len(ids) - entry.undone_ids
        if self._layout.tokens_per_id == 1:
            offers = prompt_offers(entry.prompt_ids, entry.boundaries)
            start = turn_start(offers)
        else:  # What the next prompt rewrites is most often in the last block.
            start = max(0, end - 1)
            offers = {end - 1: Rank.MESSAGE}
        next_uses: dict[int, float] = {}
        if self._future is not None:
            for at, index in self._future[entry].items():
                ahead_s = self._entries[index].time_s - entry.time_s
                next_uses[at] = now_s + ahead_s if self._setup.is_closed_loop else index
        prompt = ids[: entry.prompt_ids]
        request = SimulatedRequest(
            entry, prompt, ids[:end], offers, self._setup.aligned(start), next_uses, is_request
        )
        for tier in self.tiers:
            tier.arrive(request, now_s)
        return request

    def preview(self, entry: TraceEntry, prompt: Ids) -> tuple[ResumeOption, int]:
        """Tells a router how a prompt would resume, and how many of its ids have been here."""
        matches = self._lookup(prompt, entry.salt, entry.limit)
        best = min(self._options(matches, entry.limit), key=self._cost_s)
        return best, max(match.known for match in matches)

    def start(self, request: SimulatedRequest) -> tuple[Report, ResumeOption] | None:
        """Resumes it in the cheapest way. Returns None if the device has no room for it yet."""
        entry = request.entry
        limit = entry.limit if request.is_request else len(request.prompt)
        matches = self._lookup(request.prompt, entry.salt, limit)
        options = self._options(matches, limit)
        if not request.is_request:  # The server rebuilds no window in idle time.
            options = [each for each in options if not each.replay_tokens]
        if request.lent_until > max(each.position for each in options):
            options.append(self._from_peer(request.lent_until, matches))
        best = min(options, key=self._cost_s)
        own_offers = request.offers
        request.offers = self._offers(request, matches[0], best.position)
        if not self._device.start(request, matches[0], best):
            request.offers = own_offers
            return None
        request.resumed_at = best.position
        stored = max((each.position for each in options if each.loaded), default=0)
        return self._report(entry, best, matches, stored), best

    def finish(self, request: SimulatedRequest, now_s: float) -> None:
        """Ends it, and offloads its better checkpoints."""
        self._device.finish(request, now_s)
        for tier in self.offload_tiers:
            first = request.resumed_at if tier.layout.has_checkpoints else 0
            offers = {
                at: rank
                for at, rank in request.offers.items()
                if first <= at <= len(request.ids)
                and (rank <= Rank.FORK or at == request.turn_start)
            }
            tier.store(request, offers, now_s)

    def plan_prefetch(self, request: SimulatedRequest) -> tuple[Match, ResumeOption] | None:
        """The device's match of an ended request, and the load that would bring the rest back."""
        limit = len(request.ids)
        matches = self._lookup(request.ids, request.entry.salt, limit)
        options = [each for each in self._options(matches, limit) if not each.replay_tokens]
        best = min(options, key=self._cost_s)
        return (matches[0], best) if best.loaded else None

    def apply_event(self, event: TraceEvent) -> int:
        """Returns how many tokens it took to prefill. The clairvoyant needs no idle prefill."""
        entry = event.entry
        if event.kind != "idle":
            for tier in self.tiers:
                tier.apply_event(event)
            return 0
        if self._future is not None:
            return 0
        request = self.arrive(entry, entry.time_s, is_request=False)
        self.start(request)
        self.finish(request, entry.time_s + entry.served_s)
        return max(0, len(request.ids) - request.resumed_at)

    def _lookup(self, prompt: Ids, salt: str | None, limit: int) -> list[Match]:
        """Matches the prompt in each tier."""
        per_id = self._layout.tokens_per_id
        matches = []
        for tier in self.tiers:
            match = tier.cache.lookup(prompt, salt, limit)
            # A block may end inside an id, and a checkpoint for it then lies at that id's start.
            if -(match.resume * per_id) % self._setup.block_tokens >= per_id:
                match = tier.cache.lookup(prompt, salt, self._setup.aligned(match.resume))
            matches.append(match)
        return matches

    def _options(self, matches: list[Match], limit: int) -> list[ResumeOption]:
        """It can resume at each tier's best checkpoint, or rebuild a window after its full KV."""
        on_device = matches[0].resume
        options = []
        for tier, match in zip(self.tiers, matches, strict=True):
            if tier is self._device:
                options.append(self._resume_at(on_device, matches))
            elif tier.layout == self._layout and match.resume > on_device:
                options.append(self._resume_at(match.resume, matches, tier.name))
            position = self._setup.aligned(min(match.held, limit))
            gain_tokens = (position - on_device) * self._layout.tokens_per_id
            if self._replay_tokens and gain_tokens > self._replay_tokens:
                option = self._resume_at(position, matches)
                options.append(replace(option, replay_tokens=self._replay_tokens))
        return options

    def _resume_at(
        self, position: int, matches: list[Match], checkpoint_tier: str | None = None
    ) -> ResumeOption:
        """Full KV comes from the nearest tier that has it."""
        reused = {}
        loaded = {}
        found = 0
        size_bytes = self._layout.size_bytes
        for tier, match in zip(self.tiers, matches, strict=True):
            if (ids := min(match.held, position) - found) > 0:
                reused[tier.name] = ids
                found += ids
                if tier is not self._device:
                    loaded[tier.name, FULL] = size_bytes(FULL, ids)
        if checkpoint_tier:
            tail = position - self._layout.tail_start(position)
            loaded[checkpoint_tier, WINDOW] = size_bytes(WINDOW, tail)
            loaded[checkpoint_tier, RECURRENT] = size_bytes(RECURRENT, 0)
        return ResumeOption(position, reused, loaded)

    def _from_peer(self, position: int, matches: list[Match]) -> ResumeOption:
        """The peer gives whatever the replica's own tiers lack."""
        own = self._resume_at(position, matches, PEER)
        ids = position - sum(own.reused.values())
        loaded = own.loaded | {(PEER, FULL): self._layout.size_bytes(FULL, ids)}
        return ResumeOption(position, own.reused | {PEER: ids}, loaded)

    def _cost_s(self, option: ResumeOption) -> float:
        """It is relative to a cold run, and so is negative for an option that saves time."""
        saved_tokens = option.position * self._layout.tokens_per_id - option.replay_tokens
        saved_work = round(self._setup.speeds.prefill_work(0, saved_tokens))
        return self._costs.resume_s(-saved_work, option.bytes_by_tier())

    def _stores_windows(self, tier: str) -> bool:
        if not self._replay_tokens:
            return True
        tail_bytes = self._layout.window_bytes_per_token * (self._layout.window or 0)
        return self._setup.window_offload != "rebuild" and self._costs.prefers_storing_window(
            tier, tail_bytes, self._replay_tokens
        )

    def _offers(self, request: SimulatedRequest, match: Match, position: int) -> dict[int, Rank]:
        """The checkpoints that the server would offer to its policy."""
        if self._future is not None:
            return dict.fromkeys(request.next_uses, Rank.END)
        end = len(request.ids)
        per_id = self._layout.tokens_per_id
        found = [*((at, Rank.FORK) for at in match.forks()), *request.offers.items()]
        # The end of a system prompt that a second prompt comes to is as good as a reply's end.
        shared_ends = [at for at, rank in request.entry.boundaries.items() if rank == Rank.FORK]
        found += [(at, Rank.END) for at in shared_ends if position <= at <= match.known]
        if not self._layout.has_checkpoints:
            found = [(at, rank) for at, rank in found if at >= position and rank <= Rank.FORK]
        else:
            step = SPACING_TOKENS if per_id == 1 else max(1, INTERVAL_TOKENS // per_id)
            found += [(at, Rank.SPACING) for at in range(position // step * step + step, end, step)]
            if position > match.resume:  # What was loaded or rebuilt is a checkpoint too.
                found.append((position, Rank.LAST_MESSAGE))
        # A later prompt holds a partial block's tokens, but under another id.
        is_partial = per_id > 1 and end * per_id > request.entry.prompt_tokens
        last_whole = end - (is_partial and self._layout.has_checkpoints)
        offers: dict[int, Rank] = {}
        for at, rank in [*found, (end, Rank.MESSAGE), (last_whole, Rank.END)]:
            if 0 < (at := self._setup.aligned(at)) <= end:
                add_offer(offers, at, rank)
        return offers

    def _report(
        self, entry: TraceEntry, option: ResumeOption, matches: list[Match], stored: int
    ) -> Report:
        length = entry.prompt_tokens
        per_id = self._layout.tokens_per_id
        if entry.is_scored:  # No cache holds logits.
            held = min(length, matches[0].held * per_id)
            return Report({}, {"prompt_logprobs": held, "new": length - held})
        reused = Counter[str]()
        position = 0
        for tier, ids in option.reused.items():
            reused[tier] = min(ids * per_id, length - 1 - position)
            position += reused[tier]
        held = max(match.held for match in matches)
        known = max(match.known for match in matches)
        ends = (min(length, each * per_id) for each in (stored, held, known))
        computed = causes(position, length, 0, *ends)
        return Report(reused, computed, rebuilt_tokens=option.replay_tokens)
