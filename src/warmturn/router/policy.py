"""Chooses a request's replica. The router, the Ray application and the planner all run this."""

import math
import random
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Generic, NamedTuple, Protocol, TypeVar

from cachetools import LRUCache

R = TypeVar("R", bound=Hashable)

SLACK_TOKENS = 512  # a queue is known only to about a step
_CHANCE_TOKENS = 32  # that unrelated messages may begin alike
_HALF_LIFE = 20  # of a replica's load, in requests for each replica
_STARTS = 16  # of conversations, for each replica, over which a prefix's share is taken
_REMEMBERED_PREFIXES = 1 << 16


class RoutingQuery(NamedTuple):
    length: int
    settled: int  # its conversation's next prompt will begin with that many of its tokens
    key: Callable[[int], Hashable]  # of that many


@dataclass(frozen=True, slots=True)
class Bid(Generic[R]):
    replica: R
    token_s: float  # of prefill
    wait_s: float = 0.0  # behind the work that it has
    resume: int = 0
    load_s: float = 0.0  # to have all its state there on the device
    history: int = 0  # of the prompt, that was its conversation's last one and was sent here
    shared_s: float = 0.0  # of its wait, in which the start of its own prompt is computed

    @property
    def queue_s(self) -> float:
        """A copy of a prefix is made to draw its branches, so it must not keep them away."""
        return self.wait_s - self.shared_s

    @property
    def saved(self) -> float:
        """In tokens."""
        return self.resume - self.load_s / self.token_s

    def own_s(self, length: int) -> float:
        return (length - self.saved) * self.token_s


class RoutingPolicy(Protocol[R]):
    def choose(self, ask: RoutingQuery, bids: Sequence[Bid[R]]) -> Bid[R]: ...


class RoundRobinPolicy(Generic[R]):
    def __init__(self) -> None:
        self._turns = count()

    def choose(self, ask: RoutingQuery, bids: Sequence[Bid[R]]) -> Bid[R]:
        return bids[next(self._turns) % len(bids)]


class AffinityPolicy(Generic[R]):
    def __init__(self) -> None:
        self._random, self._turns = random.Random(0), count()
        self._loads: dict[R, float] = {}  # recent prompt tokens
        self._starts: deque[Hashable] = deque()  # the prefix that each began from
        # By prefix, the settled length and the key of the last prompt that resumed from it.
        self._latest = LRUCache[Hashable, tuple[int, Hashable]](_REMEMBERED_PREFIXES)

    def choose(self, ask: RoutingQuery, bids: Sequence[Bid[R]]) -> Bid[R]:
        best = max(bids, key=lambda bid: bid.saved)
        chance = min(_CHANCE_TOKENS, ask.length - best.resume)
        held = [bid.resume for bid in bids if bid.resume >= best.resume - chance]
        homes = [bid for bid in bids if bid.saved >= best.saved - chance]
        if (home := max(homes, key=lambda bid: bid.history)).history:
            chosen = min(bids, key=lambda bid: _cost_s(ask, bid, home))
        elif best.resume <= chance:
            self._start(None, len(bids))
            chosen = self._lightest(self._two(bids))
        elif len(held) < self._replicas_due(ask, min(held), len(bids)):
            chosen = self._lightest(bids)
        else:
            home = self._lightest(homes)
            chosen = min(bids, key=lambda bid: _cost_s(ask, bid, home))
        kept = 0.5 ** (1 / (_HALF_LIFE * len(bids)))
        self._loads = {bid.replica: kept * self._loads.get(bid.replica, 0) for bid in bids}
        self._loads[chosen.replica] += ask.length
        return chosen

    def _two(self, bids: Sequence[Bid[R]]) -> list[Bid[R]]:
        """The lightest of all would draw every cold request until its load began to show."""
        first = next(self._turns)
        second = first + self._random.randrange(1, max(2, len(bids)))
        return [bids[first % len(bids)], bids[second % len(bids)]]

    def _lightest(self, bids: Sequence[Bid[R]]) -> Bid[R]:
        least_s = min(bid.queue_s for bid in bids)
        ready = [bid for bid in bids if bid.queue_s <= least_s + SLACK_TOKENS * bid.token_s]
        return min(ready, key=lambda bid: self._loads.get(bid.replica, 0))

    def _replicas_due(self, ask: RoutingQuery, resume: int, replicas: int) -> int:
        """A prefix that conversations branch from is due its share of the replicas, as long as at
        most every second branch pays for a copy."""
        prefix = ask.key(resume)
        earlier = self._latest.get(prefix)
        self._latest[prefix] = ask.settled, ask.key(ask.settled)
        if not earlier or (earlier[0] <= ask.length and ask.key(earlier[0]) == earlier[1]):
            return 1
        self._start(prefix, replicas)
        branches = self._starts.count(prefix) + 1
        return min(math.ceil(replicas * branches / (len(self._starts) + 1)), 1 + branches // 2)

    def _start(self, prefix: Hashable, replicas: int) -> None:
        self._starts.append(prefix)
        while len(self._starts) > _STARTS * replicas:
            self._starts.popleft()


def _cost_s(ask: RoutingQuery, bid: Bid[R], home: Bid[R]) -> float:
    """The time to its first token. For a move, what it would recompute and the queue that it would
    join count twice, since it also holds up others. A history that has been lost counts too: a
    replica learns what to keep only from conversations that come back to it."""
    at_stake = max(0, home.saved - bid.saved, home.history - bid.saved)
    slack_s = SLACK_TOKENS * max(bid.token_s, home.token_s)
    moving_s = 0 if bid is home else bid.queue_s + at_stake * bid.token_s + slack_s
    return bid.queue_s + bid.own_s(ask.length) + moving_s


def make_routing(name: str) -> RoutingPolicy[R]:
    return RoundRobinPolicy() if name == "round-robin" else AffinityPolicy()
