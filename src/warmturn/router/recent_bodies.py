"""Recognises a request body that continues an earlier one, without rendering either."""

import sys
import threading
from contextlib import suppress
from typing import NamedTuple

import msgspec
import xxhash
from cachetools import LRUCache

from warmturn.cache.keys import TokenKeys
from warmturn.dialogue import Json

_SETTINGS = (
    *("model", "tools", "system", "instructions", "chat_template_kwargs", "thinking"),
    *("reasoning", "reasoning_effort", "previous_response_id"),
    *("enable_thinking", "output_config", "context_management"),
)
_TOKEN_BYTES = 6  # The memory of a `TokenKeys` for each token, with its digests.
_OWN_BYTES = 1000


class EarlierPrompt(NamedTuple):
    """The rendered prompt of an earlier body."""

    keys: TokenKeys
    settled: int
    body_bytes: int


def message_digests(given: Json, salt: str | None) -> list[int]:
    """Returns the digest of the body up to the end of each of its messages."""
    messages = given.get("messages") or given.get("input")
    found = []
    hasher = xxhash.xxh3_128(
        ascii(salt).encode() + msgspec.json.encode([*map(given.get, _SETTINGS)])
    )
    for message in messages if isinstance(messages, list) else ():
        hasher.update(msgspec.json.encode(message))
        found.append(hasher.intdigest())
    return found


class RecentBodies:
    """The prompts of recent bodies, by the last of their `message_digests`. It is thread-safe."""

    def __init__(self, size_bytes: int):
        self._lock = threading.Lock()
        self._bodies = LRUCache[int, EarlierPrompt](size_bytes, _size_bytes)

    def take(self, digests: list[int]) -> EarlierPrompt | None:
        """Removes and returns the longest body that has one of those digests. A second body that
        continues the same one is a fork, and so is worth rendering."""
        with self._lock:
            digest = next(filter(self._bodies.__contains__, reversed(digests)), None)
            return None if digest is None else self._bodies.pop(digest)

    def put(self, digest: int, earlier: EarlierPrompt) -> None:
        with self._lock, suppress(ValueError):  # It is larger than the whole cache.
            self._bodies[digest] = earlier


def _size_bytes(earlier: EarlierPrompt) -> int:
    return _OWN_BYTES + _TOKEN_BYTES * len(earlier.keys.ids) + sys.getsizeof(earlier.keys.salt)
