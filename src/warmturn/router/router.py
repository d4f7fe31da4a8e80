"""The router's state, and where each request goes."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import median
from typing import NamedTuple

import aiohttp
from cachetools import FIFOCache

from warmturn.cache.keys import KEY_TOKENS
from warmturn.errors import RequestError
from warmturn.observe.journal import Journal
from warmturn.observe.process_metrics import ProcessMetrics
from warmturn.observe.turn import TurnRecord
from warmturn.protocol.limits import HEADER_BYTES
from warmturn.router.catalog import ModelCatalog
from warmturn.router.index import KEY_BYTES
from warmturn.router.options import RouterOptions
from warmturn.router.policy import Bid, RoutingPolicy, with_loans
from warmturn.router.prompts import RoutedPrompt
from warmturn.router.recorder import FinishedRequest
from warmturn.router.registry import ReplicaRegistry
from warmturn.router.replica import InFlightRequest, Replica, transfer_s
from warmturn.router.routed_model import RoutedModel
from warmturn.router.watcher import TIMEOUT_S, ReplicaWatcher
from warmturn.server import thread_pools

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 4  # less than uvicorn and llama-server keep theirs
_START_S = 30
_REMEMBERED_IDS = 1 << 17  # of stored responses and their items


class Assignment(NamedTuple):
    """A replica, and its part of one request."""

    replica: Replica
    in_flight: InFlightRequest


class Destination(NamedTuple):
    """The replicas that a request may go to."""

    model: RoutedModel
    name: str | None = None  # As the request gave it. Only some replicas may have an adapter.
    spans_models: bool = False  # It asks for a stored response, which any replica may have.


class RequestRouter:
    """Assigns each request to a replica, and owns all that the router knows and records."""

    def __init__(self, options: RouterOptions):
        self.options = options
        self.journal = Journal()
        self.process_metrics = ProcessMetrics()
        self.models = ModelCatalog(options, self.journal)
        self._holders = FIFOCache[int, str](_REMEMBERED_IDS)  # URLs, by the hash of a stored id.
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
            max_field_size=HEADER_BYTES,  # A replica echoes the client's X-Request-Id.
        )
        key = self.options.operator_key
        tenant_header = self.options.access.tenant_header

        def watcher(replica: Replica) -> ReplicaWatcher:
            replicas = self.replicas
            return ReplicaWatcher(
                replica,
                self.client,
                key,
                tenant_header,
                replicas.admit,
                replicas,
                self._note_adoptions,
            )

        most_keys = 4 * (self.options.table_bytes // KEY_BYTES)
        self.replicas: ReplicaRegistry = ReplicaRegistry(most_keys, watcher, self.models)

    async def wait_until_ready(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.replicas.have_been_tried(), _START_S)
        for place, model in enumerate(self.models.served):
            if not model.reader.is_exact:
                log.warning(
                    "Tokens are estimated%s until a warmturn replica answers; %s counts them",
                    f" for {model.name!r}" if place else "",
                    "--model-for" if place else "--model",
                )
        self.models.warn_of_unknown_names()

    async def catch_up(self) -> None:
        """Waits until every request that has ended is recorded."""
        for model in self.models:
            await model.recorder.catch_up()

    async def close(self) -> None:
        self.replicas.close()
        await self.client.close()
        for model in self.models:
            model.recorder.close()

    def destination(self, name: str | None, stored_id: str | None = None) -> Destination:
        """Where a request for that model goes. One that names none follows its stored response."""
        holder = None if name else self._holder(stored_id)
        return Destination(
            (holder and self.models.for_replica(holder)) or self.models.for_request(name), name
        )

    def candidates(
        self, destination: Destination, excluded: Collection[Replica] = ()
    ) -> list[Replica]:
        """The replicas that can serve a request now."""
        model, name, spans_models = destination
        models = self.models if spans_models else [model]
        up = [replica for each in models for replica in each.replicas if replica.is_up]
        named = [each for each in up if name and each.identity.answers_to(name)]
        return [each for each in self.replicas if each in (named or up) and each not in excluded]

    def reported_model(self, replica: Replica) -> RoutedModel | None:
        """The model under which a replica is reported. A prefill worker whose name matches no model
        takes that of its decoders."""
        decoders = (each for each in self.replicas if replica in self._workers_for(each))
        return next(filter(None, map(self.models.for_replica, chain([replica], decoders))), None)

    async def assign(
        self, destination: Destination, prompt: RoutedPrompt, excluded: Collection[Replica]
    ) -> tuple[RoutedPrompt, list[Assignment]]:
        """Chooses the replica that serves a request, and then any worker that prefills for it.

        Rendering a long history takes far longer than all else. So the prompt is returned still
        unrendered if only one replica can serve, or if one can resume where the last turn ended.
        """
        model = destination.model
        candidates = self._serving_candidates(destination, prompt, excluded)
        bids = self._bids(prompt, candidates)
        is_found = 0 < prompt.settled < max(bid.resume for bid in bids) + KEY_TOKENS
        is_alone = len(bids) == 1 and candidates[0].role != "decode"
        if prompt.parsed and not (is_found or is_alone):
            render = partial(model.reader.render, prompt)
            prompt = await thread_pools.for_body(prompt.size_bytes, render)
            bids = self._bids(prompt, self._serving_candidates(destination, prompt, excluded))
        homes, history = model.affinity.take(prompt.keys)
        serving = self._choose(model.serving, prompt, bids, homes, history)
        if not (workers := self._workers_for(serving.replica)):
            return prompt, [serving]
        serving.in_flight.tokens = 0
        bids = self._bids(prompt, workers)
        return prompt, [serving, self._choose(model.prefilling, prompt, bids, homes, history)]

    def finish(
        self, model: RoutedModel, assignments: list[Assignment], finished: FinishedRequest
    ) -> Future[TurnRecord | None] | None:
        """Ends a request on its replicas. Once the recorder has rendered its prompt, the router
        remembers that they hold it. Returns the turn's record to come, if it will have one."""
        prompt = finished.prompt
        response = finished.response
        for replica, in_flight in assignments:
            replica.end(in_flight, prompt.is_generation and response.has_output, finished.ended_s)

        def remember(rendered: RoutedPrompt) -> None:
            if response.has_output:
                for replica, in_flight in assignments:
                    replica.settle(
                        in_flight, rendered.keys, rendered.settled, response.prompt_tokens
                    )
                urls = [replica.url for replica, _ in assignments]
                model.affinity.put(rendered.keys, rendered.settled, urls)

        return model.recorder.add(finished, remember) if prompt.is_generation else None

    def note_cache_reset(self) -> None:
        """Call when every replica has emptied its device's cache."""
        for model in self.models:
            model.recorder.reset()
        for replica in self.replicas:
            replica.approximate_index.clear("device")

    def note_holder(self, stored_id: str, replica: Replica) -> None:
        """Records which replica stores a response or an item of the Responses API."""
        self._holders[hash(stored_id)] = replica.url

    async def _note_adoptions(self, replica: Replica, keys: list[bytes]) -> None:
        """Makes a replica the home of histories, in place of the earlier one with the same role.
        They are counted only once they have taken effect."""
        others = {each.url for each in self.replicas if each.role != replica.role}

        def adopted(urls: list[str]) -> list[str]:
            return [replica.url, *others.intersection(urls)]

        model = self.models.for_replica(replica)
        if model and (homeless := [key for key in keys if not model.affinity.move(key, adopted)]):
            await model.recorder.catch_up()  # A history has no home until its turn is recorded.
            for key in homeless:
                model.affinity.move(key, adopted)
        replica.counts.update(adoptions=len(keys))

    def _holder(self, stored_id: str | None) -> Replica | None:
        return self.replicas.get(self._holders.get(hash(stored_id), ""))

    def _workers_for(self, replica: Replica) -> list[Replica]:
        """The prefill workers that can hand state to this replica, less those of other models."""
        own = replica.identity
        if replica.role != "decode" or not own.handover_key:
            return []
        workers = [each for each in self.replicas if each.is_up and each.role == "prefill"]
        akin = None, self.models.for_replica(replica)
        return [
            r
            for r in workers
            if own.takes_state_from(r.identity) and self.models.for_replica(r) in akin
        ]

    def _serving_candidates(
        self, destination: Destination, prompt: RoutedPrompt, excluded: Collection[Replica]
    ) -> list[Replica]:
        holder = self._holder(prompt.stored_id)
        is_usable = holder in destination.model.replicas and holder not in excluded
        if holder and is_usable and not holder.fault:  # even if it is draining
            return [holder]
        if not (candidates := self.candidates(destination, excluded)):
            raise RequestError("no replica is available", code="unavailable")
        return candidates

    def _bids(self, prompt: RoutedPrompt, candidates: list[Replica]) -> list[Bid[Replica]]:
        speeds = [each.token_s for each in candidates if each.token_s]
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
            bid = routing.choose(prompt.query, with_loans(bids, transfer_s))
        else:
            bid = min(bids, key=lambda each: (each.wait_s, len(each.replica.requests)))
        due_s = math.inf if prompt.is_stream else now_s + bid.wait_s + bid.own_s(prompt.length)
        resume = bid.loan.resume if bid.loan else bid.resume
        further = max((each.resume for each in bids if each.resume > resume), default=0)
        in_flight = InFlightRequest(
            keys, prompt.settled, prompt.length - resume, now_s, due_s, resume, further, bid.loan
        )
        bid.replica.begin(in_flight)
        return Assignment(bid.replica, in_flight)
