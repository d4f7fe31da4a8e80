"""What a replica holds, by the digests of its events, and where a prompt could resume there."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.layout import Layout, StateClass

FULL, WINDOW, RECURRENT = StateClass

TIERS = ("device", "host", "disk", "remote")  # nearest first
KEY_BYTES = 250  # of memory, at most
_SHIFTS = {state_class: len(TIERS) * index for index, state_class in enumerate(StateClass)}
_EVERY_TIER = (1 << len(TIERS)) - 1


class IndexKey(NamedTuple):
    digest: bytes
    end: int
    parent: bytes  # of which 8 bytes count, and only if it ends inside a page

    @classmethod
    def at(cls, line: TokenKeys, end: int) -> "IndexKey":
        return cls(line.digest(end), end, line.digest(end - end % KEY_TOKENS))


class CacheIndex:
    """Beyond its bound it forgets what was least recently stored or routed to."""

    def __init__(self, most_keys: int):
        self.most_keys = most_keys
        self.masks: OrderedDict[bytes, int] = OrderedDict()  # a bit for each class and tier
        self.ends: dict[bytes, Counter[int]] = {}  # of those inside a page, by its parent
        self._inside: dict[bytes, tuple[bytes, int]] = {}

    def add(self, state_class: StateClass, tier: str, keys: Sequence[IndexKey]) -> None:
        bit = _bit(state_class, tier)
        for digest, end, parent in reversed(keys):  # so that a chain is forgotten from its end
            self.masks[digest] = self.masks.pop(digest, 0) | bit
            if end % KEY_TOKENS and digest not in self._inside:
                parent = parent[:8] if end > KEY_TOKENS else b""  # events leave out a salt's
                self._inside[digest] = parent, end
                self.ends.setdefault(parent, Counter())[end] += 1
        self.trim()

    def remove(self, state_class: StateClass, tier: str, digests: Iterable[bytes]) -> None:
        self._unset(digests, _bit(state_class, tier))

    def clear(self, *tiers: str) -> None:
        self._unset(list(self.masks), sum(_bit(c, tier) for c in StateClass for tier in tiers))

    def touch(self, line: TokenKeys) -> None:
        for digest in reversed(list(takewhile(self.masks.__contains__, line.chain()))):
            self.masks.move_to_end(digest)

    def trim(self) -> None:
        self._unset(list(islice(self.masks, max(0, len(self.masks) - self.most_keys))), -1)

    def _unset(self, digests: Iterable[bytes], bits: int) -> None:
        for digest in digests:
            if mask := self.masks.get(digest, 0) & ~bits:
                self.masks[digest] = mask
            elif self.masks.pop(digest, 0) and digest in self._inside:
                parent, end = self._inside.pop(digest)
                self.ends[parent] -= Counter([end])
                if not self.ends[parent]:
                    del self.ends[parent]


@dataclass(frozen=True)
class Costs:
    """What it takes a replica to resume."""

    layout: Layout
    byte_s: Mapping[str, float]  # to load, for each of the tiers that count
    replay_s: float | None = None  # to rebuild a window, if it would


class ResumeSearch:
    """For one prompt, in indexes that together say what one replica can reach."""

    def __init__(self, line: TokenKeys, indexes: Sequence[CacheIndex], costs: Costs):
        self._line, self._indexes, self._costs, self._layout = line, indexes, costs, costs.layout
        self._tiers = sum(1 << TIERS.index(tier) for tier in costs.byte_s)
        self._masks: list[int] = []  # of the pages that it has full KV for
        for digest in line.chain():
            if not (mask := self._mask(digest)) & self._tiers:
                break
            self._masks.append(mask)

    def options(self) -> Iterator[tuple[int, float]]:
        """Resume points, each with the time that its state would take to reach the device."""
        layout, pages, limit = self._layout, len(self._masks), len(self._line.ids) - 1
        partial = [end for end, mask in self._inside(pages) if mask & self._tiers]
        held = max(0, min(limit, max(partial, default=pages * KEY_TOKENS)))
        if not layout.has_checkpoints:
            yield held, self._full_s(held)
            return
        if self._costs.replay_s is not None:
            yield held, self._full_s(held) + self._costs.replay_s
        for position, state_s in self._anchors(held):
            if position <= limit and (window_s := self._window_s(position)) is not None:
                yield position, self._full_s(position) + state_s + window_s
                return

    def _anchors(self, held: int) -> Iterator[tuple[int, float]]:
        """From the furthest back. The device tells of no partial page of KV, but a checkpoint
        there implies one."""
        if not self._layout.recurrent_bytes:
            ends = range(held - held % KEY_TOKENS, 0, -KEY_TOKENS)
            yield from ((end, 0.0) for end in (held, *ends))
            return
        for page in range(len(self._masks), -1, -1):
            whole = [(page * KEY_TOKENS, self._masks[page - 1])] if page else []
            for end, mask in (*self._inside(page), *whole):
                if (byte_s := self._byte_s(RECURRENT, mask)) is not None:
                    yield end, byte_s * self._layout.recurrent_bytes

    def _full_s(self, position: int) -> float:
        counts = Counter(self._masks[: position // KEY_TOKENS])
        pages_s = sum(n * (self._byte_s(FULL, mask) or 0) for mask, n in counts.items())
        return pages_s * self._layout.size_bytes(FULL, KEY_TOKENS)

    def _window_s(self, position: int) -> float | None:
        """Only the pages that lie wholly in a tail are sure to have been told of."""
        first, pages_s = -(-self._layout.tail_start(position) // KEY_TOKENS), 0.0
        for page in reversed(range(first, position // KEY_TOKENS)):
            if (byte_s := self._byte_s(WINDOW, self._masks[page])) is None:
                return None
            pages_s += byte_s
        return pages_s * self._layout.size_bytes(WINDOW, KEY_TOKENS)

    def _inside(self, page: int) -> list[tuple[int, int]]:
        line = self._line
        parent = line.digest(page * KEY_TOKENS)[:8] if page else b""
        ends = {end for index in self._indexes for end in index.ends.get(parent, ())}
        within = sorted((end for end in ends if end <= len(line.ids)), reverse=True)
        return [(end, self._mask(line.digest(end))) for end in within]

    def _mask(self, digest: bytes) -> int:
        mask = 0
        for index in self._indexes:
            mask |= index.masks.get(digest, 0)
        return mask

    def _byte_s(self, state_class: StateClass, mask: int) -> float | None:
        tiers = mask >> _SHIFTS[state_class] & _EVERY_TIER & self._tiers
        return self._costs.byte_s[TIERS[(tiers & -tiers).bit_length() - 1]] if tiers else None


def _bit(state_class: StateClass, tier: str) -> int:
    return 1 << _SHIFTS[state_class] + TIERS.index(tier)
