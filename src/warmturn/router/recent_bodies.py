"""Recognises a body that goes on from an earlier one, without rendering either."""

import sys
import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec
import xxhash

from warmturn.cache.keys import TokenKeys
from warmturn.dialogue import Json

_SETTINGS = (
    *("model", "tools", "system", "instructions", "chat_template_kwargs", "thinking"),
    *("reasoning", "reasoning_effort", "previous_response_id"),
    *("enable_thinking", "output_config", "context_management"),
)
_TOKEN_BYTES, _OWN_BYTES = 6, 1000  # of a line, with its digests


class EarlierPrompt(NamedTuple):
    line: TokenKeys
    settled: int
    body_bytes: int


def digests(given: Json, salt: str | None) -> list[int]:
    """Of the body up to each of its messages."""
    messages, found = given.get("messages") or given.get("input"), []
    hasher = xxhash.xxh3_128(
        ascii(salt).encode() + msgspec.json.encode([*map(given.get, _SETTINGS)])
    )
    for message in messages if isinstance(messages, list) else ():
        hasher.update(msgspec.json.encode(message))
        found.append(hasher.intdigest())
    return found


class RecentBodies:
    def __init__(self, size_bytes: int):
        self._room_bytes, self._lock = size_bytes, threading.Lock()
        self._bodies: OrderedDict[int, EarlierPrompt] = OrderedDict()

    def take(self, digests: list[int]) -> EarlierPrompt | None:
        """Only once: a second body that goes on from it is a branch, and is worth reading."""
        with self._lock:
            return next(filter(None, map(self._pop, reversed(digests))), None)

    def put(self, digest: int, earlier: EarlierPrompt) -> None:
        with self._lock:
            self._pop(digest)
            self._bodies[digest] = earlier
            self._room_bytes -= _size_bytes(earlier)
            while self._room_bytes < 0 and self._bodies:
                self._pop(next(iter(self._bodies)))

    def _pop(self, digest: int) -> EarlierPrompt | None:
        if earlier := self._bodies.pop(digest, None):
            self._room_bytes += _size_bytes(earlier)
        return earlier


def _size_bytes(earlier: EarlierPrompt) -> int:
    return _OWN_BYTES + _TOKEN_BYTES * len(earlier.line.ids) + sys.getsizeof(earlier.line.salt)
