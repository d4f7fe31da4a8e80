"""A simulated tier: the server's prefix cache and policy, over a count of bytes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import Lease, Match, PrefixCache
from warmturn.cache.sharing import ADOPTION_WORTH, History
from warmturn.cache.store import CountingStore
from warmturn.cache.tree import Ids, ancestry
from warmturn.cache.turn import Turn
from warmturn.plan.clairvoyant import Clairvoyant
from warmturn.workload.trace import TraceEntry, TraceEvent

_PLENTY_BYTES = 1 << 62


@dataclass(eq=False)
class SimulatedRequest:
    """A request on its way through the tiers of one replica."""

    entry: TraceEntry
    prompt: Ids
    ids: Ids  # All that it computes, and so leaves in the cache.
    offers: dict[int, Rank]
    turn_start: int  # The next prompt may differ from here on.
    next_uses: Mapping[int, float]  # When each position is next resumed at, for the clairvoyant.
    is_request: bool = True  # False for an idle prefill.
    resumed_at: int = 0
    lent_until: int = 0  # A peer has lent it the state at this position.
    turns: dict[object, Turn] = field(default_factory=dict)  # By tier.


@dataclass(frozen=True)
class ResumeOption:
    """A way for a request to resume."""

    position: int
    reused: dict[str, int]  # Ids, by tier.
    loaded: dict[tuple[str, StateClass], int]  # Bytes, by tier and class.
    replay_tokens: int = 0

    def bytes_by_tier(self) -> Counter[str]:
        totals = Counter[str]()
        for (tier, _), size_bytes in self.loaded.items():
            totals[tier] += size_bytes
        return totals


class SimulatedTier:
    """One tier of one replica. The device `start`s and `finish`es turns, and the others `store`.

    With `reserves_room`, a running request holds its working memory until it finishes. Otherwise
    requests take no time, and need no room until they are over.
    """

    def __init__(
        self,
        name: str,
        layout: Layout,
        size_bytes: int,
        policy: EvictionPolicy,
        reserves_room: bool = False,
    ):
        self.name = name
        self.layout = layout
        self._size_bytes = size_bytes
        self._store = CountingStore(layout, size_bytes)
        self.cache = PrefixCache(layout, self._store, policy)
        self._reserves_room = reserves_room
        self._running: dict[SimulatedRequest, tuple[Lease, int]] = {}  # With its working bytes.
        self._reserved_bytes = 0

    @property
    def written_bytes(self) -> Counter[StateClass]:
        return self._store.kept_bytes

    def arrive(self, request: SimulatedRequest, now_s: float) -> None:
        request.turns[self] = self.cache.begin(
            request.prompt, request.entry.salt, request.turn_start, now_s, request.is_request
        )

    def start(self, request: SimulatedRequest, match: Match, option: ResumeOption) -> bool:
        """Resumes and computes it. Returns False if it must wait for others to finish."""
        if self._reserves_room and not self._has_room(request, match):
            return False
        position = option.position
        end = len(request.ids)
        offers = {at: rank for at, rank in request.offers.items() if at >= position}
        kv_end = min(match.held, position) if position > match.resume else None
        if not self.layout.has_checkpoints:  # A checkpoint without state can be put anywhere.
            offers = request.offers
        lease = self._acquire(request, match, offers, kv_end)
        working_bytes = -_PLENTY_BYTES  # It may overfill the tier, until `finish` evicts.
        if self._reserves_room:
            lacking_bytes = self.layout.size_bytes(StateClass.FULL, max(0, end - match.held))
            need_bytes = lacking_bytes + self._working_bytes(request)
            self.cache.make_room(lambda: need_bytes)
            working_bytes = min(self._working_bytes(request), self._store.free_bytes)
        window_start = 0 if match.resume and kv_end is None else self.layout.tail_start(position)
        new_bytes = sum(self.layout.size_bytes(each, end - position) for each in StateClass)
        if self._store.free_bytes < new_bytes:
            window_start = end  # Window KV outside the checkpoints' tails would be evicted at once.
        self._reserve(working_bytes)
        self.cache.commit(lease, request.ids, offers, window_start=window_start)
        self._running[request] = lease, working_bytes
        return True

    def finish(self, request: SimulatedRequest, now_s: float) -> None:
        lease, working_bytes = self._running.pop(request)
        self._reserve(-working_bytes)
        # As in the server, the working state becomes a checkpoint. A policy counts on that, and may
        # have evicted the one that `start` put there.
        rank = request.offers.get(end := len(request.ids))
        if rank and self._reserves_room and not isinstance(self.cache.policy, Clairvoyant):
            self.cache.commit(lease, request.ids, {end: rank})
        self._end(request, lease, now_s)
        self.cache.make_room(lambda: 0)

    def prefetch(
        self, request: SimulatedRequest, match: Match, position: int, worth: float
    ) -> bool:
        """Takes back an ended request's state, if all that it would evict is worth less."""
        cache = self.cache
        kv_end = min(match.held, position)
        lease = cache.acquire_full_kv(match, kv_end, request.entry.salt, request.turns[self])
        need_bytes = self.layout.size_bytes(StateClass.FULL, position - kv_end)
        has_room = cache.make_room(lambda: need_bytes + self.layout.checkpoint_bytes, worth)
        if has_room:
            offers = {position: Rank.LAST_MESSAGE}
            cache.commit(lease, request.ids[:position], offers, window_start=position)
        cache.release(lease)
        return has_room

    def store(self, request: SimulatedRequest, offers: Offers, now_s: float) -> None:
        """Offloads a turn that is over. Of window KV it takes only the checkpoints' tails."""
        match = self.cache.lookup(request.ids, request.entry.salt)
        lease = self._acquire(request, match, offers, match.held)
        end = max(offers, default=0)
        self.cache.commit(lease, request.ids[:end], offers, window_start=end)
        self._end(request, lease, now_s)

    def adopt(self, history: History, turn: Turn) -> None:
        """Takes in a peer's history that has been accepted."""
        cache = self.cache
        ids = history.ids
        match = cache.lookup(ids, history.salt)
        position = min(match.held, *history.resume_points)
        lease = cache.acquire_full_kv(match, position, history.salt, turn)
        need_bytes = history.size_bytes - self.layout.size_bytes(StateClass.FULL, position)
        if cache.make_room(lambda: need_bytes, ADOPTION_WORTH):
            offers = dict.fromkeys(history.resume_points, Rank.END)
            cache.commit(lease, ids, offers, window_start=len(ids))
        cache.release(lease)

    def apply_event(self, event: TraceEvent) -> None:
        entry = event.entry
        if event.kind == "hint":
            self.cache.expect(entry.all_ids, entry.salt, event.return_in_s, entry.time_s)
        elif event.kind == "reset" and self.name == "device":
            self.cache.clear()
        elif event.kind == "reset":  # A server then knows only of what its tiers still hold.
            self.cache.tree.prune(everything=True)

    def _has_room(self, request: SimulatedRequest, match: Match) -> bool:
        """A request that is alone always runs, even if it is too large to be kept."""
        pinned = next((node.end for node in ancestry(match.last) if node.pins), 0)
        ids = self.cache.pinned_ids + len(request.ids) - min(pinned, match.known)
        need_bytes = self.layout.size_bytes(StateClass.FULL, ids) + self._working_bytes(request)
        return not self._running or need_bytes + self._reserved_bytes <= self._size_bytes

    def _working_bytes(self, request: SimulatedRequest) -> int:
        """What a running request needs beside the full KV that it leaves in the cache."""
        layout = self.layout
        tokens = request.entry.prompt_tokens + request.entry.output_tokens
        uncached_tokens = max(0, tokens - len(request.ids) * layout.tokens_per_id)
        return (
            uncached_tokens * layout.full_bytes_per_token
            + min(tokens, layout.window or 0) * layout.window_bytes_per_token
            + layout.recurrent_bytes
        )

    def _reserve(self, size_bytes: int) -> None:
        self._store.free_bytes -= size_bytes
        self._reserved_bytes += size_bytes

    def _acquire(
        self, request: SimulatedRequest, match: Match, offers: Offers, kv_end: int | None
    ) -> Lease:
        """With `kv_end` it locks only full KV, up to there."""
        salt = request.entry.salt
        if isinstance(policy := self.cache.policy, Clairvoyant):
            policy.foresee(request.next_uses, self.cache.checkpoints(request.entry.all_ids, salt))
        turn = request.turns[self]
        if kv_end is None and min(offers, default=match.resume) >= match.resume:
            return self.cache.acquire(match, salt, turn)[0]
        position = min([match.resume if kv_end is None else kv_end, *offers])
        return self.cache.acquire_full_kv(match, position, salt, turn)

    def _end(self, request: SimulatedRequest, lease: Lease, now_s: float) -> None:
        entry = request.entry
        self.cache.release(lease)
        turn = request.turns[self]
        ending = turn.ending
        if request.is_request:
            ending = entry.ending._replace(reply_tokens=entry.output_tokens)
        self.cache.end(turn, request.ids, entry.salt, ending, now_s)
