"""Publishes cache events over ZMQ in vLLM's format, with one event in each batch."""

import threading
import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import zmq

from warmturn.cache.events import Event
from warmturn.cache.keys import KEY_TOKENS
from warmturn.cache.layout import Layout, StateClass
from warmturn.errors import SetupError
from warmturn.observe.feed import Feed

_MEDIA = {"device": "GPU", "host": "CPU", "disk": "STORAGE", "remote": "STORAGE"}
_KINDS = dict(zip(StateClass, ("full_attention", "sliding_window", "mamba"), strict=True))
_END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)
_AT_ONCE = 1000


class KvEventsConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The JSON of `--kv-events-config`, which has vLLM's fields."""

    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None
    endpoint: str = "tcp://127.0.0.1:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    hwm: int = 100_000
    buffer_steps: int = 0  # these two are vLLM's; the feed has a bound of its own
    max_queue_size: int = 0


def open_publisher(given: str | None) -> "ZmqPublisher | None":
    try:
        config = msgspec.json.decode(given or "{}", type=KvEventsConfig)
        return (
            ZmqPublisher(config)
            if config.enable_kv_cache_events and config.publisher != "null"
            else None
        )
    except (msgspec.DecodeError, zmq.ZMQError, OverflowError) as error:
        raise SetupError(f"--kv-events-config: {error}") from error


class ZmqPublisher:
    """Publishes a feed's events, and answers requests to replay them, each on its own thread."""

    def __init__(self, config: KvEventsConfig):
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._topic = config.topic.encode()
        context.setsockopt(zmq.LINGER, 0)
        self._live = context.socket(zmq.PUB)
        self._live.set_hwm(config.hwm)
        _attach(self._live, config.endpoint)
        self._replays = None
        if config.replay_endpoint:
            self._replays = context.socket(zmq.ROUTER)
            self._replays.set_hwm(0)  # a replay is bounded by the feed, and must come whole
            self._replays.bind(config.replay_endpoint)

    def start(self, feed: Feed, layout: Layout) -> None:
        self._feed = feed
        self._layout = layout
        feed.with_tokens = True
        threading.Thread(target=self._publish, name="warmturn events", daemon=True).start()
        if self._replays:
            threading.Thread(target=self._replay, name="warmturn replays", daemon=True).start()

    def _publish(self) -> None:
        start = 0
        while True:
            start, events = self._feed.read(start, _AT_ONCE, wait_s=None)
            for frames in self._frames(start, events):
                self._live.send_multipart(frames)
            start += len(events)

    def _replay(self) -> None:
        assert self._replays
        while True:
            client, *asked = self._replays.recv_multipart()
            if len(asked) == 2:
                start = int.from_bytes(asked[1], "big")
                first, events = self._feed.read(start, 2**31)
                for frames in self._frames(first, events if first >= start else []):
                    self._replays.send_multipart([client, b"", *frames])
                self._replays.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])

    def _frames(self, first: int, events: list[Event]) -> Iterator[list[bytes]]:
        for number, event in enumerate(events, first):
            batch = msgspec.msgpack.encode([time.time(), as_vllm(event, self._layout), 0])
            yield [self._topic, number.to_bytes(8, "big"), batch]


def as_vllm(event: Event, layout: Layout) -> list[dict[str, Any]]:
    """Converts an event to vLLM's, which have no partial pages, and clear only the device."""
    if event.kind == "cleared":
        return [{"type": "AllBlocksCleared"}] if event.tier == "device" else []
    blocks = [
        a for a in event.addresses if a.is_whole_page or a.state_class is StateClass.RECURRENT
    ]
    if not blocks:
        return []
    first = blocks[0]
    shared = {
        "block_hashes": [_hash(address.digest) for address in blocks],
        "medium": _MEDIA[event.tier],
        "locality": "REMOTE" if event.tier == "remote" else "LOCAL",
        "group_idx": list(StateClass).index(first.state_class),
    }
    if event.kind == "removed":
        return [{"type": "BlockRemoved"} | shared]
    is_window = first.state_class is StateClass.WINDOW
    stored = {
        "parent_block_hash": _hash(first.parent) if first.start else None,
        "token_ids": list(event.token_ids or ()),
        "block_size": KEY_TOKENS if first.is_whole_page else first.end - first.start,
        "lora_id": None,
        "lora_name": None,
        "kv_cache_spec_kind": _KINDS[first.state_class],
        "kv_cache_spec_sliding_window": layout.window if is_window else None,
    }
    return [{"type": "BlockStored"} | shared | stored]


def _hash(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "big")


def _attach(socket: "zmq.Socket[bytes]", endpoint: str) -> None:
    """Binds or connects. Like vLLM it connects to a named host, except that it binds a loopback
    address that nothing else has bound."""
    if "*" in endpoint or "::" in endpoint or not endpoint.startswith("tcp://"):
        socket.bind(endpoint)
        return
    if endpoint.startswith("tcp://127."):
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE:
                raise
        else:
            return
    socket.connect(endpoint)
