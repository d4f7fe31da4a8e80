"""Applies a warmturn replica's cache snapshot and cache events to the router's index."""

import asyncio
from itertools import chain
from typing import Any

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import Layout, StateClass
from warmturn.router.index import TIERS, CacheIndex, IndexKey
from warmturn.router.replica import Replica

_AT_ONCE = 1000  # keys of a snapshot, between which requests are served


async def apply_snapshot(replica: Replica, snapshot: dict[str, Any]) -> None:
    replica.layout = Layout(**snapshot["layout"])
    replica.replay_tokens = snapshot["replay_tokens"]
    replica.index = CacheIndex(replica.index.most_keys)
    for tier, names in snapshot["tiers"].items():
        from_the_ends = sorted(names, key=lambda name: -int(name[1 : name.index("-")]))
        for count, each in enumerate(map(RecordAddress.named, from_the_ends), 1):
            key = IndexKey(each.digest, each.end, each.parent)
            _index(replica, tier).add(each.state_class, tier, [key])
            if not count % _AT_ONCE:
                await asyncio.sleep(0)


def apply_event(replica: Replica, event: dict[str, Any]) -> None:
    if (tier := event["tier"]) not in TIERS:
        return
    index = _index(replica, tier)
    if event["type"] == "cleared":
        index.clear(tier)
        replica.approximate_index.clear("device")
        return
    state_class = StateClass(event["class"])
    digests = list(map(bytes.fromhex, event["keys"]))
    if event["type"] == "removed":
        index.remove(state_class, tier, digests)
    else:
        parents = chain([bytes.fromhex(event["parent"] or "")], digests)
        index.add(state_class, tier, list(map(IndexKey, digests, event["positions"], parents)))


def _index(replica: Replica, tier: str) -> CacheIndex:
    return replica.remote if tier == "remote" else replica.index
