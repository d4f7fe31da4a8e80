"""Decides which histories move between the replicas of a fleet, and carries their forecasts along.

A replica *lends* a history to a peer that has a request for it. It *spills* one to a peer whose
room is worth less than what it would otherwise evict. The server and the planner both decide with
this code, and each moves the state in its own way.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from cachetools import LRUCache

from warmturn.cache.checkpoint import Checkpoint
from warmturn.cache.forecast import TurnSummary
from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.rewinds import chance_kept
from warmturn.cache.tree import Ids, Node, ancestry, path_to, salt_key
from warmturn.cache.turn import Turn

P = TypeVar("P")

# A history that has been accepted may evict whatever is worth less than this. It is finite, so that
# it takes nothing that a hint protects, and starts no further spill.
ADOPTION_WORTH = sys.float_info.max
MOST_RESUME_POINTS = 8  # of a history that moves
_MARGIN = 2  # Room must be this many times cheaper on a peer, or histories would only go round.
_LEAST_OWN_SHARE = 0.25  # A branch with less of its path to itself is not worth moving the path.
_MOST_LOTS = 64
_MOST_TURNS = 256  # A price or a spill holds up a step, so it weighs no more histories than this.
_REMEMBERED_SALTS = 4096


class Lot(NamedTuple):
    """Some of a cache's room, and what its contents are worth."""

    worth: float  # The tokens that each of its bytes is expected to save in a second.
    size_bytes: int


Room = list[Lot]
"""What a cache could give up for a peer's history, the cheapest first."""


def price(room: Room, size_bytes: int) -> float:
    """The mean worth of what a cache would give up for that many bytes."""
    loss = 0.0
    lacking_bytes = size_bytes
    for lot in room:
        loss += lot.worth * min(lot.size_bytes, lacking_bytes)
        lacking_bytes -= lot.size_bytes
        if lacking_bytes <= 0:
            return loss / max(1, size_bytes)
    return math.inf


def cheapest(rooms: Mapping[P, Room], size_bytes: int) -> tuple[float, P]:
    """The lowest price of that many bytes, and the peer that has it. There must be a peer."""
    prices = ((price(room, size_bytes), peer) for peer, room in rooms.items())
    return min(prices, key=lambda each: each[0])


def after_taking(room: Room, size_bytes: int) -> Room:
    """What is left of a peer's room once it has taken that many bytes."""
    left = []
    for lot in room:
        if lot.size_bytes > size_bytes:
            left.append(Lot(lot.worth, lot.size_bytes - size_bytes))
        size_bytes = max(0, size_bytes - lot.size_bytes)
    return left


@dataclass(frozen=True)
class History:
    """A conversation between two turns, as one replica describes it to another."""

    ids: Ids
    salt: str | None
    resume_points: tuple[int, ...]  # The checkpoints that move with it, in rising order.
    last_turn: TurnSummary
    size_bytes: int
    max_price: float  # The move pays only if the peer's room costs less than this.

    @property
    def key(self) -> bytes:
        """The digest of the tokens that its next turn will repeat, by which a router knows it."""
        return TokenKeys(self.ids, self.salt).digest(min(self.last_turn.start, len(self.ids)))

    @property
    def least_resume(self) -> int:
        """The first resume point that serves its next turn. Those before it serve only a rewind,
        and any replica may have one of them, such as that of a system prompt."""
        return next((at for at in self.resume_points if at >= self.last_turn.start), len(self.ids))


class Peers(Protocol[P]):
    """The other replicas, as far as one can spill to them."""

    def rooms(self) -> Mapping[P, Room]: ...

    def send(self, peer: P, history: History) -> bool:
        """Copies the history's state for a peer before it returns, and says whether it could."""


class _Idle(NamedTuple):
    """The cached nodes of a turn that is over."""

    lot: Lot
    last: Node | None  # The last of them that has a checkpoint.


class SharedCache(Generic[P]):
    """One replica's prefix cache, as its peers see it.

    Each node of the tree belongs to the last turn that ran through it, so a history is the nodes of
    one turn.
    """

    def __init__(self, cache: PrefixCache, peers: Peers[P]):
        self._cache = cache
        self._peers = peers
        self._salts = LRUCache[bytes, str | None](_REMEMBERED_SALTS)  # The tree has only digests.
        cache.state.try_spill = self._spill

    def note_salt(self, salt: str | None) -> None:
        """Call for each request, so that its history can be named to a peer."""
        self._salts[salt_key(salt)] = salt

    def room(self, now_s: float) -> Room:
        """A policy that gives no worths, such as LRU, offers only the room that is free."""
        cache = self._cache
        cache.forecast.now_s = now_s
        lots = [Lot(0.0, max(0, cache.store.free_bytes) + cache.state.unused_bytes())]
        if cache.policy.gives_worths:
            lots += sorted(each.lot for each in self._idle_turns(_MOST_TURNS).values())
        return lots[:_MOST_LOTS]

    def histories(self, now_s: float) -> list[History]:
        """All that could be handed on, the most valuable first."""
        self._cache.forecast.now_s = now_s
        movable = sorted(self._movable(self._idle_turns(math.inf)), key=lambda each: -each[0].worth)
        return [self._history(last, size_bytes, lot.worth) for lot, last, size_bytes in movable]

    def give_up_lent(self, ids: Ids, salt: str | None, now_s: float) -> TurnSummary | None:
        """Call when a peer has been given the state of a prompt. If the prompt continues a history,
        that has now moved: it is given up here, and its last turn is returned for the peer."""
        cache = self._cache
        last, known = cache.tree.match(ids, salt)
        turn = last.turn if last else None
        if not (last and turn and turn.habit.wait) or known < turn.start or last.pins:
            return None
        cache.forecast.now_s = now_s
        self._give_up(turn, last, has_returned=True)
        return replace(cache.forecast.describe(turn), has_returned=True, end=min(turn.end, known))

    def import_turn(self, ids: Ids, salt: str | None, last_turn: TurnSummary, now_s: float) -> Turn:
        """Takes in a history's last turn, whose state or next request is about to come."""
        self.note_salt(salt)
        self._cache.forecast.now_s = now_s
        turn = self._cache.forecast.resume_waiting(last_turn)
        self._cache.remember(turn, ids[: last_turn.end], salt)
        return turn

    def accept(self, history: History, now_s: float) -> Turn | None:
        """Returns the turn of a history that a peer offers, or None if room has become too dear.
        The caller then loads its state, evicting up to `ADOPTION_WORTH`."""
        if price(self.room(now_s), history.size_bytes) > history.max_price:
            return None
        return self.import_turn(history.ids, history.salt, history.last_turn, now_s)

    def _spill(self, victim: Checkpoint) -> bool:
        """If to evict the victim would cut into what its next turn needs, tries to make the room by
        moving a history instead. A move loses nothing, so any history will do: it takes the one
        that fits a peer's cheapest room. Returns whether it has made room."""
        turn = victim.turn
        if not turn.habit.wait or self._cache.policy.is_retired(victim):
            return False
        above, _, is_leaf = self._cache.state.weigh(victim)
        next_turn_can_resume = not is_leaf or (above and above.position >= turn.start)
        if next_turn_can_resume:
            return False
        if not (rooms := self._peers.rooms()):
            return False
        idle = self._idle_turns(_MOST_TURNS, victim.node)
        # A peer may yet refuse, so what a hint protects stays for as long as anything else can go.
        is_protected = self._cache.policy.is_protected
        moves = [
            each
            for each in sorted(self._movable(idle), key=lambda each: each[2])
            if is_protected(victim) or not is_protected(self._checkpoint(each[1]))
        ]
        if turn not in idle or not moves:
            return False
        worth = idle[turn].lot.worth
        least, _ = cheapest(rooms, moves[0][2])  # No history gets a lower price than the smallest.
        if _MARGIN * least >= worth:
            return False
        fitting = bisect_right(moves, least, 1, key=lambda each: cheapest(rooms, each[2])[0])
        _, last, size_bytes = min(moves[:fitting], key=lambda each: each[0].worth)
        _, peer = cheapest(rooms, size_bytes)
        assert last.turn
        is_sent = self._peers.send(peer, self._history(last, size_bytes, worth))
        return is_sent and self._give_up(last.turn, last, has_returned=False)

    def _give_up(self, turn: Turn, last: Node, has_returned: bool) -> bool:
        """Drops a turn's checkpoints, but for those that other prompts use. Its KV is then the
        first to be evicted. Returns whether it dropped any."""
        cache = self._cache
        held = cache.state.nodes
        cache.forecast.stop_waiting(turn, has_returned)
        cache.policy.revise(turn, [])
        own = (node for node in _run_of(last) if node in held)
        unshared = takewhile(lambda node: not (node.pins or (node.fork and node.fork.returns)), own)
        checkpoints = [each for node in unshared if (each := held[node].checkpoint)]
        for checkpoint in checkpoints:
            cache.state.drop_checkpoint(checkpoint)
        return bool(checkpoints)

    def _idle_turns(self, most: float, first: Node | None = None) -> dict[Turn, _Idle]:
        """Weighs up to so many: that of `first`, and then those that have been cached longest."""
        held = self._cache.state.nodes
        unused = self._cache.state.unused_nodes()

        def is_idle(node: Node) -> bool:
            return node in held and not (node.pins or node in unused)

        idle: dict[Turn, _Idle] = {}
        for node in chain([first] if first else [], held):
            if (turn := node.turn) and turn.habit.wait and turn not in idle and is_idle(node):
                idle[turn] = self._weigh(turn, list(filter(is_idle, _run_of(node))))
                if len(idle) >= most:
                    break
        return idle

    def _weigh(self, turn: Turn, nodes: list[Node]) -> _Idle:
        cache = self._cache
        layout = cache.layout
        ids = sum(node.end - node.start for node in nodes)
        marked = [node for node in nodes if cache.state.nodes[node].checkpoint]
        size_bytes = layout.size_bytes(StateClass.FULL, ids) + len(marked) * layout.checkpoint_bytes
        live = [node for node in marked if not cache.policy.is_retired(self._checkpoint(node))]
        if marked and not live:
            return _Idle(Lot(0.0, size_bytes), None)
        needed = max(1, min(turn.start, max(node.end for node in nodes)))
        hits_per_s = cache.forecast.rate(turn)[0] * chance_kept(turn, needed)
        worth = hits_per_s * ids * layout.tokens_per_id / max(1, size_bytes)
        return _Idle(Lot(worth, size_bytes), max(live, key=lambda node: node.end, default=None))

    def _checkpoint(self, node: Node) -> Checkpoint:
        checkpoint = self._cache.state.nodes[node].checkpoint
        assert checkpoint
        return checkpoint

    def _movable(self, idle: dict[Turn, _Idle]) -> Iterator[tuple[Lot, Node, int]]:
        """The histories that are worth moving, each with its last checkpoint and the bytes that a
        peer would have to take. One that has been given up already is worth nothing."""
        layout = self._cache.layout
        for turn, (lot, last) in idle.items():
            if not (last and lot.worth):
                continue
            path = path_to(last)
            own_ids = sum(node.end - node.start for node in path if node.turn is turn)
            root = path[0].parent
            if own_ids >= _LEAST_OWN_SHARE * last.end and root and root.key in self._salts:
                checkpoints_bytes = len(self._resume_points(last)) * layout.checkpoint_bytes
                yield lot, last, layout.size_bytes(StateClass.FULL, last.end) + checkpoints_bytes

    def _resume_points(self, last: Node) -> tuple[int, ...]:
        """The positions of the checkpoints that move with a history, in rising order.

        They are its end and the first at or after `turn.start`, which the next turn needs, and the
        latest of the earlier ones, which serve a prompt that rewinds.
        """
        cache = self._cache
        turn = last.turn
        assert turn
        if not cache.layout.has_checkpoints:
            return (last.end,)
        marked = [node.end for node in path_to(last) if cache.state.nodes[node].checkpoint]
        earlier = [end for end in marked if end < turn.start]
        needed = {last.end, *marked[len(earlier) :][:1]}
        spare = MOST_RESUME_POINTS - len(needed)
        return tuple(sorted({*needed, *earlier[-spare:]}))

    def _history(self, last: Node, size_bytes: int, max_price: float) -> History:
        path = path_to(last)
        root = path[0].parent
        assert last.turn
        assert root
        last_turn = self._cache.forecast.describe(last.turn)
        return History(
            np.frombuffer(b"".join(node.ids for node in path), np.int32),
            self._salts[root.key],
            self._resume_points(last),
            replace(last_turn, end=min(last_turn.end, last.end)),
            size_bytes,
            max_price,
        )


def _run_of(node: Node) -> Iterator[Node]:
    """The node and those above and below it that are of its turn, from the last back."""
    turn = node.turn
    while below := next((each for each in node.children.values() if each.turn is turn), None):
        node = below
    return takewhile(lambda each: each.turn is turn, ancestry(node))
