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
from typing import Any, NamedTuple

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
from warmturn.router.recorder import FinishedRequest, TurnRecorder
from warmturn.router.registry import ReplicaRegistry
from warmturn.router.replica import InFlightRequest, Replica
from warmturn.router.response_parser import ResponseParser
from warmturn.router.watcher import TIMEOUT_S, ReplicaWatcher
from warmturn.server import thread_pools
from warmturn.workload.tracing import Tracer, check_writable

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 4  # less than uvicorn and llama-server keep theirs
_START_S = 30
_REMEMBERED_IDS = 1 << 17  # of stored responses and their items


class Assignment(NamedTuple):
    """A replica, and its part of one request."""

    replica: Replica
    in_flight: InFlightRequest


class RequestRouter:
    """Assigns each request to a replica, and owns all that the router knows and records."""

    def __init__(self, options: RouterOptions):
        self.options = options
        eighth_bytes = options.index_bytes // 8
        if options.trace_log is not None:
            check_writable(options.trace_log)
        self.reader = PromptReader(
            options.access, options.model, options.chat_template, eighth_bytes
        )
        self.monitor = Monitor(options.model or "router")
        tracer = None if options.trace_log is None else Tracer(options.trace_log, None)
        eighth_keys = eighth_bytes // KEY_BYTES
        self.recorder = TurnRecorder(
            self.reader, self.monitor, tracer, options.explain_text, eighth_keys
        )
        self._most_keys = 4 * eighth_keys
        self._serving: RoutingPolicy[Replica] = make_routing(options.routing)
        self._prefilling: RoutingPolicy[Replica] = make_routing(options.routing)
        self._holders = FIFOCache[int, str](_REMEMBERED_IDS)  # URLs, by the hash of a stored id.
        self._affinity = AffinityTable[list[str]]()  # The URL of each assigned replica.
        self.counters = Counter(retries=0)
        self.running = 0
        self.via = f"1.1 warmturn-{secrets.token_hex(8)}"

    def start(self) -> None:
        """Opens the HTTP client and the registry. Call it on the event loop."""
        self.client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
        )
        key = self.options.operator_key
        tenant_header = self.options.access.tenant_header

        def watcher(replica: Replica) -> ReplicaWatcher:
            admit = self.replicas.admit
            return ReplicaWatcher(replica, self.client, key, tenant_header, self.reader, admit)

        self.replicas: ReplicaRegistry = ReplicaRegistry(
            self._most_keys, watcher, self._forget_model
        )

    def _forget_model(self) -> None:
        self.reader.forget_model()
        self.recorder.reset()

    async def wait_until_ready(self) -> None:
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
        """The replicas that can serve a request now."""
        return [each for each in self._up(excluded) if each.role != "prefill"]

    async def assign(
        self, prompt: RoutedPrompt, excluded: Collection[Replica]
    ) -> tuple[RoutedPrompt, list[Assignment]]:
        """Chooses the replica that serves a request, and then any worker that prefills for it.

        Rendering a long history takes far longer than all else. So the prompt is returned still
        unrendered if only one replica can serve, or if one can resume where the last turn ended.
        """
        candidates = self._serving_candidates(prompt, excluded)
        bids = self._bids(prompt, candidates)
        is_found = 0 < prompt.settled < max(bid.resume for bid in bids) + KEY_TOKENS
        is_alone = len(bids) == 1 and candidates[0].role != "decode"
        if prompt.parsed and not (is_found or is_alone):
            render = partial(self.reader.render, prompt)
            prompt = await thread_pools.for_body(prompt.size_bytes, render)
            bids = self._bids(prompt, self._serving_candidates(prompt, excluded))
        homes, history = self._affinity.take(prompt.keys)
        serving = self._choose(self._serving, prompt, bids, homes, history)
        if not (workers := self._workers_for(serving.replica)):
            return prompt, [serving]
        serving.in_flight.tokens = 0
        bids = self._bids(prompt, workers)
        return prompt, [serving, self._choose(self._prefilling, prompt, bids, homes, history)]

    def finish(
        self,
        prompt: RoutedPrompt,
        assignments: list[Assignment],
        response: ResponseParser,
        arrived_s: float,
        first_token_s: float | None,
    ) -> None:
        """Ends a request on its replicas. Once the recorder has rendered its prompt, the router
        remembers that they hold it."""
        now_s = time.monotonic()
        for replica, in_flight in assignments:
            replica.end(in_flight, prompt.is_generation and response.has_output, now_s)

        def remember(rendered: RoutedPrompt) -> None:
            if response.has_output:
                for replica, in_flight in assignments:
                    replica.settle(
                        in_flight, rendered.keys, rendered.settled, response.prompt_tokens
                    )
                urls = [replica.url for replica, _ in assignments]
                self._affinity.put(rendered.keys, rendered.settled, urls)

        if prompt.is_generation:
            other_resume = assignments[0].in_flight.other_resume
            finished = FinishedRequest(
                prompt, response, other_resume, arrived_s, first_token_s, now_s
            )
            self.recorder.add(finished, remember)

    def note_cache_reset(self) -> None:
        """Call when every replica has emptied its device's cache."""
        self.recorder.reset()
        for replica in self.replicas:
            replica.approximate_index.clear("device")

    def note_holder(self, stored_id: str, replica: Replica) -> None:
        """Records which replica stores a response or an item of the Responses API."""
        self._holders[hash(stored_id)] = replica.url

    async def status(self) -> dict[str, Any]:
        """The body of `/cache`, in the shape of a server's. The tiers are summed over the
        replicas."""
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
            "running": self.running,
            "waiting": 0,
            "counters": dict(self.counters) | {"unexplained_turns": self.recorder.skipped},
            "replicas": [each.describe() for each in self.replicas],
        }

    def _up(self, excluded: Collection[Replica]) -> list[Replica]:
        return [r for r in self.replicas if not (r.fault or r.is_draining or r in excluded)]

    def _workers_for(self, replica: Replica) -> list[Replica]:
        """The prefill workers that can hand state to this replica."""
        own = replica.identity
        if replica.role != "decode" or not own.handover_key:
            return []
        return [r for r in self._up(()) if r.role == "prefill" and own.takes_state_from(r.identity)]

    def _serving_candidates(
        self, prompt: RoutedPrompt, excluded: Collection[Replica]
    ) -> list[Replica]:
        holder = self.replicas.get(self._holders.get(hash(prompt.stored_id), ""))
        if holder and not holder.fault and holder not in excluded:  # even if it is draining
            return [holder]
        if not (candidates := self.candidates(excluded)):
            raise RequestError("no replica is available", code="unavailable")
        return candidates

    def _bids(self, prompt: RoutedPrompt, candidates: list[Replica]) -> list[Bid[Replica]]:
        speeds = [each.token_s for each in self.replicas if each.token_s]
        usual_s = median(speeds) if speeds else None
        now_s = time.monotonic()
        return [each.bid(prompt.keys, usual_s, now_s) for each in candidates]

    def _choose(
        self,
        routing: RoutingPolicy[Replica],
        prompt: RoutedPrompt,
        bids: list[Bid[Replica]],
        homes: list[str] | None,
        history: int,
    ) -> Assignment:
        keys = prompt.keys
        now_s = time.monotonic()
        bids = [replace(b, history=history) if b.replica.url in (homes or ()) else b for b in bids]
        if len(bids) > 1 and len(keys.ids):
            bid = routing.choose(prompt.query, bids)
        else:
            bid = min(bids, key=lambda each: (each.wait_s, len(each.replica.requests)))
        due_s = math.inf if prompt.is_stream else now_s + bid.wait_s + bid.own_s(prompt.length)
        tokens = prompt.length - bid.resume
        further = max((each.resume for each in bids if each.resume > bid.resume), default=0)
        in_flight = InFlightRequest(keys, prompt.settled, tokens, now_s, due_s, bid.resume, further)
        bid.replica.begin(in_flight)
        return Assignment(bid.replica, in_flight)
