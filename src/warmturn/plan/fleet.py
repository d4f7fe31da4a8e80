"""Replicas, behind the router's own policy."""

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
    def __init__(self, setup: Setup, case: Case, entries: list[TraceEntry], future: Future | None):
        self.machines = [
            SimulatedReplica(setup, case, entries, future) for _ in range(setup.replicas)
        ]
        self._routing: RoutingPolicy[SimulatedReplica] = make_routing(setup.routing)
        self._homes = AffinityTable[SimulatedReplica]()
        self._per_id = setup.layout.tokens_per_id
        self._token_s = 1 / setup.speeds.prefill_tokens_per_s
        self._free_s = dict.fromkeys(self.machines, 0.0)  # when each will be through its prefills
        self._known: dict[
            SimulatedRequest, tuple[int, int]
        ] = {}  # that any could resume at, and had seen

    def arrive(self, entry: TraceEntry, now_s: float) -> tuple[SimulatedReplica, SimulatedRequest]:
        if len(self.machines) == 1:
            return self.machines[0], self.machines[0].arrive(entry, now_s)
        ask, bids, known = self._ask(entry, now_s)
        line = TokenKeys(entry.all_ids[: entry.prompt_ids], entry.salt)
        home, ids = self._homes.take(line)
        bids = [replace(b, history=ids * self._per_id) if b.replica is home else b for b in bids]
        bid = self._routing.choose(ask, bids)
        self._homes.put(line, ask.settled // self._per_id, bid.replica)
        self._free_s[bid.replica] = now_s + bid.wait_s + bid.own_s(ask.length)
        job = bid.replica.arrive(entry, now_s)
        self._known[job] = min(known, max(each.resume for each in bids)), known
        return bid.replica, job

    def explain(self, job: SimulatedRequest, report: Report) -> Report:
        return in_fleet(report, *self._known.pop(job)) if job in self._known else report

    def apply_event(self, event: TraceEvent) -> int:
        """Work in idle time is done where its history is."""
        machines = self.machines
        if event.kind == "idle" and len(machines) > 1:
            machines = [max(self._ask(event.entry, 0)[1], key=lambda bid: bid.resume).replica]
        return sum(machine.apply_event(event) for machine in machines)

    def _ask(
        self, entry: TraceEntry, now_s: float
    ) -> tuple[RoutingQuery, list[Bid[SimulatedReplica]], int]:
        prompt = entry.all_ids[: entry.prompt_ids]
        length = entry.prompt_tokens
        per_id = self._per_id
        bids = []
        known = 0
        for machine, free_s in self._free_s.items():
            start, seen = machine.offer(entry, prompt)
            load_s = machine.load_s(start) + start.replay_tokens * self._token_s
            resume = min(start.position * per_id, length)
            bids.append(Bid(machine, self._token_s, max(0.0, free_s - now_s), resume, load_s))
            known = max(known, min(seen * per_id, length - 1))

        def key(tokens: int) -> int:
            return hash((entry.salt, prompt[: tokens // per_id].tobytes()))

        settled = turn_start(prompt_offers(len(prompt), entry.boundaries)) if len(prompt) else 0
        return RoutingQuery(length, settled * per_id, key), bids, known
