"""Remembers where each conversation's last prompt went, whether or not its state was kept."""

from typing import Generic, TypeVar

from cachetools import FIFOCache

from warmturn.cache.keys import KEY_TOKENS, TokenKeys

T = TypeVar("T")

_REMEMBERED = 1 << 16


class AffinityTable(Generic[T]):
    def __init__(self) -> None:
        self._homes = FIFOCache[bytes, T](_REMEMBERED)  # By the digest of the settled tokens.
        # By a page's digest, a bit for each offset in the next page at which a prompt has settled.
        self._ends = FIFOCache[bytes, int](_REMEMBERED)

    def put(self, line: TokenKeys, settled: int, home: T) -> None:
        page = line.digest(settled - settled % KEY_TOKENS)
        self._ends[page] = self._ends.get(page, 0) | 1 << settled % KEY_TOKENS
        self._homes[line.digest(settled)] = home

    def take(self, line: TokenKeys) -> tuple[T | None, int]:
        """Of the longest prompt that it goes on from, with that one's length. Only once: a second
        that goes on from there is a branch."""
        length = len(line.ids)
        for start in range(length - length % KEY_TOKENS, -1, -KEY_TOKENS):
            if (page := line.digest(start)) not in self._ends:
                continue
            bits = self._ends[page]
            for end in range(min(length, start + bits.bit_length() - 1), max(0, start - 1), -1):
                if bits >> end - start & 1 and (home := self._homes.pop(line.digest(end), None)):
                    return home, end
        return None, 0
