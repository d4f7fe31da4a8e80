"""Simulated replicas, behind the router's own policy."""

from dataclasses import replace

from warmturn.cache.checkpoint import prompt_offers, turn_start
from warmturn.cache.keys import TokenKeys
from warmturn.cache.report import Report, in_fleet
from warmturn.plan.clairvoyant import Future
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.setup import Case, Setup
from warmturn.plan.tier import SimulatedRequest
from warmturn.router.affinity import AffinityTable
from warmturn.router.policy import Bid, RoutingPolicy, RoutingQuery, make_routing
from warmturn.workload.trace import TraceEntry, TraceEvent


class Fleet:
    """Sends each request to one of the replicas. A plan of a single server is a fleet of one."""

    def __init__(self, setup: Setup, case: Case, entries: list[TraceEntry], future: Future | None):
        self.replicas = [
            SimulatedReplica(setup, case, entries, future) for _ in range(setup.replicas)
        ]
        self._routing: RoutingPolicy[SimulatedReplica] = make_routing(setup.routing)
        self._affinity = AffinityTable[SimulatedReplica]()
        self._per_id = setup.layout.tokens_per_id
        self._costs = setup.speeds.cost_model()
        self._free_s = dict.fromkeys(self.replicas, 0.0)  # When each will be through its prefills.
        # How far any replica could have resumed a request, and how much of it any had been sent.
        self._elsewhere: dict[SimulatedRequest, tuple[int, int]] = {}

    def arrive(self, entry: TraceEntry, now_s: float) -> tuple[SimulatedReplica, SimulatedRequest]:
        if len(self.replicas) == 1:
            return self.replicas[0], self.replicas[0].arrive(entry, now_s)
        query, bids, known = self._collect_bids(entry, now_s)
        keys = TokenKeys(entry.all_ids[: entry.prompt_ids], entry.salt)
        home, ids = self._affinity.take(keys)
        bids = [replace(b, history=ids * self._per_id) if b.replica is home else b for b in bids]
        bid = self._routing.choose(query, bids)
        self._affinity.put(keys, query.settled // self._per_id, bid.replica)
        self._free_s[bid.replica] = now_s + bid.wait_s + bid.own_s(query.length)
        request = bid.replica.arrive(entry, now_s)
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
