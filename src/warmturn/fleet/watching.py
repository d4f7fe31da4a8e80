"""Keeps what is known of one replica true: its health, its queue and its events."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
import msgspec

from warmturn.errors import SetupError
from warmturn.fleet import events, vllm_events
from warmturn.fleet.index import Index
from warmturn.fleet.reading import Reader
from warmturn.fleet.replica import Replica
from warmturn.observe.feed import PAGE_EVENTS

log = logging.getLogger(__name__)

CHECK_S, PATIENCE_S = 0.5, 5.0
_POLL_S, _SNAPSHOT_S = 4, 120.0


class Watcher:
    def __init__(
        self,
        replica: Replica,
        client: aiohttp.ClientSession,
        key: str | None,
        tenant_header: str | None,
        reader: Reader,
    ):
        self._replica, self._client, self._reader = replica, client, reader
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self._tenant_header = tenant_header
        self.has_tried = asyncio.Event()

    async def run(self) -> None:
        """Whatever goes wrong, the replica is down until it has been met afresh."""
        replica = self._replica
        while True:
            try:
                await self._check()
                follow = await self._meet()
                replica.fault = None
                replica.lost.clear()
                log.info("Replica %s is up, and known by %s", replica.url, replica.source)
                self.has_tried.set()
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(each()) for each in (self._keep_checking, *follow)]
                    await replica.lost.wait()
                    for task in tasks:
                        task.cancel()
            except Exception as error:  # another server can answer anything
                replica.fail(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
            self.has_tried.set()
            await asyncio.sleep(CHECK_S)

    async def _check(self) -> None:
        """A server that has no such route has still answered."""
        if (status := (await self._get("/health", PATIENCE_S))[0]) >= 500:
            raise ConnectionError(f"/health answered {status}")

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            await self._check()

    async def _meet(self) -> list[Callable[[], Any]]:
        replica = self._replica
        replica.guessed = Index(replica.guessed.most_keys)  # it may have been restarted
        for path in ("/health", "/v1/models"):
            if (await self._get(path, PATIENCE_S))[0] != 404:
                break
        else:
            raise SetupError("it has neither /health nor /v1/models: is the URL's path right?")
        if replica.address.events:
            replica.source = "zmq"
            return [partial(vllm_events.follow, replica)]
        status, snapshot = await self._snapshot()
        if snapshot:
            replica.source = "events"
            await self._reader.learn(partial(self._json, "/tokenizer", _SNAPSHOT_S))
            place = await self._take_snapshot(snapshot)
            await self._ask_status()
            return [partial(self._follow, *place), self._keep_asking_status]
        if status in (401, 403):
            log.warning("Replica %s refuses the key for its events: see --replica-key", replica.url)
        if replica.address.role != "both":
            raise SetupError(f"it did not say that its --role is {replica.address.role}")
        replica.source = "memory"
        return []

    async def _snapshot(self) -> tuple[int, dict[str, Any] | None]:
        path = f"/cache/snapshot?most={self._replica.index.most_keys}"
        status, body = await self._get(path, _SNAPSHOT_S)
        return status, body if status == 200 and "epoch" in body else None

    async def _take_snapshot(self, snapshot: dict[str, Any]) -> tuple[str, int]:
        replica, given = self._replica, self._replica.address.role
        if (snapshot["tenant_header"] or "").lower() != (self._tenant_header or "").lower():
            raise SetupError("its --tenant-header is not the router's")
        if given not in ("both", snapshot["role"]):
            raise SetupError(f"its --role is {snapshot['role']}, and not {given}")
        replica.role = snapshot["role"]
        await events.take_snapshot(replica, snapshot)
        return snapshot["epoch"], snapshot["next"]

    async def _follow(self, epoch: str, start: int) -> None:
        replica = self._replica
        while True:
            asked_s, wait_s = time.monotonic(), 0 if replica.is_behind else _POLL_S
            path = f"/cache/events?start={start}&wait_s={wait_s}"
            page = await self._json(path, _POLL_S + PATIENCE_S)
            if page["missed"] or page["epoch"] != epoch:
                replica.counts.update(resyncs=1)
                if not (snapshot := (await self._snapshot())[1]):
                    raise ConnectionError("it no longer gives a snapshot")
                epoch, start = await self._take_snapshot(snapshot)
                continue
            for event in page["events"]:
                events.take_event(replica, event)
            start = page["next"]
            if len(page["events"]) < PAGE_EVENTS:
                replica.catch_up(asked_s)

    async def _ask_status(self) -> None:
        flights = set(self._replica.flights)
        with suppress(TimeoutError):  # it answers between steps, and one can be long
            status = await self._json("/cache", PATIENCE_S)
            self._replica.hear(status, flights | self._replica.flights)

    async def _keep_asking_status(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            await self._ask_status()

    async def _json(self, path: str, timeout_s: float) -> dict[str, Any]:
        status, body = await self._get(path, timeout_s)
        if status != 200:
            raise ConnectionError(f"{path.partition('?')[0]} answered {status}")
        return body

    async def _get(self, path: str, timeout_s: float) -> tuple[int, dict[str, Any]]:
        url = self._replica.url + path
        async with (
            asyncio.timeout(timeout_s),
            self._client.get(url, headers=self._headers, allow_redirects=False) as response,
        ):
            data = await response.read()
        with suppress(msgspec.DecodeError):
            return response.status, msgspec.json.decode(data, type=dict)
        return response.status, {}
