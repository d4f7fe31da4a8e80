"""Follows a vLLM replica's ZMQ events, and turns its blocks into the router's own keys."""

import asyncio
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import zmq
import zmq.asyncio

from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.tree import Ids
from warmturn.router.index import TIERS, IndexKey
from warmturn.router.replica import PLAIN_LAYOUT, Replica

FULL, WINDOW, RECURRENT = StateClass

LAG_S = 0.3  # An event is assumed to arrive within this time.
_REPLAY_S = 2.0
_CLASSES = {"sliding_window": WINDOW, "sliding_window_mla": WINDOW, "mamba": RECURRENT}
_NOTHING: Ids = np.empty(0, np.int32)


@dataclass(eq=False, slots=True)
class _BlockEnd:
    """The position at which one of vLLM's block hashes ends."""

    end: int
    digest: bytes  # The digest of the whole pages before it.
    rest: Ids  # The tokens since those pages.
    keys: list[IndexKey] = field(default_factory=list)  # The keys that end within its block.


class BlockTranslator:
    """Applies vLLM's KV events to a replica's index. Its block hashes cannot be computed from
    outside, but the events have the tokens, from which the router computes its own keys."""

    def __init__(self, replica: Replica):
        self._replica = replica
        self.clear()

    def clear(self) -> None:
        self._block_ends: OrderedDict[Any, _BlockEnd] = OrderedDict()
        self._copies: dict[Any, Counter[int]] = {}  # by hash, and then by group
        self._classes: dict[int, StateClass] = {}  # by group
        self._replica.index.clear(*TIERS)
        self._replica.approximate_index.clear(*TIERS)

    def apply(self, events: list[dict[str, Any]]) -> None:
        """Only the device's count. Other media's hashes and tokens depend on the connector."""
        events = [each for each in events if each.get("medium") in (None, "GPU")]
        for event in events:
            if event["type"] == "BlockStored":
                self._add_hashes(event)
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self._copies.clear()
                self._replica.forget()
            for name in event.get("block_hashes", ()):
                change = 1 if event["type"] == "BlockStored" else -1
                self._count(name, event.get("group_idx") or 0, change)
        while len(self._block_ends) > self._replica.index.most_keys:
            name, block_end = self._block_ends.popitem(last=False)
            self._copies.pop(name, None)
            for each in StateClass:
                self._replica.index.remove(each, "device", [key.digest for key in block_end.keys])

    def _add_hashes(self, event: dict[str, Any]) -> None:
        replica = self._replica
        state_class = _CLASSES.get(event.get("kv_cache_spec_kind", ""), FULL)
        self._classes[event.get("group_idx") or 0] = state_class
        if state_class is WINDOW:
            replica.layout = replace(replica.layout, window=event["kv_cache_spec_sliding_window"])
        elif state_class is RECURRENT:
            replica.layout = replace(replica.layout, recurrent_bytes=1)
        names = event["block_hashes"]
        ids = event["token_ids"]
        size = event["block_size"]
        # A group that skips blocks does not say which. One that skips none has the same hashes.
        if not names or len(names) * size != len(ids) or event.get("lora_name"):
            return
        if (parent := event.get("parent_block_hash")) is None:
            extra = (event.get("extra_keys") or [None])[0] or ()
            salt = next((each for each in extra if isinstance(each, str)), None)
            start = _BlockEnd(0, TokenKeys(_NOTHING, salt).digest(0), _NOTHING)
        elif parent in self._block_ends:
            start = self._block_ends[parent]
        else:
            return
        token_keys = TokenKeys.after(
            start.digest, np.concatenate([start.rest, np.array(ids, np.int32)])
        )
        base = start.end - len(start.rest)
        begin = len(start.rest)
        for name in names:
            end = begin + size
            whole = (begin + size) // KEY_TOKENS * KEY_TOKENS
            pages = range(begin // KEY_TOKENS * KEY_TOKENS + KEY_TOKENS, end, KEY_TOKENS)
            keys = [IndexKey.at(token_keys, at)._replace(end=base + at) for at in (*pages, end)]
            block_end = _BlockEnd(
                base + end, token_keys.digest(whole), token_keys.ids[whole:end].copy(), keys
            )
            if len(keys) > len(self._block_ends.setdefault(name, block_end).keys):
                self._block_ends[name] = block_end
            begin = end

    def _count(self, name: Any, group: int, change: int) -> None:
        if name not in self._block_ends or group not in self._classes:
            return
        self._block_ends.move_to_end(name)
        copies = self._copies.setdefault(name, Counter())
        keys = self._block_ends[name].keys
        copies[group] = max(0, copies[group] + change)
        state_class = self._classes[group]
        index = self._replica.index
        keys = keys[-1:] if state_class is RECURRENT else keys
        if all(copies[each] for each, kind in self._classes.items() if kind is state_class):
            index.add(state_class, "device", keys)
        else:
            index.remove(state_class, "device", [key.digest for key in keys])


async def follow(replica: Replica) -> None:
    """Applies a replica's events for ever. After a gap it asks for a replay, and failing that it
    goes on with the blocks whose parents it knows."""
    address = replica.address
    blocks = BlockTranslator(replica)
    expected = 0
    replica.layout = PLAIN_LAYOUT
    assert address.events
    with _connected(zmq.SUB, address.endpoint(address.events)) as live:
        live.subscribe(b"")
        waiting = await _replayed(replica, 0)
        while True:
            for number, payload in waiting:
                if number != expected:
                    replica.counts.update(resyncs=1)
                    blocks.clear()
                blocks.apply(msgspec.msgpack.decode(payload)[1])
                expected = number + 1
                await asyncio.sleep(0)
            replica.catch_up(time.monotonic() - LAG_S)
            last = expected - 1
            waiting = []
            if await live.poll(int(1000 * LAG_S)):
                number, payload = _numbered(await live.recv_multipart())
                if number > expected:
                    waiting = [
                        each for each in await _replayed(replica, expected) if each[0] < number
                    ]
                if number > last or number == 0 < last:  # else a replay has brought it
                    waiting.append((number, payload))


async def _replayed(replica: Replica, start: int) -> list[tuple[int, bytes]]:
    found: list[tuple[int, bytes]] = []
    if replay := replica.address.replay:
        with _connected(zmq.DEALER, replica.address.endpoint(replay)) as socket:
            await socket.send_multipart([b"", start.to_bytes(8, "big")])
            while await socket.poll(int(1000 * _REPLAY_S)):
                if (batch := _numbered(await socket.recv_multipart()))[0] < 0:
                    break
                found.append(batch)
    return found


def _numbered(frames: list[bytes]) -> tuple[int, bytes]:
    return int.from_bytes(frames[-2], "big", signed=True), frames[-1]


def _connected(kind: int, endpoint: str) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in endpoint
    socket.rcvhwm = 100_000
    socket.connect(endpoint)
    return socket
