"""The set of replicas, as they are added, discovered and removed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import product, takewhile

from warmturn.errors import SetupError
from warmturn.router.address import ReplicaAddress
from warmturn.router.catalog import ModelCatalog
from warmturn.router.identity import ReplicaIdentity
from warmturn.router.index import CacheIndex
from warmturn.router.prompts import PromptReader
from warmturn.router.replica import Replica
from warmturn.router.watcher import CHECK_S, ReplicaWatcher

log = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[Iterable[ReplicaAddress]]]

DISCOVER_S = 2.0
REPLACE_S = 3.0  # The longest that a replica stays up while the router connects to its replacement.


class ReplicaRegistry:
    """The replicas of every model, each with its watcher."""

    def __init__(
        self,
        most_keys: int,
        watcher: Callable[[Replica], ReplicaWatcher],
        models: ModelCatalog,
    ):
        self._most_keys = most_keys
        self._watcher = watcher
        self._models = models
        # What the remote tier holds of each kind of state, with a server that writes that kind.
        self._remotes: dict[Hashable, tuple[ReplicaIdentity, CacheIndex]] = {}
        self._by_url: dict[str, Replica] = {}
        self._watchers: dict[str, tuple[ReplicaWatcher, asyncio.Task[None]]] = {}
        self._wanted: dict[str, set[str]] = {}  # the URLs that each source gave last
        self._finders: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._sweeper = asyncio.create_task(self._sweep())

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._by_url.values())

    def get(self, url: str) -> Replica | None:
        return self._by_url.get(url)

    def add(self, address: ReplicaAddress) -> None:
        if address.is_name:
            self.follow(address.url, address.resolve)
        else:
            self._want(address.url, [address])

    def follow(self, source: str, discover: Discover) -> None:
        """Keeps the replicas of a source, such as a DNS name or Ray, as `discover` lists them."""
        if source not in self._finders:
            tried = asyncio.Event()
            finder = self._find(discover, source, tried)
            self._finders[source] = asyncio.create_task(finder), tried

    def remove(self, url: str) -> bool:
        """Drains a replica, and forgets it once it is idle. Returns False if it was never added."""
        if finder := self._finders.pop(url, None):
            finder[0].cancel()
        is_known = bool(finder) or url in self._wanted
        self._want(url, [])
        del self._wanted[url]
        return is_known

    async def admit(self, replica: Replica) -> PromptReader | None:
        """Call when a replica has given its identity. Raises `SetupError` if it cannot be used.

        Returns the reader of its model. A prefill worker has none, as it serves only decoders.
        """
        own = replica.identity
        if replica.role != "prefill" and not self._models.for_identity(own):
            # The order in which replicas were given decides, and not that in which they answer.
            for url in list(takewhile(replica.url.__ne__, self._watchers)):
                if url in self._watchers:
                    await self._watchers[url][0].has_tried.wait()
        self._models.admit(replica)
        if own.fingerprint:
            replica.remote = self._remotes.setdefault(own.state_kind, (own, CacheIndex(0)))[1]
        else:  # it has no lower tier
            replica.remote = CacheIndex(0)
        self._share_keys()
        self._warn_of_mismatches(replica)
        model = self._models.for_replica(replica)
        return model.reader if model and replica.role != "prefill" else None

    def _warn_of_mismatches(self, replica: Replica) -> None:
        known = [each for each in self if each.identity.fingerprint]
        for decoder, worker in product(known, repeat=2):
            is_pair = (decoder.role, worker.role) == ("decode", "prefill")
            is_new = is_pair and replica in (decoder, worker)
            is_akin = self._models.for_replica(worker) in (None, self._models.for_replica(decoder))
            if is_new and is_akin and not decoder.identity.takes_state_from(worker.identity):
                log.warning(
                    "Decoder %s does not use worker %s, which has other weights, another KV dtype "
                    "or other numerics",
                    decoder.url,
                    worker.url,
                )

    def refusals(self) -> list[SetupError]:
        """An error for each replica that can never be used with the router's options."""
        return [
            SetupError(f"cannot use {url}: {watcher.refusal}")
            for url, (watcher, _) in self._watchers.items()
            if watcher.refusal
        ]

    async def have_been_tried(self) -> None:
        for _, tried in list(self._finders.values()):
            await tried.wait()
        for watcher, _ in list(self._watchers.values()):
            await watcher.has_tried.wait()

    def close(self) -> None:
        tasks = [each[0] for each in self._finders.values()]
        for task in (self._sweeper, *tasks, *(each[1] for each in self._watchers.values())):
            task.cancel()

    def _want(self, source: str, addresses: Iterable[ReplicaAddress]) -> None:
        by_url = {address.url: address for address in addresses}
        self._wanted[source] = set(by_url)
        for url, address in by_url.items():
            if url not in self._by_url:
                replica = Replica(
                    address, CacheIndex(0), CacheIndex(0), CacheIndex(0), address.role
                )
                watcher = self._watcher(replica)
                self._by_url[url] = replica
                self._watchers[url] = watcher, asyncio.create_task(watcher.run())
        wanted = set[str]().union(*self._wanted.values())
        for url, replica in self._by_url.items():
            replica.is_draining = url not in wanted
            replica.has_handed_on &= replica.is_draining
        self._share_keys()

    def _share_remotes(self) -> None:
        """Gives each replica the remote indexes that it could load from, and drops the rest."""
        used: set[Hashable] = set()
        for replica in self:
            taken = {
                kind: index
                for kind, (writer, index) in self._remotes.items()
                if replica.identity.takes_state_from(writer)
            }
            replica.inexact_remotes = [i for i in taken.values() if i is not replica.remote]
            used.update(taken)
        self._remotes = {kind: each for kind, each in self._remotes.items() if kind in used}

    def _share_keys(self) -> None:
        """Divides the budget of keys equally among the indexes."""
        self._share_remotes()
        indexes = [index for each in self for index in (each.index, each.approximate_index)]
        indexes += (index for _, index in self._remotes.values())
        for index in indexes:
            index.most_keys = max(1, self._most_keys // len(indexes))
            index.trim()

    async def _replace(self, source: str, addresses: list[ReplicaAddress]) -> None:
        """Connects to a source's new replicas before it drains those that have gone. Otherwise
        there might be none to take their requests and their histories."""
        urls = {each.url for each in addresses}
        if gone := self._wanted.get(source, set()) - urls:
            self._want(source, [*addresses, *(self._by_url[url].address for url in gone)])
            with suppress(TimeoutError):
                async with asyncio.timeout(REPLACE_S):
                    for url in urls:
                        await self._watchers[url][0].has_tried.wait()
        self._want(source, addresses)

    async def _find(self, discover: Discover, source: str, tried: asyncio.Event) -> None:
        """Polls a source for its replicas. While it fails, those that it listed last stay."""
        is_failing = False
        while True:
            try:
                await self._replace(source, list(await discover()))
                is_failing = False
            except Exception as error:
                if not is_failing:
                    log.warning("Cannot find the replicas of %s: %s", source, error)
                is_failing = True
            tried.set()
            await asyncio.sleep(DISCOVER_S)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            for url in [url for url, each in self._by_url.items() if each.can_be_forgotten]:
                self._models.forget(self._by_url.pop(url))
                watcher, task = self._watchers.pop(url)
                task.cancel()
                watcher.has_tried.set()
                log.info("Replica %s has been removed", url)
            self._share_keys()
