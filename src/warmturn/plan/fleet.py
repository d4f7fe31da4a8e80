"""Simulated replicas, behind the router's own policy."""

from collections import Counter
from dataclasses import replace

from warmturn.cache.checkpoint import prompt_offers, turn_start
from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.report import Report, in_fleet
from warmturn.cache.sharing import History, Room, SharedCache
from warmturn.plan.clairvoyant import Future
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.setup import PEER, Case, Setup
from warmturn.plan.tier import SimulatedRequest, SimulatedTier
from warmturn.router.affinity import AffinityTable
from warmturn.router.policy import Bid, RoutingPolicy, RoutingQuery, make_routing, with_loans
from warmturn.workload.trace import TraceEntry, TraceEvent

FULL, WINDOW, RECURRENT = StateClass


class Fleet:
    """Sends each request to one of the replicas. A plan of a single server is a fleet of one."""

    def __init__(self, setup: Setup, case: Case, entries: list[TraceEntry], future: Future | None):
        self.replicas = [
            SimulatedReplica(setup, case, entries, future) for _ in range(setup.replicas)
        ]
        self._routing: RoutingPolicy[SimulatedReplica] = make_routing(setup.routing)
        self.affinity = AffinityTable[SimulatedReplica]()
        self._per_id = setup.layout.tokens_per_id
        self._costs = setup.speeds.cost_model()
        self._free_s = dict.fromkeys(self.replicas, 0.0)  # When each will be through its prefills.
        # How far any replica could have resumed a request, and how much of it any had been sent.
        self._elsewhere: dict[SimulatedRequest, tuple[int, int]] = {}
        self._layout = setup.layout
        self.now_s = 0.0
        self.spilled_bytes = Counter[StateClass]()
        self.shared = {
            replica: SharedCache(replica.tiers[0].cache, _Peers(self, replica))
            for replica in (self.replicas if setup.has_peers else ())
        }

    def arrive(self, entry: TraceEntry, now_s: float) -> tuple[SimulatedReplica, SimulatedRequest]:
        if len(self.replicas) == 1:
            return self.replicas[0], self.replicas[0].arrive(entry, now_s)
        self.now_s = now_s
        query, bids, known = self._collect_bids(entry, now_s)
        if self.shared:
            bids = with_loans(bids, self._transfer_s)
        keys = TokenKeys(entry.all_ids[: entry.prompt_ids], entry.salt)
        home, ids = self.affinity.take(keys)
        bids = [replace(b, history=ids * self._per_id) if b.replica is home else b for b in bids]
        bid = self._routing.choose(query, bids)
        self.affinity.put(keys, query.settled // self._per_id, bid.replica)
        self._free_s[bid.replica] = now_s + bid.wait_s + bid.own_s(query.length)
        if self.shared:
            self.shared[bid.replica].note_salt(entry.salt)
        if bid.loan and (
            last_turn := self.shared[bid.loan.lender].give_up_lent(keys.ids, entry.salt, now_s)
        ):
            self.shared[bid.replica].import_turn(keys.ids, entry.salt, last_turn, now_s)
        request = bid.replica.arrive(entry, now_s)
        request.lent_until = (
            min(-(-bid.loan.resume // self._per_id), entry.limit) if bid.loan else 0
        )
        self._elsewhere[request] = min(known, max(each.resume for each in bids)), known
        return bid.replica, request

    def note_busy(self, replica: SimulatedReplica, until_s: float) -> None:
        """Corrects the router's guess of a queue, as the replica's status would."""
        self._free_s[replica] = max(self._free_s[replica], until_s)

    def explain(self, request: SimulatedRequest, report: Report) -> Report:
        """Corrects the causes in one replica's report by what the other replicas had."""
        elsewhere = self._elsewhere.pop(request, None)
        return in_fleet(report, *elsewhere) if elsewhere else report

    def apply_event(self, event: TraceEvent) -> int:
        """An idle prefill runs where its history is. Returns how many tokens it took."""
        replicas = self.replicas
        if event.kind == "idle" and len(replicas) > 1:
            _, bids, _ = self._collect_bids(event.entry, 0)
            replicas = [max(bids, key=lambda bid: bid.resume).replica]
        return sum(replica.apply_event(event) for replica in replicas)

    def _transfer_s(self, borrower: Bid[SimulatedReplica], lender: Bid[SimulatedReplica]) -> float:
        size_bytes = self._layout.resume_bytes(borrower.resume, lender.resume)
        return self._costs.load_s({PEER: size_bytes})

    def _collect_bids(
        self, entry: TraceEntry, now_s: float
    ) -> tuple[RoutingQuery, list[Bid[SimulatedReplica]], int]:
        """Also returns how many of the prompt's tokens any replica has been sent before."""
        prompt = entry.all_ids[: entry.prompt_ids]
        length = entry.prompt_tokens
        per_id = self._per_id
        costs = self._costs
        bids = []
        known = 0
        for replica, free_s in self._free_s.items():
            option, seen = replica.preview(entry, prompt)
            load_s = costs.load_s(option.bytes_by_tier()) + costs.prefill_s(option.replay_tokens)
            resume = min(option.position * per_id, length)
            wait_s = max(0.0, free_s - now_s)
            bids.append(Bid(replica, costs.prefill_s_per_token, wait_s, resume, load_s))
            known = max(known, min(seen * per_id, length - 1))

        def key(tokens: int) -> int:
            return hash((entry.salt, prompt[: tokens // per_id].tobytes()))

        settled = turn_start(prompt_offers(len(prompt), entry.boundaries)) if len(prompt) else 0
        return RoutingQuery(length, settled * per_id, key), bids, known


class _Peers:
    """The other replicas of a fleet, to which one spills in no time."""

    def __init__(self, fleet: Fleet, own: SimulatedReplica):
        self._fleet = fleet
        self._own = own

    def rooms(self) -> dict[SimulatedReplica, Room]:
        """As in a server, a replica that has a tier below its device spills nothing."""
        shared = {} if self._own.offload_tiers else self._fleet.shared
        return {
            peer: own.room(self._now_s) for peer, own in shared.items() if peer is not self._own
        }

    def send(self, peer: SimulatedReplica, history: History) -> bool:
        device = peer.tiers[0]
        assert isinstance(device, SimulatedTier)
        if turn := self._fleet.shared[peer].accept(history, self._now_s):
            device.adopt(history, turn)
            self._fleet.affinity.move(history.key, lambda _: peer)
        layout = device.layout
        spilled = self._fleet.spilled_bytes
        spilled[FULL] += layout.size_bytes(FULL, len(history.ids))
        for position in history.resume_points:
            spilled[WINDOW] += layout.size_bytes(WINDOW, position - layout.tail_start(position))
            spilled[RECURRENT] += layout.recurrent_bytes
        return True

    @property
    def _now_s(self) -> float:
        return max(self._fleet.now_s, self._own.tiers[0].cache.forecast.now_s)
