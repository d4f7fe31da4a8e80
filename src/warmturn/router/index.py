"""The router's index of what a replica has cached, and the search for a resume point in it."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.cache.layout import Layout, StateClass
from warmturn.offload.cost import CostModel

FULL, WINDOW, RECURRENT = StateClass

TIERS = ("device", "host", "disk", "remote")  # nearest first
KEY_BYTES = 250  # The most memory that one key takes.
_SHIFTS = {state_class: len(TIERS) * index for index, state_class in enumerate(StateClass)}


class IndexKey(NamedTuple):
    """Identifies a prefix in a `CacheIndex`."""

    digest: bytes
    end: int
    parent: bytes  # The digest of the last whole page. Only a key inside a page needs it.

    @classmethod
    def at(cls, keys: TokenKeys, end: int) -> "IndexKey":
        return cls(keys.digest(end), end, keys.digest(end - end % KEY_TOKENS))


class CacheIndex:
    """Maps each prefix to the classes of state that one replica holds of it, and their tiers.

    Beyond `most_keys`, it forgets the keys that were least recently stored or routed to.
    """

    def __init__(self, most_keys: int):
        self.most_keys = most_keys
        self.masks: OrderedDict[bytes, int] = OrderedDict()  # a bit for each class and tier
        self.ends: dict[bytes, Counter[int]] = {}  # Where keys end inside a page, by its parent.
        self._partial: dict[bytes, tuple[bytes, int]] = {}

    def add(self, state_class: StateClass, tier: str, added: Sequence[IndexKey]) -> None:
        bit = _bit(state_class, tier)
        for digest, end, parent in reversed(added):  # so that a chain is forgotten from its end
            self.masks[digest] = self.masks.pop(digest, 0) | bit
            if end % KEY_TOKENS and digest not in self._partial:
                parent = parent[:8] if end > KEY_TOKENS else b""  # events leave out a salt's
                self._partial[digest] = parent, end
                self.ends.setdefault(parent, Counter())[end] += 1
        self.trim()

    def remove(self, state_class: StateClass, tier: str, digests: Iterable[bytes]) -> None:
        self._unset(digests, _bit(state_class, tier))

    def clear(self, *tiers: str) -> None:
        self._unset(list(self.masks), sum(_bit(c, tier) for c in StateClass for tier in tiers))

    def touch(self, keys: TokenKeys) -> None:
        for digest in reversed(list(takewhile(self.masks.__contains__, keys.chain()))):
            self.masks.move_to_end(digest)

    def trim(self) -> None:
        self._unset(list(islice(self.masks, max(0, len(self.masks) - self.most_keys))), -1)

    def _unset(self, digests: Iterable[bytes], bits: int) -> None:
        for digest in digests:
            if mask := self.masks.get(digest, 0) & ~bits:
                self.masks[digest] = mask
            elif self.masks.pop(digest, 0) and digest in self._partial:
                parent, end = self._partial.pop(digest)
                self.ends[parent] -= Counter([end])
                if not self.ends[parent]:
                    del self.ends[parent]


class ResumeSearch:
    """Finds where one prompt could resume on one replica, in the indexes of all that it can reach.

    Only the tiers for which `costs` has a read speed are searched. `replay_tokens` is how many
    tokens the replica runs again to rebuild a window, if it does that.
    """

    def __init__(
        self,
        keys: TokenKeys,
        indexes: Sequence[CacheIndex],
        layout: Layout,
        costs: CostModel,
        replay_tokens: int | None = None,
    ):
        self._keys = keys
        self._indexes = indexes
        self._layout = layout
        self._costs = costs
        self._replay_tokens = replay_tokens
        self._tiers = sum(1 << TIERS.index(tier) for tier in costs.read_s_per_byte)
        self._masks: list[int] = []  # One for each of the first pages whose full KV is there.
        for digest in keys.chain():
            if not (mask := self._mask(digest)) & self._tiers:
                break
            self._masks.append(mask)

    def resume_points(self) -> Iterator[tuple[int, float]]:
        """Yields positions, each with the time that its state would take to reach the device."""
        pages = len(self._masks)
        limit = len(self._keys.ids) - 1
        partial = [end for end, mask in self._partial_pages(pages) if mask & self._tiers]
        held = max(0, min(limit, max(partial, default=pages * KEY_TOKENS)))
        if not self._layout.has_checkpoints:
            yield held, self._full_s(held)
            return
        if self._replay_tokens:
            yield held, self._full_s(held) + self._costs.prefill_s(self._replay_tokens)
        for position, recurrent_s in self._checkpoints(held):
            if position <= limit and (window_s := self._window_s(position)) is not None:
                yield position, self._full_s(position) + recurrent_s + window_s
                return

    def _checkpoints(self, held: int) -> Iterator[tuple[int, float]]:
        """Yields the positions that lack no recurrent state, last first, with the time to load it.

        The device announces no partial page of KV, but a checkpoint there implies one.
        """
        if not self._layout.recurrent_bytes:
            ends = range(held - held % KEY_TOKENS, 0, -KEY_TOKENS)
            yield from ((end, 0.0) for end in (held, *ends))
            return
        for page in range(len(self._masks), -1, -1):
            whole = [(page * KEY_TOKENS, self._masks[page - 1])] if page else []
            for end, mask in (*self._partial_pages(page), *whole):
                if tier := self._nearest_tier(RECURRENT, mask):
                    yield end, self._costs.load_s({tier: self._layout.recurrent_bytes})

    def _full_s(self, position: int) -> float:
        return self._load_s(FULL, self._masks[: position // KEY_TOKENS])

    def _window_s(self, position: int) -> float | None:
        """Returns the time to load the window before a position, or None if part of it is missing.

        Only pages that lie wholly in the window are checked, as others may not have been announced.
        """
        first = -(-self._layout.tail_start(position) // KEY_TOKENS)
        pages = range(first, position // KEY_TOKENS)
        for page in reversed(pages):
            if not self._nearest_tier(WINDOW, self._masks[page]):
                return None
        return self._load_s(WINDOW, self._masks[pages.start : pages.stop])

    def _load_s(self, state_class: StateClass, masks: list[int]) -> float:
        """The time to load those pages, each from the nearest tier that has it."""
        page_bytes = self._layout.size_bytes(state_class, KEY_TOKENS)
        bytes_by_tier = Counter[str]()
        for mask, pages in Counter(masks).items():
            if tier := self._nearest_tier(state_class, mask):
                bytes_by_tier[tier] += pages * page_bytes
        return self._costs.load_s(bytes_by_tier)

    def _partial_pages(self, page: int) -> list[tuple[int, int]]:
        """The end and the mask of each key that ends inside that page, last first."""
        keys = self._keys
        parent = keys.digest(page * KEY_TOKENS)[:8] if page else b""
        ends = {end for index in self._indexes for end in index.ends.get(parent, ())}
        within = sorted((end for end in ends if end <= len(keys.ids)), reverse=True)
        return [(end, self._mask(keys.digest(end))) for end in within]

    def _mask(self, digest: bytes) -> int:
        mask = 0
        for index in self._indexes:
            mask |= index.masks.get(digest, 0)
        return mask

    def _nearest_tier(self, state_class: StateClass, mask: int) -> str | None:
        tiers = mask >> _SHIFTS[state_class] & self._tiers
        return TIERS[(tiers & -tiers).bit_length() - 1] if tiers else None


def _bit(state_class: StateClass, tier: str) -> int:
    return 1 << _SHIFTS[state_class] + TIERS.index(tier)
