"""Decides which records a bounded lower tier keeps. It is the cache core, with a page for an id.

An id is 32 bits of a page's digest, of which the last five are the length of a partial page. Such
a page is a leaf beside the whole one. Should two ids collide, a record goes unstored; what is
loaded is always found and checked by its whole digest.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from warmturn.cache.checkpoint import Checkpoint, Offers
from warmturn.cache.core import Cache
from warmturn.cache.keys import KEY_TOKENS, Address, Line
from warmturn.cache.labels import Labelled
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policies import Policy
from warmturn.cache.policies.hinted import Hinted
from warmturn.cache.store import CountingStore
from warmturn.cache.tier import Tier
from warmturn.cache.tree import Ids, ancestry


class Shelf:
    def __init__(
        self,
        record_bytes: Callable[[StateClass], int],
        window: int | None,
        capacity_bytes: int,
        policy: Policy,
        added: Callable[[list[Address]], None],
        removed: Callable[[list[Address]], None],
    ):
        """`record_bytes` is the most that one takes, or 0 for a class that is not stored."""
        full, in_window, recurrent = map(record_bytes, StateClass)
        window = window + KEY_TOKENS if window and in_window else None  # the last page may be short
        per_token = (-(-size_bytes // KEY_TOKENS) for size_bytes in (full, in_window))
        self._layout = Layout(next(per_token), next(per_token), window, recurrent, KEY_TOKENS)
        self.capacity_bytes, self._policy = capacity_bytes, Hinted(policy, 0)
        counting = self._counting = CountingStore(self._layout, capacity_bytes)
        self._store = Labelled(counting, KEY_TOKENS, _label, lambda _, new: added(new), removed)
        self._tier = Tier("shelf", self._layout, self._store, self._policy)
        self._cache = Cache(self._layout, [self._tier], remembered_ids=0)

    def owns(self, name: str) -> bool:
        return name in self._store.counts

    def file(self, line: Line, offers: Offers, is_past: Callable[[int], bool]) -> None:
        """Takes the checkpoints that its policy wants, with all that they need."""
        whole = _whole_ids(line, max(offers))
        for position, checkpoint in list(self._along(line, whole, max(offers))):
            if is_past(position):
                self._policy.supersede(checkpoint)
        for position, rank in sorted(offers.items(), key=lambda offer: (-offer[1], offer[0])):
            pages, rest = divmod(position, KEY_TOKENS)
            ids = np.append(whole[:pages], np.array([_id(line, position)] * (rest > 0), np.int32))
            if not (self._policy.wants(position, rank) and self.fits(position)):
                continue
            match = self._cache.lookup(ids)
            lease, _ = self._cache.acquire(replace(match, tier=None, resume=match.held))
            tail_start = self._layout.tail_start(len(ids))
            self._cache.commit(lease, ids, {len(ids): rank}, (line, position), tail_start)
            self._cache.release(lease)

    def retire(self, line: Line, after: int) -> None:
        found = self._along(line, _whole_ids(line, len(line.ids)), len(line.ids))
        self._policy.retire([checkpoint for position, checkpoint in found if position > after])

    def fits(self, position: int) -> bool:
        pages = -(-position // KEY_TOKENS)
        tail = pages - self._layout.tail_start(pages)
        return (
            sum(map(self._layout.size_bytes, StateClass, (pages, tail, 0))) <= self.capacity_bytes
        )

    def resize(self, capacity_bytes: int) -> None:
        self._counting.free_bytes += capacity_bytes - self.capacity_bytes
        self.capacity_bytes = capacity_bytes
        self._cache.make_room(self._tier, lambda: 0)

    def clear(self) -> None:
        self._cache.clear()

    def _along(self, line: Line, whole: Ids, length: int) -> Iterator[tuple[int, Checkpoint]]:
        """The checkpoints at prefixes of the line, with their positions in tokens."""
        tree = self._cache.tree
        last, known = tree.match(whole, None)
        parents = [*ancestry(last), tree.match(whole[:0], None)[0]] if last else []
        # A partial page ends a node of the path, or is a child of one.
        for node in dict.fromkeys(
            c for parent in parents if parent for c in parent.children.values()
        ):
            holding, final = self._tier.held.get(node), int(np.frombuffer(node.ids, np.int32)[-1])
            position = (node.end - 1) * KEY_TOKENS + (final % KEY_TOKENS or KEY_TOKENS)
            is_near = node.end <= known + 1 and position <= length
            if holding and holding.checkpoint and is_near and _id(line, position) == final:
                yield position, holding.checkpoint


def _id(line: Line, end: int) -> int:
    return (
        int.from_bytes(line.digest(end)[:4], "little", signed=True) & -KEY_TOKENS | end % KEY_TOKENS
    )


def _whole_ids(line: Line, length: int) -> Ids:
    digests = b"".join(line.digest(end)[:4] for end in range(KEY_TOKENS, length + 1, KEY_TOKENS))
    return np.frombuffer(digests, "<i4").astype(np.int32) & -KEY_TOKENS


def _label(
    source: tuple[Line, int], state_class: StateClass, start: int, end: int
) -> list[Address]:
    line, position = source
    if state_class is StateClass.RECURRENT:
        return [line.address(state_class, position)]
    return line.pages(state_class, start * KEY_TOKENS, min(position, end * KEY_TOKENS))
