"""Remembers where each conversation's last prompt went, whether or not its state was kept."""

from collections import OrderedDict
from typing import Generic, TypeVar

from warmturn.cache.keys import KEY_TOKENS, TokenKeys

T = TypeVar("T")

_REMEMBERED = 1 << 16


class AffinityTable(Generic[T]):
    def __init__(self) -> None:
        self._homes: OrderedDict[bytes, T] = OrderedDict()  # by the digest of what is settled
        self._ends: OrderedDict[bytes, int] = OrderedDict()  # a bit for each after a page's digest

    def put(self, line: TokenKeys, settled: int, home: T) -> None:
        page = line.digest(settled - settled % KEY_TOKENS)
        self._ends[page] = self._ends.pop(page, 0) | 1 << settled % KEY_TOKENS
        self._homes[line.digest(settled)] = home
        for table in (self._homes, self._ends):
            if len(table) > _REMEMBERED:
                table.popitem(last=False)

    def take(self, line: TokenKeys) -> tuple[T | None, int]:
        """Of the longest prompt that it goes on from, with that one's length. Only once: a second
        that goes on from there is a branch."""
        length = len(line.ids)
        for start in range(length - length % KEY_TOKENS, -1, -KEY_TOKENS):
            bits = self._ends.get(line.digest(start), 0)
            for end in range(min(length, start + bits.bit_length() - 1), max(0, start - 1), -1):
                if bits >> end - start & 1 and (home := self._homes.pop(line.digest(end), None)):
                    return home, end
        return None, 0
