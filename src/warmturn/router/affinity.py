"""Remembers where each conversation's last prompt went, whether or not its state was kept."""

from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import FIFOCache

from warmturn.cache.keys import KEY_TOKENS, TokenKeys

T = TypeVar("T")

_REMEMBERED = 1 << 16


class AffinityTable(Generic[T]):
    """Maps a conversation's last prompt to its home, the replica that was last given its state."""

    def __init__(self) -> None:
        self._homes = FIFOCache[bytes, T](_REMEMBERED)  # By the digest of the settled tokens.
        # By a page's digest, a bit for each offset in the next page at which a prompt has settled.
        self._ends = FIFOCache[bytes, int](_REMEMBERED)

    def put(self, keys: TokenKeys, settled: int, home: T) -> None:
        """Records the home of a prompt, of which the next turn will repeat `settled` tokens."""
        page = keys.digest(settled - settled % KEY_TOKENS)
        self._ends[page] = self._ends.get(page, 0) | 1 << settled % KEY_TOKENS
        self._homes[keys.digest(settled)] = home

    def move(self, key: bytes, update_home: Callable[[T], T]) -> bool:
        """Points the history with this `History.key` at the replica that has adopted it. The next
        turn goes there even after an eviction, so that the replica's forecast sees the return.
        Returns False if the history has no home."""
        if key not in self._homes:
            return False
        self._homes[key] = update_home(self._homes[key])
        return True

    def take(self, keys: TokenKeys) -> tuple[T | None, int]:
        """Removes the longest prompt that this one continues, and returns its home and its length.
        A second prompt that continues the same one is a fork, and has no home."""
        length = len(keys.ids)
        for start in range(length - length % KEY_TOKENS, -1, -KEY_TOKENS):
            if (page := keys.digest(start)) not in self._ends:
                continue
            bits = self._ends[page]
            for end in range(min(length, start + bits.bit_length() - 1), max(0, start - 1), -1):
                if bits >> end - start & 1 and (home := self._homes.pop(keys.digest(end), None)):
                    return home, end
        return None, 0
