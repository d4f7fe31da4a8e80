"""A priority queue whose items can be moved and taken out."""

import heapq
from collections.abc import Hashable
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class PriorityQueue(Generic[T]):
    """A min-heap of distinct items. Among equal keys, the item that was put first comes first."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, T]] = []  # with entries that have been overtaken
        self._entries: dict[T, tuple[float, int, T]] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: T, key: float) -> None:
        entry = self._entries[item] = key, next(self._serials), item
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 4 * len(self._entries) + 64:
            self._heap = sorted(self._entries.values())

    def discard(self, item: T) -> None:
        self._entries.pop(item, None)

    def first(self) -> tuple[float, T]:
        while self._entries.get((entry := self._heap[0])[2]) is not entry:
            heapq.heappop(self._heap)
        return entry[0], entry[2]

    def pop(self) -> T:
        self.discard(item := self.first()[1])
        return item
