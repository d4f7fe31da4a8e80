"""The engine's side of a fleet: it lends histories to peers, spills some, and adopts theirs.

`cache/sharing.py` decides what moves, and `server/peers/` carries it. State leaves as records that
are copied off the device between two steps, and comes in through the peer tier like any other load.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from warmturn.cache.forecast import TurnSummary
from warmturn.cache.keys import TokenKeys
from warmturn.cache.sharing import ADOPTION_WORTH, History, Room, SharedCache, after_taking
from warmturn.cache.tree import Ids
from warmturn.engine.background import BackgroundQueue, BackgroundTask
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Priority, Sequence
from warmturn.kernels.step import Bytes
from warmturn.offload.export import Export, Exporter
from warmturn.offload.manager import OffloadManager

_FRESH_S = 5.0  # What a router has said of the peers' room is believed for this long.
_REMEMBERED_ADOPTIONS = 32


class Allowance:
    """Bounds the host memory that histories take on their way in or out. Only one thread may use
    each allowance."""

    def __init__(self, size_bytes: int):
        self.free_bytes = size_bytes

    def take(self, size_bytes: int) -> bool:
        fits = size_bytes <= self.free_bytes
        self.free_bytes -= size_bytes * fits
        return fits

    def give_back(self, size_bytes: int) -> None:
        self.free_bytes += size_bytes


class LentState(NamedTuple):
    """What a replica lends for one prompt."""

    exports: list[Export]  # The model's state, and then that of any drafter.
    last_turn: TurnSummary | None  # It is set if the conversation has moved to the borrower.


class PeerCache:
    """`parts` are those of the model, and then of any drafter. With `spills`, what the device would
    evict may go to a peer instead. The server sets `send_spill`, which takes a peer's URL.

    Whoever is given an `Export` must `release` it.
    """

    def __init__(
        self,
        parts: list[tuple[CacheManager, OffloadManager]],
        queue: BackgroundQueue,
        counters: Counter[str],
        clock: Callable[[], float],
        most_bytes: int,
        spills: bool,
    ):
        self.send_spill: Callable[[str, History, Export], object] = lambda *_: None
        self.adopted = deque[bytes](maxlen=_REMEMBERED_ADOPTIONS)  # Each `History.key`.
        self._rooms: dict[str, Room] = {}  # by URL
        self._cache, model_offload = parts[0]
        assert model_offload.peer
        self._tier = model_offload.peer
        self._exporters = [Exporter(c.prefix_cache, c.pool, offload) for c, offload in parts]
        self._shared = SharedCache(self._cache.prefix_cache, self)
        self._queue = queue
        self._counters = counters
        self._clock = clock
        self._outgoing = Allowance(most_bytes)
        self._withdrawals: dict[Export, Callable[[], None]] = {}  # of the spills on their way
        self._spills = spills
        self._heard_s = 0.0
        counters.update(peer_lent_bytes=0, peer_spilled_bytes=0, peer_adopted_tokens=0)

    def note_request(self, salt: str | None) -> None:
        self._shared.note_salt(salt)

    def exchange_rooms(self, rooms: dict[str, Room]) -> Room:
        """Takes a router's word on the peers' room, and returns this replica's."""
        self._rooms = rooms
        self._heard_s = self._clock()
        return self._shared.room(self._heard_s)

    def forget_rooms(self) -> dict[str, Room]:
        """Returns what was last heard, however long ago, for a replica that is handing on."""
        rooms = self._rooms
        self._rooms = {}
        return rooms

    def release(self, exports: list[Export]) -> None:
        for export in exports:
            self._outgoing.give_back(export.size_bytes)
            if withdraw := self._withdrawals.pop(export, None):
                withdraw()

    # Loans.

    def lend(self, keys: TokenKeys, held: list[int]) -> LentState:
        """Gives the state at the furthest point where a prompt can resume. `held` says how much of
        its full KV the borrower has, for the model and for a drafter that both servers have."""
        exports = []
        limit = len(keys.ids)
        for exporter, own_held in zip(self._exporters, held, strict=False):
            export = exporter.furthest(keys, own_held, limit, self._outgoing.take)
            exports.append(export)
            limit = export.position
        self._counters["peer_lent_bytes"] += sum(each.size_bytes for each in exports)
        has_moved = exports[0].position > 0
        last_turn = (
            self._shared.give_up_lent(keys.ids, keys.salt, self._clock()) if has_moved else None
        )
        return LentState(exports, last_turn)

    def import_turn(self, ids: Ids, salt: str | None, last_turn: TurnSummary) -> None:
        self._shared.import_turn(ids, salt, last_turn, self._clock())

    # Spills. `SharedCache` calls the first two while the device evicts.

    def rooms(self) -> Mapping[str, Room]:
        is_fresh = self._clock() - self._heard_s < _FRESH_S
        return self._rooms if self._spills and is_fresh else {}

    def send(self, peer: str, history: History) -> bool:
        """Until the peer has answered, the conversation's next turn would still be routed here. It
        can then load its history from the copy that is being sent."""
        if export := self.export(history):
            records = {address.name: record for address, record in export.copied.items()}
            self._withdrawals[export] = self._tier.offer_in_memory(records)
            self._rooms[peer] = after_taking(self._rooms[peer], history.size_bytes)
            self.send_spill(peer, history, export)
        return export is not None

    def histories(self) -> list[History]:
        return self._shared.histories(self._clock())

    def export(self, history: History) -> Export | None:
        """Returns None if the history is no longer on the device, or too much is on its way."""
        if self._resume(history) < history.least_resume:
            return None
        keys = TokenKeys(history.ids, history.salt)
        export = self._exporters[0].at(keys, history.resume_points, self._outgoing.take)
        self._counters["peer_spilled_bytes"] += export.size_bytes
        return export if export.position else None

    def adopt(
        self, history: History, records: Mapping[str, Bytes], on_end: Callable[[bool], object]
    ) -> None:
        """Loads a peer's history beside the requests. `on_end` hears whether it was taken."""
        if not (turn := self._shared.accept(history, self._clock())):
            on_end(False)
            return
        withdraw = self._tier.offer_in_memory(records)

        def load(index: int) -> None:
            position = history.resume_points[index]
            ids = history.ids[:position]
            sequence = Sequence.background(Priority.PREFETCH, ids, history.salt, {})
            sequence.turn = turn
            sequence.worth = ADOPTION_WORTH
            ended = partial(go_on, index)
            self._queue.add(BackgroundTask(sequence, ended, good_resume=position))

        def go_on(index: int, is_complete: bool, _: object) -> None:
            if index + 1 < len(history.resume_points):
                load(index + 1)
                return
            withdraw()
            resume = self._resume(history)
            is_taken = resume >= history.least_resume
            if is_taken:
                self._counters["peer_adopted_tokens"] += resume
                self.adopted.append(history.key)
            on_end(is_taken)

        load(0)

    def _resume(self, history: History) -> int:
        return self._cache.prefix_cache.lookup(history.ids, history.salt).resume
