"""One tier, as a cache core that counts bytes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.prefix_cache import Lease, Match, PrefixCache
from warmturn.cache.store import CountingStore
from warmturn.cache.tree import Ids, ancestry
from warmturn.cache.turn import Turn
from warmturn.plan.clairvoyant import Clairvoyant
from warmturn.workload.trace import TraceEntry

_PLENTY_BYTES = 1 << 62


@dataclass(eq=False)
class SimulatedRequest:
    """A request on its way through the tiers."""

    entry: TraceEntry
    prompt: Ids
    ids: Ids  # that are to be filed
    offers: dict[int, Rank]
    start: int  # of its turn
    uses: Mapping[int, float]  # for the clairvoyant
    is_request: bool = True
    turns: dict[object, Turn] = field(default_factory=dict)  # by level


class SimulatedTier:
    def __init__(self, name: str, layout: Layout, size_bytes: int, policy: EvictionPolicy):
        self.name = name
        self.layout = layout
        self.size_bytes = size_bytes
        self._store = CountingStore(layout, size_bytes)
        self.cache = PrefixCache(layout, self._store, policy)
        self._running: dict[
            SimulatedRequest, tuple[Lease, int]
        ] = {}  # each with the bytes that it works in
        self._working_bytes = 0

    @property
    def written_bytes(self) -> Counter[StateClass]:
        return self._store.kept_bytes

    def arrive(self, job: SimulatedRequest, now_s: float) -> None:
        job.turns[self] = self.cache.begin(
            job.prompt, job.entry.salt, job.start, now_s, job.is_request
        )

    def has_room(self, job: SimulatedRequest, match: Match, working_bytes: int) -> bool:
        """Beside those that are running. One that is alone runs, even if it cannot be kept."""
        pinned = next((node.end for node in ancestry(match.last) if node.pins), 0)
        ids = self.cache.pinned_ids + len(job.ids) - min(pinned, match.known)
        need_bytes = self.layout.size_bytes(StateClass.FULL, ids) + working_bytes
        return not self._running or need_bytes + self._working_bytes <= self.size_bytes

    def start(
        self, job: SimulatedRequest, match: Match, position: int, working_bytes: int | None
    ) -> None:
        """Computes the request from a position, to which other tiers may have brought it.

        One that takes no time has no working bytes. It needs no room until it is over.
        """
        offers = {at: rank for at, rank in job.offers.items() if at >= position}
        kv_end = min(match.held, position) if position > match.resume else None
        if not self.layout.has_checkpoints:  # a mark can be put anywhere
            offers = job.offers
        lease = self._acquire(job, match, offers, kv_end)
        if working_bytes is None:
            working_bytes = -_PLENTY_BYTES
        else:
            lacking_bytes = self.layout.size_bytes(StateClass.FULL, len(job.ids) - match.held)
            need_bytes = max(0, lacking_bytes) + working_bytes
            self.cache.make_room(lambda: need_bytes)
            working_bytes = min(working_bytes, self._store.free_bytes)
        window_start = 0 if match.resume and kv_end is None else self.layout.tail_start(position)
        if self._store.free_bytes < sum(
            self.layout.size_bytes(each, len(job.ids) - position) for each in StateClass
        ):
            window_start = len(job.ids)  # windows outside the tails would go at once
        self._work_in(working_bytes)
        self.cache.commit(lease, job.ids, offers, window_start=window_start)
        self._running[job] = lease, working_bytes

    def finish(self, job: SimulatedRequest, now_s: float) -> None:
        lease, working_bytes = self._running.pop(job)
        self._work_in(-working_bytes)
        self._end(job, lease, now_s)
        self.cache.make_room(lambda: 0)

    def store(self, job: SimulatedRequest, offers: Offers, now_s: float) -> None:
        """As a lower tier does when a turn is over: of window KV it takes only the tails."""
        match = self.cache.lookup(job.ids, job.entry.salt)
        lease = self._acquire(job, match, offers, match.held)
        end = max(offers, default=0)
        self.cache.commit(lease, job.ids[:end], offers, window_start=end)
        self._end(job, lease, now_s)

    def _work_in(self, size_bytes: int) -> None:
        self._store.free_bytes -= size_bytes
        self._working_bytes += size_bytes

    def _acquire(
        self, job: SimulatedRequest, match: Match, offers: Offers, kv_end: int | None
    ) -> Lease:
        """With `kv_end` it locks only full KV, up to there."""
        if isinstance(policy := self.cache.policy, Clairvoyant):
            policy.foresee(job.uses, self.cache.checkpoints(job.entry.all_ids, job.entry.salt))
        salt = job.entry.salt
        turn = job.turns[self]
        if kv_end is None and min(offers, default=match.resume) >= match.resume:
            return self.cache.acquire(match, salt, turn)[0]
        position = min([match.resume if kv_end is None else kv_end, *offers])
        return self.cache.acquire_full_kv(match, position, salt, turn)

    def _end(self, job: SimulatedRequest, lease: Lease, now_s: float) -> None:
        entry = job.entry
        self.cache.release(lease)
        turn = job.turns[self]
        ending = entry.ending._replace(reply_tokens=entry.output_tokens)
        self.cache.end(turn, job.ids, entry.salt, ending if job.is_request else turn.ending, now_s)
