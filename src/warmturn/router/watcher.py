"""Polls a replica for its health, its queue and its cache events."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
import msgspec

from warmturn.cache.sharing import Room
from warmturn.errors import SetupError
from warmturn.observe.feed import PAGE_EVENTS
from warmturn.router import cache_salt, vllm_events, warmturn_events
from warmturn.router.identity import ReplicaIdentity
from warmturn.router.index import CacheIndex
from warmturn.router.prompts import PromptReader
from warmturn.router.replica import Replica
from warmturn.server.peers.messages import OwnRoom, Rooms

log = logging.getLogger(__name__)

CHECK_S = 0.5  # Between two health checks.
TIMEOUT_S = 5.0
_POLL_S = 4  # The longest that a replica holds a request for events.
_SNAPSHOT_S = 120.0
_HAND_ON_S = 120.0
_MOST_PEERS = 16


class ReplicaWatcher:
    """Connects to one replica, and keeps its `Replica` up to date."""

    def __init__(
        self,
        replica: Replica,
        client: aiohttp.ClientSession,
        key: str | None,
        tenant_header: str | None,
        admit: Callable[[Replica], Awaitable[PromptReader | None]],
        fleet: Iterable[Replica],
        on_adoptions: Callable[[Replica, list[bytes]], Awaitable[None]],
    ):
        self._on_adoptions = on_adoptions
        self._fleet = fleet
        self._key = key
        self._admit = admit
        self.refusal: cache_salt.NoSaltError | None = None
        self._replica = replica
        self._client = client
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self._tenant_header = tenant_header
        self.has_tried = asyncio.Event()

    async def run(self) -> None:
        """Watches for ever. After any error, the replica is down until it has been connected
        afresh."""
        replica = self._replica
        while True:
            try:
                await self._check()
                follow = await self._connect()
                replica.fault = None
                self.refusal = None
                replica.lost.clear()
                log.info("Replica %s is up, and known by %s", replica.url, replica.source)
                self.has_tried.set()
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(each()) for each in (self._keep_checking, *follow)]
                    await replica.lost.wait()
                    for task in tasks:
                        task.cancel()
            except Exception as error:  # another server can answer anything
                self.refusal = error if isinstance(error, cache_salt.NoSaltError) else None
                replica.fail(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
            self.has_tried.set()
            await asyncio.sleep(CHECK_S)

    async def _check(self) -> None:
        """Checks its health. A server without `/health` passes, since it has answered."""
        if (status := (await self._request("/health", TIMEOUT_S))[0]) >= 500:
            raise ConnectionError(f"/health answered {status}")

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            await self._check()
            if self._replica.source != "events":  # Its events would show a restart.
                await self._check_model()

    async def _check_model(self) -> None:
        """Raises if the replica has been restarted since the last check."""
        was = self._replica.identity
        with suppress(TimeoutError):
            status, body = await self._request(
                "/identity" if was.epoch else "/v1/models", TIMEOUT_S
            )
            if status != 200:
                return
            now = (
                ReplicaIdentity.of_warmturn(body, self._key)
                if was.epoch
                else ReplicaIdentity.of_models(body)
            )
            is_renamed = now.names and not now.is_named_like(was)
            if (now.epoch, now.root) != (was.epoch, was.root) or is_renamed:
                raise ConnectionError("it has been restarted")
            if now.names:  # vLLM loads adapters while it runs.
                self._replica.identity = now

    async def _connect(self) -> list[Callable[[], Any]]:
        """Finds out what kind of server it is, and returns the tasks that will follow it."""
        replica = self._replica
        # It may have been restarted.
        replica.own_room = None
        replica.approximate_index = CacheIndex(replica.approximate_index.most_keys)
        for path in ("/health", "/v1/models"):
            if (await self._request(path, TIMEOUT_S))[0] != 404:
                break
        else:
            raise SetupError("it has neither /health nor /v1/models: is the URL's path right?")
        status, identity = await self._request("/identity", _SNAPSHOT_S)
        if status == 200 and "model_digest" in identity:
            return await self._connect_warmturn(identity)
        return await self._connect_other(refuses_key=status in (401, 403))

    async def _connect_warmturn(self, identity: dict[str, Any]) -> list[Callable[[], Any]]:
        replica = self._replica
        given = replica.address.role
        if (identity["tenant_header"] or "").lower() != (self._tenant_header or "").lower():
            raise SetupError("its --tenant-header is not the router's")
        if given not in ("both", identity["role"]):
            raise SetupError(f"its --role is {identity['role']}, and not {given}")
        replica.role = identity["role"]
        replica.salted_routes = None
        replica.identity = ReplicaIdentity.of_warmturn(identity, self._key)
        reader = await self._admit(replica)
        if replica.role == "decode" and not replica.identity.handover_key:
            log.warning(
                "Decoder %s prefills for itself: a hand-over between machines needs --admin-key",
                replica.url,
            )
        if reader:
            await reader.fetch_tokenizer(partial(self._json, "/tokenizer", _SNAPSHOT_S))
        start = await self._fetch_snapshot()
        await self._poll_status()
        if start is None:
            log.warning("Replica %s tells of its cache only to an --admin-key", replica.url)
            replica.source = "memory"
            replica.index = CacheIndex(replica.index.most_keys)
            return [self._keep_polling_status]
        replica.source = "events"
        tasks: list[Callable[[], Any]] = [partial(self._follow, start), self._keep_polling_status]
        if replica.identity.peer_cache:
            await self._exchange_rooms()
            tasks.append(self._keep_sharing)
        return tasks

    async def _connect_other(self, refuses_key: bool) -> list[Callable[[], Any]]:
        """Connects to a server that is not warmturn, or is one that refuses the router's key."""
        replica = self._replica
        status, models = await self._request("/v1/models", TIMEOUT_S)
        identity = ReplicaIdentity.of_models(models)
        refuses_key = refuses_key or status in (401, 403)
        if replica.address.role != "both":
            raise SetupError(f"it did not say that its --role is {replica.address.role}")
        if self._tenant_header:
            if refuses_key and identity.software in (None, "warmturn"):
                raise SetupError("it refuses the key, so its tenants may share: see --replica-key")
            software = "vllm" if replica.address.events else identity.software
            openapi = (await self._request("/openapi.json", TIMEOUT_S))[1]
            replica.salted_routes = cache_salt.salted_routes(software, openapi)
        replica.identity = identity
        replica.role = "both"
        await self._admit(replica)
        if replica.address.events:
            replica.source = "zmq"
            return [partial(vllm_events.follow, replica)]
        if refuses_key:
            log.warning("Replica %s refuses the key for its events: see --replica-key", replica.url)
        replica.source = "memory"
        replica.index = CacheIndex(replica.index.most_keys)
        return []

    async def _fetch_snapshot(self) -> int | None:
        """Returns the number of the next event, or None if the replica refuses to tell."""
        path = f"/cache/snapshot?most={self._replica.index.most_keys}"
        status, snapshot = await self._request(path, _SNAPSHOT_S)
        if status == 401:
            return None
        if snapshot.get("epoch") != self._replica.identity.epoch:
            raise ConnectionError(f"it has been restarted, or gives no snapshot ({status})")
        await warmturn_events.apply_snapshot(self._replica, snapshot)
        return int(snapshot["next"])

    async def _follow(self, start: int) -> None:
        replica = self._replica
        while True:
            asked_s = time.monotonic()
            wait_s = 0 if replica.is_behind else _POLL_S
            path = f"/cache/events?start={start}&wait_s={wait_s}"
            page = await self._json(path, _POLL_S + TIMEOUT_S)
            if page["missed"] or page["epoch"] != replica.identity.epoch:
                replica.counts.update(resyncs=1)
                start = await self._fetch_snapshot() or 0
                continue
            for event in page["events"]:
                warmturn_events.apply_event(replica, event)
            start = page["next"]
            if len(page["events"]) < PAGE_EVENTS:
                replica.catch_up(asked_s)

    async def _poll_status(self) -> None:
        requests = set(self._replica.requests)
        with suppress(TimeoutError):  # it answers between steps, and one can be long
            status = await self._json("/cache", TIMEOUT_S)
            self._replica.update_status(status, requests | self._replica.requests)

    async def _keep_polling_status(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            await self._poll_status()

    async def _exchange_rooms(self) -> None:
        """Tells the replica of the peers that have the most to spare, and learns its own room and
        which histories it has adopted."""
        replica = self._replica
        peers = {
            each.url: each.own_room.room
            for each in self._fleet
            if each.is_up and each.own_room and each.takes_history_from(replica)
        }
        roomiest = sorted(peers, key=lambda url: _cheapness(peers[url]))[:_MOST_PEERS]
        body = msgspec.json.encode(Rooms({url: peers[url] for url in roomiest}))
        with suppress(TimeoutError):  # it answers between steps, and one can be long
            answer = await self._json("/peers/rooms", TIMEOUT_S, body)
            known = replica.own_room.adopted if replica.own_room else []
            replica.own_room = msgspec.convert(answer, OwnRoom)
            if new := list(Counter(replica.own_room.adopted) - Counter(known)):
                await self._on_adoptions(replica, new)
            replica.peer_count = len(roomiest)

    async def _keep_sharing(self) -> None:
        """A replica that is draining hands its histories on once its last request has ended."""
        replica = self._replica
        while True:
            await asyncio.sleep(CHECK_S)
            if replica.has_handed_on:
                continue  # Given more rooms, it would hand its histories on again at its shutdown.
            # Only rooms that are sent after the drain has begun include the replica's replacement.
            was_draining = replica.is_draining
            await self._exchange_rooms()
            if was_draining and replica.is_draining and not replica.requests:
                await self._json("/peers/hand_on", _HAND_ON_S, b"{}")
                replica.has_handed_on = replica.is_draining

    async def _json(self, path: str, timeout_s: float, data: bytes | None = None) -> dict[str, Any]:
        status, body = await self._request(path, timeout_s, data)
        if status != 200:
            raise ConnectionError(f"{path.partition('?')[0]} answered {status}")
        return body

    async def _request(
        self, path: str, timeout_s: float, data: bytes | None = None
    ) -> tuple[int, dict[str, Any]]:
        """With `data` it is a POST."""
        url = self._replica.url + path
        method = "POST" if data else "GET"
        async with (
            asyncio.timeout(timeout_s),
            self._client.request(
                method, url, data=data, headers=self._headers, allow_redirects=False
            ) as response,
        ):
            answer = await response.read()
        with suppress(msgspec.DecodeError):
            return response.status, msgspec.json.decode(answer, type=dict)
        return response.status, {}


def _cheapness(room: Room) -> tuple[int, list[float]]:
    """Sorts the most free room first, and then the cheapest contents."""
    return -sum(lot.size_bytes for lot in room if not lot.worth), [lot.worth for lot in room]
