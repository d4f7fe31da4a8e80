"""The names of state outside the tree. They follow from the salt and the tokens alone."""

from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np

from warmturn.cache.layout import StateClass
from warmturn.cache.tree import Ids

KEY_TOKENS = 32  # in a link of the chain of digests. docs/records.md fixes this, and all else here
CLASSES = {state_class.value[0]: state_class for state_class in StateClass}  # by their letters


class Paging(NamedTuple):
    """How a line's state is cut into records. The defaults are the server's."""

    full: int = KEY_TOKENS  # in a whole page
    window: int = KEY_TOKENS
    grain: int = 1  # state is stored only at multiples of this

    def tokens(self, state_class: StateClass) -> int:
        return self.window if state_class is StateClass.WINDOW else self.full


PAGING = Paging()


class RecordAddress(NamedTuple):
    """Of a page of KV, whole or up to `end`, or of the recurrent state at `end`."""

    name: str
    state_class: StateClass
    end: int
    digest: bytes  # of the salt and all tokens up to `end`
    parent: bytes  # the same, up to `start`
    page_tokens: int = KEY_TOKENS

    @classmethod
    def named(cls, name: str) -> Self:
        """A name has only half of the parent's digest, and not the size of a page."""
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
    """Of the page that holds the token before `end`."""
    return (end - 1) // page_tokens * page_tokens


class TokenKeys:
    """Hashes each whole page once. The ids may still be growing past what is asked about."""

    def __init__(
        self,
        ids: Ids,
        salt: str | None,
        paging: Paging = PAGING,
        inputs: dict[int, bytes] | None = None,
    ):
        """`inputs` are digests of what its ids only stand for, such as images, by their starts."""
        self.ids, self.salt, self.paging, self.inputs = ids, salt, paging, inputs or {}
        seed = b"" if salt is None else b"s" + salt.encode(errors="surrogatepass")
        self._digests = [blake2b(seed, digest_size=16, person=b"warmturn salt").digest()]
        self._whole: dict[tuple[StateClass, int], RecordAddress] = {}

    @classmethod
    def after(cls, digest: bytes, ids: Ids) -> Self:
        """The rest of a line, whose positions count from the end of the page with that digest."""
        line = cls(ids, None)
        line._digests = [digest]
        return line

    def chain(self) -> list[bytes]:
        """The digests of all its whole pages."""
        self.digest(len(self.ids) - len(self.ids) % KEY_TOKENS)
        return self._digests[1:]

    def extend(self, ids: Ids) -> None:
        self.ids = np.concatenate([self.ids, ids])

    def digest(self, end: int) -> bytes:
        pages, rest = divmod(end, KEY_TOKENS)
        for page in range(len(self._digests) - 1, pages):
            digest = self._hash(page, (page + 1) * KEY_TOKENS)
            self._digests[page + 1 : page + 2] = [digest]  # right even if two threads get here
        return self._hash(pages, end) if rest else self._digests[pages]

    def address(self, state_class: StateClass, end: int) -> RecordAddress:
        if address := self._whole.get((state_class, end)):
            return address
        size = self.paging.tokens(state_class)
        digest, parent = self.digest(end), self.digest(page_start(end, size))
        name = f"{state_class[0]}{end}-{parent[:8].hex()}-{digest.hex()}"
        address = RecordAddress(name, state_class, end, digest, parent, size)
        if end % size == 0:
            self._whole[state_class, end] = address
        return address

    def pages(self, state_class: StateClass, start: int, end: int) -> list[RecordAddress]:
        """Those that hold the tokens from `start` to `end`."""
        if start >= end:
            return []
        size = self.paging.tokens(state_class)
        ends = range(page_start(start + 1, size) + size, end, size)
        return [self.address(state_class, each) for each in (*ends, end)]

    def whole_pages(self, state_class: StateClass, start: int, end: int) -> list[RecordAddress]:
        return self.pages(state_class, start, end - end % self.paging.tokens(state_class))

    def _hash(self, page: int, end: int) -> bytes:
        start = page * KEY_TOKENS
        text = self._digests[page] + self.ids[start:end].astype("<i4", copy=False).tobytes()
        if self.inputs:
            text += b"".join(self.inputs.get(at, b"") for at in range(start, end))
        return blake2b(text, digest_size=16).digest()
