"""The default: keep what is expected to save the most tokens for each byte and second.

Checkpoints are grouped by the last turn that ran through them. A group is in the queue at the worth
of its weakest checkpoint, and is weighed again only when it changes or grows older.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.forecast import Forecast
from warmturn.cache.layout import StateClass
from warmturn.cache.policies.queue import PriorityQueue
from warmturn.cache.policy import CacheView, EvictionPolicy
from warmturn.cache.rewinds import chance_kept
from warmturn.cache.turn import Turn

_MARK_TOKENS = 128  # A checkpoint of no size is taken to cost the KV of this many tokens.
_MARGIN = 4  # Once room is short, an optional checkpoint must be worth this many times its price.
# The returns per second that are assumed for a request that has already arrived.
_RUNNING = 1.0
_QUEUED = 1e6

_position = attrgetter("checkpoint.node.end")


@dataclass(eq=False, slots=True)
class _Ranked:
    """A checkpoint with its cached estimates. One that is None must be worked out again."""

    checkpoint: Checkpoint
    turn: Turn
    kept: float | None = None  # the chance that the turn's successor has all up to here
    gain: float | None = None  # the ids that a hit saves, for each byte that it alone keeps
    is_last: bool = False


class Adaptive(EvictionPolicy):
    """Evicts the checkpoint with the fewest expected tokens saved for each byte and second."""

    gives_worths = True

    def __init__(self) -> None:
        self._items: dict[Checkpoint, _Ranked] = {}
        self._groups: dict[Turn, list[_Ranked]] = {}  # in order
        self._changed: dict[Turn, None] = {}
        self._by_worth = PriorityQueue[Turn]()
        self._by_expiry = PriorityQueue[Turn]()
        self._weakest: dict[Turn, _Ranked] = {}
        self._price: float | None = None  # the worth of the histories lately given up

    def attach(self, view: CacheView, forecast: Forecast) -> None:
        super().attach(view, forecast)
        layout = view.layout
        self._id_bytes = layout.size_bytes(StateClass.FULL, 1)
        self._least_bytes = (
            layout.checkpoint_bytes // 16 or layout.full_bytes_per_token * _MARK_TOKENS
        )
        # Eviction stops in the middle of one group, and what is left of that needs a checkpoint.
        self._cut_chance = layout.has_checkpoints * self._id_bytes / max(1, view.capacity_bytes)

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        fork = turn.forks.get(position) if rank >= Rank.FORK else None
        if self._price is None or position >= turn.prompt or (rank <= Rank.FORK and not fork):
            return True
        group = self._groups.get(turn, [])
        index = bisect_left(group, position, key=_position)
        saved = position - (_position(group[index - 1]) if index else 0)
        size_bytes = max(self.view.layout.checkpoint_bytes, self._least_bytes)
        # Where the next is likely to go:
        after = min(turn.start if position < turn.start else turn.end, position + saved)
        rate = 2**-turn.habit.usual_pace if turn.habit.returns else self._price * self._id_bytes
        hits = (chance_kept(turn, position) - chance_kept(turn, after)) * rate / _MARGIN
        if fork and fork.wait:
            hits += self.forecast.returns.rate(fork.wait, self.forecast.now_s)[0]
        cut_bytes = (after - position) * self._cut_chance * saved * self._id_bytes
        return hits * saved > self._price * size_bytes or cut_bytes > _MARGIN * size_bytes

    def add(self, checkpoint: Checkpoint) -> None:
        item = self._items[checkpoint] = _Ranked(checkpoint, checkpoint.turn)
        group = self._groups.setdefault(item.turn, [])
        group.insert(index := bisect_left(group, checkpoint.position, key=_position), item)
        self._change(item.turn, group, index)

    def remove(self, checkpoint: Checkpoint) -> None:
        item = self._items.pop(checkpoint)
        group = self._groups[item.turn]
        del group[index := bisect_left(group, checkpoint.position, key=_position)]
        self._change(item.turn, group, index)
        if not index and (above := self._items.get(self.view.weigh(checkpoint)[0] or checkpoint)):
            above.gain = None  # It may now be the last.
            self._changed[above.turn] = None

    def revise(self, turn: Turn, taken: list[Checkpoint]) -> None:
        moved = [item for item in map(self._items.__getitem__, taken) if item.turn is not turn]
        losers = dict.fromkeys(item.turn for item in moved)
        group = self._groups.get(turn, [])
        group = sorted(group + moved, key=_position) if group else moved
        for item in group:
            item.turn = turn
            item.kept = None
        for loser in losers:
            self._change(loser, [item for item in self._groups[loser] if item.turn is loser], 0)
        self._change(turn, group, len(group))

    def victim(self, below: float = math.inf) -> Checkpoint | None:
        while self._by_expiry and self._by_expiry.first()[0] <= self.forecast.now_s:
            self._changed[self._by_expiry.pop()] = None
        while self._changed:
            self._weigh(self._changed.popitem()[0])
        if not self._by_worth:
            return None
        worth, turn = self._by_worth.first()
        if worth * self.view.layout.tokens_per_id >= below:
            return None
        weakest = self._weakest[turn]
        self._price = self._price or 0.0
        if weakest.is_last and turn.habit.wait:
            self._price += (worth - self._price) / 32
        return weakest.checkpoint

    def _change(self, turn: Turn, group: list[_Ranked], index: int) -> None:
        """Those beside the index may now save more or less, and keep more or less."""
        for item in group[max(0, index - 1) : index + 2]:
            item.gain = None
        if group:
            self._groups[turn] = group
            self._changed[turn] = None
        elif turn in self._groups:
            del self._groups[turn]
            self._changed.pop(turn, None)
            self._weakest.pop(turn, None)
            self._by_worth.discard(turn)
            self._by_expiry.discard(turn)

    def _weigh(self, turn: Turn) -> None:
        """Finds the weakest checkpoint of a turn's group, and queues the turn at its worth."""
        forecast = self.forecast
        rate, until_s = forecast.rate(turn) if turn.habit.wait else (_RUNNING, math.inf)
        # A group is cut only when it is worth about the price, whatever it is worth now.
        cut_rate = self._cut_chance * min(rate, 2 * (self._price or 0) * self._id_bytes)
        least = math.inf
        kept_after = 0.0
        end_after = 0
        if not turn.habit.wait:  # it is yet to leave a checkpoint at its end
            kept_after = chance_kept(turn, turn.end)
        for item in reversed(self._groups[turn]):
            node = item.checkpoint.node
            if item.gain is None:
                above, size_bytes, item.is_last = self.view.weigh(item.checkpoint)
                saved = node.end - above.node.end if above else node.end
                item.gain = saved / max(size_bytes, 1 if item.is_last else self._least_bytes)
                if item.is_last and not self.view.layout.has_checkpoints:  # it saves what it keeps
                    item.gain = 1 / self._id_bytes
            if item.kept is None:
                item.kept = chance_kept(turn, node.end)
            hits = rate * (item.kept - kept_after)
            if end_after:
                hits += cut_rate * (end_after - node.end)
            if item.is_last and not turn.habit.wait:
                hits = 1 / turn.held_s if turn.held_s else _QUEUED
            if node.fork and node.fork.wait:
                fork_rate, fork_until_s = forecast.returns.rate(node.fork.wait, forecast.now_s)
                hits += fork_rate
                until_s = min(until_s, fork_until_s)
            if (worth := hits * item.gain) < least:
                least = worth
                self._weakest[turn] = item
            kept_after = item.kept
            end_after = node.end
        self._by_worth.put(turn, least)
        self._by_expiry.put(turn, max(until_s, math.nextafter(forecast.now_s, math.inf)))
