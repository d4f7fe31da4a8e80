"""All that the router knows of one replica, and what it bids for a request."""

import asyncio
import errno
import logging
import math
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp

from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.layout import Layout, StateClass
from warmturn.offload.cost import CostModel
from warmturn.router.address import ReplicaAddress
from warmturn.router.identity import ReplicaIdentity
from warmturn.router.index import TIERS, CacheIndex, IndexKey, ResumeSearch
from warmturn.router.policy import SLACK_TOKENS, Bid, Loan
from warmturn.server.peers.messages import OwnRoom

log = logging.getLogger(__name__)

_COUNTS = ("requests", "prompt_tokens", "resyncs", "adoptions")
_UNMEASURED_TOKEN_S = 1e-3
_UNMEASURED_BYTE_S = 1e-9
_SILENCE_S = 30  # Once a replica is down, a request gives up after a silence of this length.
PLAIN_LAYOUT = Layout(1)  # Only full KV, which is assumed until a replica says otherwise.


@dataclass(eq=False)
class InFlightRequest:
    """A request that has been sent to a replica."""

    keys: TokenKeys
    settled: int
    tokens: int  # How many the replica is expected to prefill.
    sent_s: float
    due_s: float  # When its first token is expected. It is infinite for a stream, which shows that.
    resume: int = 0  # Where that prefill begins.
    other_resume: int = 0  # Where another replica could have resumed, if that is further.
    loan: "Loan[Replica] | None" = None
    prefilled_s: float = math.inf
    has_begun: bool = False
    _deadline: asyncio.Timeout | None = None

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Wraps a wait for the replica, so that `give_up_at` can end it with a `TimeoutError`."""
        async with asyncio.timeout(None) as self._deadline:
            try:
                yield
            finally:
                self._deadline = None

    def give_up_at(self, when_s: float) -> None:
        if self._deadline and not self._deadline.expired():
            due_s = self._deadline.when()
            self._deadline.reschedule(when_s if due_s is None else min(when_s, due_s))

    def is_queued(self, now_s: float) -> bool:
        return now_s < min(self.due_s, self.prefilled_s)

    def queued_before(self, end: int, now_s: float) -> int:
        """Counts the tokens before `end` that the replica has yet to prefill for it."""
        return min(self.tokens, max(0, end - self.resume)) if self.is_queued(now_s) else 0


@dataclass(eq=False)
class Replica:
    """One server behind the router: its health, its queue and what it has cached."""

    address: ReplicaAddress
    index: CacheIndex  # What its events have announced.
    approximate_index: CacheIndex  # What it has been sent, where its events do not say.
    remote: CacheIndex  # The remote tier, which replicas of one model and numerics share.
    role: str
    inexact_remotes: list[CacheIndex] = field(default_factory=list)  # For --reuse-inexact.
    source: Literal["events", "zmq", "memory"] = "memory"
    layout: Layout = PLAIN_LAYOUT
    replay_tokens: int | None = None
    fault: str | None = "it has not answered yet"
    identity: ReplicaIdentity = field(default_factory=ReplicaIdentity)  # As it last answered.
    first_root: str | None = None  # The folder that it first reported for its current model.
    salted_routes: frozenset[str] | None = None  # Set if bodies need the tenant as `cache_salt`.
    is_draining: bool = False
    own_room: OwnRoom | None = None  # It is set while the replica shares histories with its peers.
    peer_count: int = 0  # It has been told the room of this many.
    has_handed_on: bool = False  # It is draining, and its peers have been given its histories.
    lost: asyncio.Event = field(default_factory=asyncio.Event)
    requests: set[InFlightRequest] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    _status: dict[str, Any] = field(default_factory=dict)
    _outside_load: tuple[int, int] = (0, 0)  # Queued tokens and sequences that bypassed the router.
    # Requests whose prompts it is assumed to hold, until its events have been read.
    _assumed: set[InFlightRequest] = field(default_factory=set)

    @property
    def url(self) -> str:
        return self.address.url

    @property
    def is_up(self) -> bool:
        """Whether it takes new requests."""
        return not (self.fault or self.is_draining)

    @property
    def token_s(self) -> float | None:
        return self._status.get("prefill_s_per_token")

    @property
    def tiers(self) -> dict[str, Any]:
        return dict(self._status.get("tiers", {}))

    @property
    def can_be_forgotten(self) -> bool:
        has_histories = self.own_room and not (self.has_handed_on or self.fault)
        return self.is_draining and not (self.requests or has_histories)

    def takes_history_from(self, other: "Replica") -> bool:
        both_share = self.own_room and other.own_room and other is not self
        return bool(both_share) and self.identity.takes_state_from(other.identity)

    def bid(self, keys: TokenKeys, usual_token_s: float | None, now_s: float) -> "Bid[Replica]":
        """Estimates where the prompt would resume here, and how long it would wait."""
        token_s = self.token_s or usual_token_s or _UNMEASURED_TOKEN_S
        shared = {each: _shared_prefix(keys, each) for each in self._assumed}
        points = [(0, 0.0), *((length, 0.0) for length in shared.values())]
        # A shorter prefix on the device can beat a longer one below it, so each has its own search.
        device = CostModel(token_s, {"device": 0.0})
        searches = [
            ResumeSearch(keys, [self.approximate_index], PLAIN_LAYOUT, device),
            ResumeSearch(keys, [self.index], self.layout, device, self.replay_tokens),
        ]
        read_s_per_byte = {
            name: tier.get("load_s_per_byte") or 0.0
            for name, tier in self.tiers.items()
            if name in TIERS and tier.get("up", True)
        }
        costs = CostModel(token_s, read_s_per_byte)
        if len(read_s_per_byte) > 1:
            indexes = [self.index, self.remote, *self.inexact_remotes]
            searches.append(ResumeSearch(keys, indexes, self.layout, costs, self.replay_tokens))
        points += (point for search in searches for point in search.resume_points())
        resume, load_s = max(points, key=lambda point: costs.prefill_s(point[0]) - point[1])
        shared_s = costs.prefill_s(
            sum(each.queued_before(end, now_s) for each, end in shared.items())
        )
        return Bid(self, token_s, self._wait_s(token_s, now_s), resume, load_s, shared_s=shared_s)

    def begin(self, in_flight: InFlightRequest) -> None:
        self.requests.add(in_flight)
        if len(in_flight.keys.ids):
            self._assumed.add(in_flight)

    def end(self, in_flight: InFlightRequest, is_served: bool, now_s: float) -> None:
        """Ends a request. If it was served, `settle` must follow."""
        self.requests.discard(in_flight)
        in_flight.prefilled_s = min(in_flight.prefilled_s, now_s)
        if not is_served:
            self._assumed.discard(in_flight)

    def settle(
        self, in_flight: InFlightRequest, keys: TokenKeys, settled: int, counted: int | None
    ) -> None:
        """Records a served request's rendered prompt. `counted` is the replica's count of its
        tokens."""
        in_flight.keys = keys
        in_flight.settled = settled
        self.counts.update(requests=1, prompt_tokens=len(keys.ids))
        self.index.touch(keys)
        if self.source == "memory" or counted not in (None, len(keys.ids)):
            self._assumed.discard(in_flight)
            self._assume_cached(in_flight)
        elif settled % KEY_TOKENS and not self.layout.recurrent_bytes:
            # Events tell only of whole pages, and a short conversation may have none of its own.
            self.index.add(StateClass.FULL, "device", [IndexKey.at(keys, settled)])

    @property
    def is_behind(self) -> bool:
        """Whether there are events that must have been sent, and may not have been read."""
        return any(each.prefilled_s < math.inf for each in self._assumed)

    def catch_up(self, until_s: float) -> None:
        """Call when all of its events from before `until_s` have been read."""
        for in_flight in [each for each in self._assumed if each.prefilled_s < until_s]:
            self._assumed.remove(in_flight)
            # vLLM's events cannot be placed if they follow blocks from before the router connected.
            if self.source == "zmq" and self.index.masks.keys().isdisjoint(in_flight.keys.chain()):
                self._assume_cached(in_flight)

    def forget(self) -> None:
        """Call when it has emptied its cache."""
        self.index.clear(*TIERS)
        self.approximate_index.clear(*TIERS)
        self._assumed = {each for each in self._assumed if each.prefilled_s == math.inf}

    def update_status(self, status: dict[str, Any], requests: set[InFlightRequest]) -> None:
        """Takes in a response of `/cache`, which may have counted those requests."""
        tokens = status["queued_tokens"] - sum(len(each.keys.ids) for each in requests)
        sequences = status["running"] + status["waiting"] - len(requests)
        self._status = status
        self._outside_load = (max(0, tokens), max(0, sequences))

    def fail(self, cause: object) -> None:
        """Marks it as down, and sets a deadline for each request that is waiting for it."""
        if self.fault != (fault := str(cause) or type(cause).__name__):
            log.warning("Replica %s is down: %s", self.url, fault)
        self.fault = fault
        self.lost.set()
        # A replica that has closed its port has either died, so that its requests break by
        # themselves, or is shutting down and may still finish them.
        has_closed = isinstance(cause, aiohttp.ServerDisconnectedError) or (
            isinstance(cause, OSError) and cause.errno in (errno.ECONNREFUSED, errno.ECONNRESET)
        )
        now_s = asyncio.get_running_loop().time()
        for in_flight in self.requests:
            in_flight.give_up_at(now_s + _SILENCE_S * (in_flight.has_begun or has_closed))

    def describe(self) -> dict[str, Any]:
        state = "down" if self.fault else "draining" if self.is_draining else "up"
        return {
            "url": self.url,
            "role": self.role,
            "state": state,
            "fault": self.fault,
            "known_by": self.source,
            "peers": self.peer_count if self.own_room else 0,
            "in_flight": len(self.requests),
            "queued_tokens": self._queued_tokens(time.monotonic()),
            "tiers": {
                name: {key: tier[key] for key in ("up", "faults", "last_fault") if key in tier}
                for name, tier in self.tiers.items()
            },
            "index_keys": len(self.index.masks) + len(self.approximate_index.masks),
        } | {name: self.counts[name] for name in _COUNTS}

    def _queued_tokens(self, now_s: float) -> int:
        return self._outside_load[0] + sum(
            each.tokens for each in self.requests if each.is_queued(now_s)
        )

    def _wait_s(self, token_s: float, now_s: float) -> float:
        tokens = self._queued_tokens(now_s)
        slots = self._status.get("max_num_seqs", math.inf)
        if (ahead := len(self.requests) + self._outside_load[1] + 1 - slots) <= 0:
            return tokens * token_s
        # A running request is assumed to need as long again as it has had, and at least a second.
        age_s = max([1.0, *(now_s - each.sent_s for each in self.requests)])
        return float(tokens * token_s + ahead / slots * age_s)

    def _assume_cached(self, in_flight: InFlightRequest) -> None:
        """Assumes that it holds a prompt, since no events will say so."""
        if not in_flight.settled:
            return
        pages = enumerate(in_flight.keys.chain(), 1)
        whole = [IndexKey(digest, page * KEY_TOKENS, b"") for page, digest in pages]
        self.approximate_index.add(
            StateClass.FULL, "device", [*whole, IndexKey.at(in_flight.keys, in_flight.settled)]
        )


def transfer_s(borrower: "Bid[Replica]", lender: "Bid[Replica]") -> float | None:
    """How long a loan would take, if there can be one. The lender first ends its current step."""
    replica = borrower.replica
    if not (replica.own_room and replica.takes_history_from(lender.replica)):
        return None
    size_bytes = replica.layout.resume_bytes(borrower.resume, lender.resume)
    step_s = min(lender.wait_s, SLACK_TOKENS * lender.token_s)
    return step_s + size_bytes * (replica.own_room.s_per_byte or _UNMEASURED_BYTE_S)


def _shared_prefix(keys: TokenKeys, in_flight: InFlightRequest) -> int:
    """The length of the prefix that a prompt shares with a request in flight."""
    limit = max(0, len(keys.ids) - 1)
    settled = in_flight.settled
    if settled <= limit and keys.digest(settled) == in_flight.keys.digest(settled):
        return settled
    pages = range(min(limit, len(in_flight.keys.ids)) // KEY_TOKENS)
    ends = range(KEY_TOKENS, (len(pages) + 1) * KEY_TOKENS, KEY_TOKENS)
    return KEY_TOKENS * bisect_left(
        ends, True, key=lambda e: keys.digest(e) != in_flight.keys.digest(e)
    )
