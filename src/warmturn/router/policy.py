"""The routing policies. The router, the Ray application and the planner all run these."""

import math
import random
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Generic, NamedTuple, Protocol, TypeVar

from cachetools import LRUCache

R = TypeVar("R", bound=Hashable)

SLACK_TOKENS = 512  # A queue's length is known only to within about a step.
_CHANCE_TOKENS = 32  # Unrelated prompts may share so many tokens by chance.
_LEAST_LOAN_TOKENS = 64
_HALF_LIFE = 20  # A replica's measured load halves after so many requests per replica.
_STARTS = 16  # A prefix's share is taken over so many new conversations per replica.
_REMEMBERED_PREFIXES = 1 << 16


class RoutingQuery(NamedTuple):
    """What a routing policy knows of a prompt."""

    length: int
    settled: int  # The conversation's next prompt will begin with so many of these tokens.
    key: Callable[[int], Hashable]  # Gives the key of a prefix of that length.


@dataclass(frozen=True, slots=True)
class Loan(Generic[R]):
    """State that a replica would load from a peer, instead of resuming from its own."""

    lender: R
    resume: int
    load_s: float


@dataclass(frozen=True, slots=True)
class Bid(Generic[R]):
    """One replica's estimate of what a request would cost there."""

    replica: R
    token_s: float  # The time to prefill one token.
    wait_s: float = 0.0  # The time until the work that it already has is done.
    resume: int = 0  # The position at which the prompt would resume.
    load_s: float = 0.0  # The time to bring the state for that onto the device.
    history: int = 0  # The length of the conversation's last prompt, if that was sent here.
    shared_s: float = 0.0  # The part of `wait_s` that computes a prefix of this prompt.
    loan: Loan[R] | None = None  # It is set only if it saves more than the replica's own state.

    @property
    def queue_s(self) -> float:
        """The wait, less the time spent on this prompt's own prefix. A replica computes a popular
        prefix in order to attract the prompts that share it, so that work must not repel them."""
        return self.wait_s - self.shared_s

    @property
    def saved(self) -> float:
        """The tokens of prefill that the cache saves, less what loading costs in tokens."""
        return self.resume - self.load_s / self.token_s

    @property
    def saved_with_loan(self) -> float:
        return self.loan.resume - self.loan.load_s / self.token_s if self.loan else self.saved

    def own_s(self, length: int) -> float:
        """The time to load and prefill a prompt of that length, without the wait."""
        return (length - self.saved_with_loan) * self.token_s


def with_loans(
    bids: Sequence[Bid[R]], transfer_s: Callable[[Bid[R], Bid[R]], float | None]
) -> list[Bid[R]]:
    """Lets each replica borrow from the one that has the most, where that beats recomputing.

    `transfer_s` takes the bids of a borrower and a lender, and is None if they cannot share.
    """
    # A prefix that is still being computed cannot be lent.
    lender = max(bids, key=lambda bid: -math.inf if bid.shared_s else bid.saved)

    def with_loan(bid: Bid[R]) -> Bid[R]:
        if lender.shared_s or lender.resume - bid.resume < _LEAST_LOAN_TOKENS:
            return bid
        if (load_s := transfer_s(bid, lender)) is None:
            return bid
        borrowing = replace(bid, loan=Loan(lender.replica, lender.resume, lender.load_s + load_s))
        return borrowing if borrowing.saved_with_loan > bid.saved else bid

    return list(map(with_loan, bids))


class RoutingPolicy(Protocol[R]):
    """Chooses one of the replicas' bids for a request."""

    def choose(self, query: RoutingQuery, bids: Sequence[Bid[R]]) -> Bid[R]: ...


class RoundRobinPolicy(Generic[R]):
    """Takes the replicas in turn."""

    def __init__(self) -> None:
        self._turns = count()

    def choose(self, query: RoutingQuery, bids: Sequence[Bid[R]]) -> Bid[R]:
        return bids[next(self._turns) % len(bids)]


class AffinityPolicy(Generic[R]):
    """Cache-aware routing. A conversation stays with its history unless the queue there costs more
    than a move. Cold prompts are balanced, and a popular prefix is copied to more replicas."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._turns = count()
        self._loads: dict[R, float] = {}  # recent prompt tokens
        self._starts: deque[Hashable] = deque()  # the prefix that each began from
        # By prefix, the settled length and the key of the last prompt that resumed from it.
        self._latest = LRUCache[Hashable, tuple[int, Hashable]](_REMEMBERED_PREFIXES)

    def choose(self, query: RoutingQuery, bids: Sequence[Bid[R]]) -> Bid[R]:
        best = max(bids, key=lambda bid: bid.saved)
        chance = min(_CHANCE_TOKENS, query.length - best.resume)
        held = [bid.resume for bid in bids if bid.resume >= best.resume - chance]
        homes = [bid for bid in bids if bid.saved >= best.saved - chance]
        home = max(homes, key=lambda bid: bid.history)
        history = max(bid.history for bid in bids)
        # More than half of a conversation's last prompt is more than a shared system prompt, as a
        # rule. A replica that has so much, and was not sent that prompt, has adopted the history.
        if not home.history and 2 * home.resume > history > 0:
            home = replace(home, history=history)
        if home.history:
            chosen = min(bids, key=lambda bid: _cost_s(query, bid, home))
        elif best.resume <= chance:
            self._start(None, len(bids))
            chosen = self._lightest(self._two(bids))
        elif len(held) < self._replicas_due(query, min(held), len(bids)):
            chosen = self._lightest(bids)
        else:
            home = self._lightest(homes)
            chosen = min(bids, key=lambda bid: _cost_s(query, bid, home))
        kept = 0.5 ** (1 / (_HALF_LIFE * len(bids)))
        self._loads = {bid.replica: kept * self._loads.get(bid.replica, 0) for bid in bids}
        self._loads[chosen.replica] += query.length
        return chosen

    def _two(self, bids: Sequence[Bid[R]]) -> list[Bid[R]]:
        """Picks two bids. Always taking the lightest would send every cold request to one replica
        until its load began to show."""
        first = next(self._turns)
        second = first + self._random.randrange(1, max(2, len(bids)))
        return [bids[first % len(bids)], bids[second % len(bids)]]

    def _lightest(self, bids: Sequence[Bid[R]]) -> Bid[R]:
        least_s = min(bid.queue_s for bid in bids)
        ready = [bid for bid in bids if bid.queue_s <= least_s + SLACK_TOKENS * bid.token_s]
        return min(ready, key=lambda bid: self._loads.get(bid.replica, 0))

    def _replicas_due(self, query: RoutingQuery, resume: int, replicas: int) -> int:
        """How many replicas should hold this prefix. It is due its share of the new conversations,
        as long as at most every second one pays for a copy."""
        prefix = query.key(resume)
        earlier = self._latest.get(prefix)
        self._latest[prefix] = query.settled, query.key(query.settled)
        if not earlier or (earlier[0] <= query.length and query.key(earlier[0]) == earlier[1]):
            return 1
        self._start(prefix, replicas)
        branches = self._starts.count(prefix) + 1
        return min(math.ceil(replicas * branches / (len(self._starts) + 1)), 1 + branches // 2)

    def _start(self, prefix: Hashable, replicas: int) -> None:
        self._starts.append(prefix)
        while len(self._starts) > _STARTS * replicas:
            self._starts.popleft()


def _cost_s(query: RoutingQuery, bid: Bid[R], home: Bid[R]) -> float:
    """Estimates the time to the first token, with a penalty for leaving `home`.

    For a move, the recomputation and the new queue count twice, since it also holds up others.
    History that `home` has evicted counts too: a replica learns what to keep only from
    conversations that come back to it.
    """
    at_stake = max(0, max(home.saved, home.history) - bid.saved_with_loan)
    slack_s = SLACK_TOKENS * max(bid.token_s, home.token_s)
    moving_s = 0 if bid.replica is home.replica else bid.queue_s + at_stake * bid.token_s + slack_s
    return bid.queue_s + bid.own_s(query.length) + moving_s


def make_routing(name: str) -> RoutingPolicy[R]:
    return RoundRobinPolicy() if name == "round-robin" else AffinityPolicy()
