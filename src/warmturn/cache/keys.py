"""The names of stored state, which follow from the salt and the tokens alone.

Each page's digest is the hash of the digest before it and of its own tokens, as with vLLM's block
hashes. docs/reference/records.md fixes the details, since the names are part of the stored format.
"""

from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from warmturn.cache.layout import StateClass
from warmturn.cache.tree import Ids

KEY_TOKENS = 32  # The tokens in one link of the chain of digests.
CLASSES = {state_class.value[0]: state_class for state_class in StateClass}  # By their letters.


class Paging(NamedTuple):
    """How state is cut into records. The defaults are the server's, and vLLM's blocks differ."""

    full: int = KEY_TOKENS  # The tokens in a whole page of each class.
    window: int = KEY_TOKENS
    grain: int = 1  # State is stored only at multiples of this many tokens.

    def tokens(self, state_class: StateClass) -> int:
        return self.window if state_class is StateClass.WINDOW else self.full


PAGING = Paging()


class RecordAddress(NamedTuple):
    """Identifies a record: a page of KV that ends at `end`, or the recurrent state at `end`."""

    name: str
    state_class: StateClass
    end: int
    digest: bytes  # Of the salt and all tokens up to `end`.
    parent: bytes  # The same, up to `start`.
    page_tokens: int = KEY_TOKENS

    @classmethod
    def named(cls, name: str) -> Self:
        """Parses a name, which has only half of the parent's digest, and not the size of a page."""
        head, parent, digest = name.split("-")
        digests = bytes.fromhex(digest), bytes.fromhex(parent)
        return cls(name, CLASSES[head[0]], int(head[1:]), *digests)

    @property
    def start(self) -> int:
        return page_start(self.end, self.page_tokens)

    @property
    def is_whole_page(self) -> bool:
        return self.state_class is not StateClass.RECURRENT and self.end % self.page_tokens == 0


def page_start(end: int, page_tokens: int = KEY_TOKENS) -> int:
    """The start of the page that holds the token before `end`."""
    return (end - 1) // page_tokens * page_tokens


class TokenKeys:
    """The digests and record addresses of one sequence of tokens. Each is computed when it is first
    needed, so the ids may still be growing past that point.

    `inputs` has the digests of anything that ids only stand for, such as images, by position. A
    tier's thread may use it at the same time as the engine's, so its lists only ever grow by slice
    assignments that are right whichever thread comes first.
    """

    def __init__(
        self,
        ids: Ids,
        salt: str | None,
        paging: Paging = PAGING,
        inputs: dict[int, bytes] | None = None,
    ):
        self.ids = ids
        self.salt = salt
        self.paging = paging
        self.inputs = inputs or {}
        seed = b"" if salt is None else b"s" + salt.encode(errors="surrogatepass")
        self._digests = [blake2b(seed, digest_size=16, person=b"warmturn salt").digest()]
        self._full_pages: list[RecordAddress] = []  # The first whole pages of full KV, in order.

    @classmethod
    def after(cls, digest: bytes, ids: Ids) -> Self:
        """The keys of ids that follow the page with that digest. Positions count from there."""
        keys = cls(ids, None)
        keys._digests = [digest]
        return keys

    @property
    def known_pages(self) -> int:
        """How many of its first pages of full KV already have their addresses."""
        return len(self._full_pages)

    def adopt(self, pages: list[RecordAddress]) -> None:
        """Takes the addresses of its first pages from an earlier turn, instead of hashing again."""
        assert self.paging.full == KEY_TOKENS
        self._digests[1 : len(pages) + 1] = list(map(attrgetter("digest"), pages))
        self._full_pages[: len(pages)] = pages

    def chain(self) -> list[bytes]:
        """The digests of all its whole pages."""
        self.digest(len(self.ids) - len(self.ids) % KEY_TOKENS)
        return self._digests[1:]

    def extend(self, ids: Ids) -> None:
        self.ids = np.concatenate([self.ids, ids])

    def digest(self, end: int) -> bytes:
        """The digest of the salt and the first `end` tokens."""
        pages, rest = divmod(end, KEY_TOKENS)
        for page in range(len(self._digests) - 1, pages):
            self._digests[page + 1 : page + 2] = [self._hash(page, (page + 1) * KEY_TOKENS)]
        return self._hash(pages, end) if rest else self._digests[pages]

    def address(self, state_class: StateClass, end: int) -> RecordAddress:
        size = self.paging.tokens(state_class)
        digest = self.digest(end)
        parent = self.digest(page_start(end, size))
        name = f"{state_class[0]}{end}-{parent[:8].hex()}-{digest.hex()}"
        return RecordAddress(name, state_class, end, digest, parent, size)

    def pages(self, state_class: StateClass, start: int, end: int) -> list[RecordAddress]:
        """The pages that hold the tokens from `start` to `end`. The last may be partial."""
        if start >= end:
            return []
        is_partial = end % self.paging.tokens(state_class)
        whole = self.whole_pages(state_class, start, end)
        return [*whole, self.address(state_class, end)] if is_partial else whole

    def whole_pages(self, state_class: StateClass, start: int, end: int) -> list[RecordAddress]:
        """The same, without a partial last page."""
        size = self.paging.tokens(state_class)
        first = start // size
        stop = end // size
        known = len(self._full_pages)
        if state_class is not StateClass.FULL or first > known:
            return [self.address(state_class, (page + 1) * size) for page in range(first, stop)]
        if stop > known:
            new = [self.address(state_class, (page + 1) * size) for page in range(known, stop)]
            self._full_pages[known:stop] = new
        return self._full_pages[first:stop]

    def _hash(self, page: int, end: int) -> bytes:
        start = page * KEY_TOKENS
        text = self._digests[page] + self.ids[start:end].astype("<i4", copy=False).tobytes()
        if self.inputs:
            text += b"".join(self.inputs.get(at, b"") for at in range(start, end))
        return blake2b(text, digest_size=16).digest()
