"""The router's state, and where each request goes."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import aiohttp
from cachetools import FIFOCache

from warmturn.cache.keys import KEY_TOKENS
from warmturn.errors import RequestError
from warmturn.observe.monitor import Monitor
from warmturn.router.affinity import AffinityTable
from warmturn.router.index import KEY_BYTES
from warmturn.router.options import RouterOptions
from warmturn.router.policy import Bid, RoutingPolicy, make_routing
from warmturn.router.prompts import PromptReader, RoutedPrompt
from warmturn.router.recorder import TurnRecorder
from warmturn.router.registry import ReplicaRegistry
from warmturn.router.replica import InFlightRequest, Replica
from warmturn.router.watcher import PATIENCE_S, ReplicaWatcher
from warmturn.server import thread_pools
from warmturn.workload.tracing import Tracer, check_writable

log = logging.getLogger(__name__)

Legs = list[tuple[Replica, InFlightRequest]]
"""The replica that serves a request, and then any that prefills for that one."""

_KEEP_ALIVE_S = 4  # less than uvicorn and llama-server keep theirs
_START_S = 30
_REMEMBERED_IDS = 1 << 17  # of stored responses and their items


class RequestRouter:
    def __init__(self, options: RouterOptions):
        self.options, eighth_bytes = options, options.index_bytes // 8
        if options.trace_log is not None:
            check_writable(options.trace_log)
        self.reader = PromptReader(
            options.access, options.model, options.chat_template, eighth_bytes
        )
        self.monitor = Monitor(options.model or "router")
        tracer = None if options.trace_log is None else Tracer(options.trace_log, None)
        keys = eighth_bytes // KEY_BYTES
        self.recorder = TurnRecorder(self.reader, self.monitor, tracer, options.explain_text, keys)
        self._most_keys = 4 * keys
        self._serving: RoutingPolicy[Replica] = make_routing(options.routing)
        self._prefilling: RoutingPolicy[Replica] = make_routing(options.routing)
        self._holders = FIFOCache[int, str](_REMEMBERED_IDS)  # URLs, by the hash of a stored id.
        self.homes = AffinityTable[list[str]]()  # the URL of each leg
        self.counters = Counter(retries=0)
        self.in_flight, self.via = 0, f"1.1 warmturn-{secrets.token_hex(8)}"

    def start(self) -> None:
        """Call on the event loop."""
        self.client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=PATIENCE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
        )
        given = self.client, self.options.operator_key, self.options.access.tenant_header

        def watcher(replica: Replica) -> ReplicaWatcher:
            return ReplicaWatcher(replica, *given, self.reader, self.replicas.admit)

        self.replicas: ReplicaRegistry = ReplicaRegistry(
            self._most_keys, watcher, self._forget_model
        )

    def _forget_model(self) -> None:
        self.reader.forget_model()
        self.recorder.reset()

    async def get_ready(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.replicas.have_been_tried(), _START_S)
        if not self.reader.is_exact:
            log.warning(
                "Tokens are estimated until a warmturn replica answers; --model counts them"
            )

    async def close(self) -> None:
        self.replicas.close()
        await self.client.close()
        self.recorder.close()

    def candidates(self, excluded: Collection[Replica] = ()) -> list[Replica]:
        return [each for each in self._up(excluded) if each.role != "prefill"]

    async def place(
        self, reading: RoutedPrompt, excluded: Collection[Replica]
    ) -> tuple[RoutedPrompt, Legs]:
        """Rendering a long history takes far longer than all else, so that is left for afterwards
        if one replica alone can serve, or any can resume where the last turn's prompt ended."""
        candidates = self._serving_candidates(reading, excluded)
        bids = self._bids(reading, candidates)
        is_found = 0 < reading.settled < max(bid.resume for bid in bids) + KEY_TOKENS
        is_alone = len(bids) == 1 and candidates[0].role != "decode"
        if reading.glance and not (is_found or is_alone):
            reading = await thread_pools.for_body(
                reading.size_bytes, partial(self.reader.read, reading)
            )
            bids = self._bids(reading, self._serving_candidates(reading, excluded))
        last = self.homes.take(reading.line)
        legs = [self._leg(self._serving, reading, bids, *last)]
        if prefills := self._workers_for(legs[0][0]):
            legs[0][1].tokens = 0
            legs.append(self._leg(self._prefilling, reading, self._bids(reading, prefills), *last))
        return reading, legs

    def note_holder(self, stored_id: str, replica: Replica) -> None:
        self._holders[hash(stored_id)] = replica.url

    async def status(self) -> dict[str, Any]:
        """In the shape of a server's. Its tiers are the totals of those that replicas tell of."""
        tiers: dict[str, dict[str, Any]] = {}
        for replica in self._up(()):
            for name, tier in replica.tiers.items():
                if "capacity_bytes" in tier:
                    total = tiers.setdefault(name, {"used_bytes_by_class": Counter()})
                    total["used_bytes_by_class"].update(tier["used_bytes_by_class"])
                    for key in ("capacity_bytes", "used_bytes", "pinned_bytes"):
                        total[key] = total.get(key, 0) + tier[key]
        return {
            "tiers": tiers,
            "running": self.in_flight,
            "waiting": 0,
            "counters": dict(self.counters) | {"unexplained_turns": self.recorder.skipped},
            "replicas": [each.describe() for each in self.replicas.all.values()],
        }

    def _up(self, excluded: Collection[Replica]) -> list[Replica]:
        replicas = self.replicas.all.values()
        return [r for r in replicas if not (r.fault or r.is_draining or r in excluded)]

    def _workers_for(self, replica: Replica) -> list[Replica]:
        own = replica.identity
        if replica.role != "decode" or not own.handover_key:
            return []
        return [r for r in self._up(()) if r.role == "prefill" and own.takes_state_from(r.identity)]

    def _serving_candidates(
        self, reading: RoutedPrompt, excluded: Collection[Replica]
    ) -> list[Replica]:
        holder = self.replicas.all.get(self._holders.get(hash(reading.stored_id), ""))
        if holder and not holder.fault and holder not in excluded:  # even if it is draining
            return [holder]
        if not (candidates := self.candidates(excluded)):
            raise RequestError("no replica is available", code="unavailable")
        return candidates

    def _bids(self, reading: RoutedPrompt, candidates: list[Replica]) -> list[Bid[Replica]]:
        speeds = [each.token_s for each in self.replicas.all.values() if each.token_s]
        usual_s, now_s = median(speeds) if speeds else None, time.monotonic()
        return [each.bid(reading.line, usual_s, now_s) for each in candidates]

    def _leg(
        self,
        routing: RoutingPolicy[Replica],
        reading: RoutedPrompt,
        bids: list[Bid[Replica]],
        homes: list[str] | None,
        history: int,
    ) -> tuple[Replica, InFlightRequest]:
        line, now_s = reading.line, time.monotonic()
        bids = [replace(b, history=history) if b.replica.url in (homes or ()) else b for b in bids]
        if len(bids) > 1 and len(line.ids):
            bid = routing.choose(reading.ask, bids)
        else:
            bid = min(bids, key=lambda each: (each.wait_s, len(each.replica.flights)))
        due_s = math.inf if reading.is_stream else now_s + bid.wait_s + bid.own_s(reading.length)
        tokens = reading.length - bid.resume
        flight = InFlightRequest(line, reading.settled, tokens, now_s, due_s, bid.resume)
        flight.elsewhere = max(
            (each.resume for each in bids if each.resume > bid.resume), default=0
        )
        bid.replica.begin(flight)
        return bid.replica, flight
