"""The replicas that there are, as they come and go."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from warmturn.fleet.address import Address
from warmturn.fleet.index import Index
from warmturn.fleet.replica import Replica
from warmturn.fleet.watching import CHECK_S, Watcher

log = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[Iterable[Address]]]

DISCOVER_S = 2.0


class Replicas:
    def __init__(self, most_keys: int, watcher: Callable[[Replica], Watcher]):
        self._most_keys, self._watcher = most_keys, watcher
        self._remote = Index(most_keys)
        self.all: dict[str, Replica] = {}  # by URL
        self._watchers: dict[str, tuple[Watcher, asyncio.Task[None]]] = {}
        self._wanted: dict[str, set[str]] = {}  # the URLs that each source gave last
        self._finders: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._sweeper = asyncio.create_task(self._sweep())

    def add(self, address: Address) -> None:
        if address.is_name:
            self.follow(address.url, address.resolve)
        else:
            self._want(address.url, [address])

    def follow(self, source: str, discover: Discover) -> None:
        if source not in self._finders:
            tried = asyncio.Event()
            finder = self._find(discover, partial(self._want, source), source, tried)
            self._finders[source] = asyncio.create_task(finder), tried

    def remove(self, url: str) -> bool:
        """It takes no more requests, and is forgotten once it has none. False if it is unknown."""
        if finder := self._finders.pop(url, None):
            finder[0].cancel()
        is_known = bool(finder) or url in self._wanted
        self._want(url, [])
        del self._wanted[url]
        return is_known

    async def have_been_tried(self) -> None:
        for _, tried in list(self._finders.values()):
            await tried.wait()
        for watcher, _ in list(self._watchers.values()):
            await watcher.has_tried.wait()

    def close(self) -> None:
        tasks = [each[0] for each in self._finders.values()]
        for task in (self._sweeper, *tasks, *(each[1] for each in self._watchers.values())):
            task.cancel()

    def _want(self, source: str, addresses: Iterable[Address]) -> None:
        by_url = {address.url: address for address in addresses}
        self._wanted[source] = set(by_url)
        for url, address in by_url.items():
            if url not in self.all:
                replica = Replica(address, Index(0), Index(0), self._remote, address.role)
                watcher, self.all[url] = self._watcher(replica), replica
                self._watchers[url] = watcher, asyncio.create_task(watcher.run())
        wanted = set[str]().union(*self._wanted.values())
        for url, replica in self.all.items():
            replica.is_draining = url not in wanted
        self._share_keys()

    def _share_keys(self) -> None:
        indexes = [self._remote, *(i for r in self.all.values() for i in (r.index, r.guessed))]
        for index in indexes:
            index.most_keys = max(1, self._most_keys // len(indexes))
            index.trim()

    async def _find(
        self,
        discover: Discover,
        want: Callable[[Iterable[Address]], None],
        source: str,
        tried: asyncio.Event,
    ) -> None:
        """While the source fails, those that it gave last stay."""
        is_failing = False
        while True:
            try:
                want(await discover())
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
            for url in [u for u, each in self.all.items() if each.is_draining and not each.flights]:
                del self.all[url]
                watcher, task = self._watchers.pop(url)
                task.cancel()
                watcher.has_tried.set()
                log.info("Replica %s has been removed", url)
            self._share_keys()
