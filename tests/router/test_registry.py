"""The order in which the registry takes a source's replicas in and out."""

import asyncio
from types import SimpleNamespace

from warmturn.router import registry
from warmturn.router.address import ReplicaAddress


def test_a_replica_is_drained_only_once_its_replacement_has_been_tried(monkeypatch):
    monkeypatch.setattr(registry, "DISCOVER_S", 0)
    monkeypatch.setattr(registry, "REPLACE_S", 3600)
    old, new = (ReplicaAddress.parse(f"http://{name}") for name in ("old", "new"))
    listed = [old]
    tried = {old.url: asyncio.Event(), new.url: asyncio.Event()}

    async def discover():
        return listed

    async def settle():
        for _ in range(10):
            await asyncio.sleep(0)

    def watcher(replica):
        return SimpleNamespace(run=asyncio.Event().wait, has_tried=tried[replica.url])

    async def run():
        replicas = registry.ReplicaRegistry(1000, watcher, None)
        replicas.follow("source", discover)
        await settle()
        listed[:] = [new]
        await settle()
        assert {each.url: each.is_draining for each in replicas} == {old.url: False, new.url: False}
        tried[new.url].set()
        await settle()
        assert {each.url: each.is_draining for each in replicas} == {old.url: True, new.url: False}
        replicas.close()

    asyncio.run(run())
