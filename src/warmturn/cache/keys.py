"""The names of state outside the tree. They follow from the salt and the tokens alone."""

from hashlib import blake2b
from typing import NamedTuple, Self

from warmturn.cache.layout import StateClass
from warmturn.cache.tree import Ids

KEY_TOKENS = 32  # in a whole page. docs/records.md fixes this, and all else here
CLASSES = {state_class.value[0]: state_class for state_class in StateClass}  # by their letters


class Address(NamedTuple):
    """Of a page of KV, whole or up to `end`, or of the recurrent state at `end`."""

    name: str
    state_class: StateClass
    end: int
    digest: bytes  # of the salt and all tokens up to `end`
    parent: bytes  # the same, up to `start`

    @classmethod
    def named(cls, name: str) -> Self:
        """A name has only half of the parent's digest."""
        head, parent, digest = name.split("-")
        digests = bytes.fromhex(digest), bytes.fromhex(parent)
        return cls(name, CLASSES[head[0]], int(head[1:]), *digests)

    @property
    def start(self) -> int:
        return page_start(self.end)

    @property
    def is_whole_page(self) -> bool:
        return self.state_class is not StateClass.RECURRENT and self.end % KEY_TOKENS == 0


def page_start(end: int) -> int:
    """Of the page that holds the token before `end`."""
    return (end - 1) // KEY_TOKENS * KEY_TOKENS


class Line:
    """Hashes each whole page once. The ids may still be growing past what is asked about."""

    def __init__(self, ids: Ids, salt: str | None):
        self.ids, self.salt = ids, salt
        seed = b"" if salt is None else b"s" + salt.encode(errors="surrogatepass")
        self._digests = [blake2b(seed, digest_size=16, person=b"warmturn salt").digest()]
        self._whole: dict[tuple[StateClass, int], Address] = {}

    def digest(self, end: int) -> bytes:
        pages, rest = divmod(end, KEY_TOKENS)
        for page in range(len(self._digests) - 1, pages):
            digest = self._hash(page, (page + 1) * KEY_TOKENS)
            self._digests[page + 1 : page + 2] = [digest]  # right even if two threads get here
        return self._hash(pages, end) if rest else self._digests[pages]

    def address(self, state_class: StateClass, end: int) -> Address:
        if address := self._whole.get((state_class, end)):
            return address
        digest, parent = self.digest(end), self._digests[(end - 1) // KEY_TOKENS]
        name = f"{state_class[0]}{end}-{parent[:8].hex()}-{digest.hex()}"
        address = Address(name, state_class, end, digest, parent)
        if end % KEY_TOKENS == 0:
            self._whole[state_class, end] = address
        return address

    def pages(self, state_class: StateClass, start: int, end: int) -> list[Address]:
        """Those that hold the tokens from `start` to `end`."""
        if start >= end:
            return []
        ends = range(page_start(start + 1) + KEY_TOKENS, end, KEY_TOKENS)
        return [self.address(state_class, each) for each in (*ends, end)]

    def _hash(self, page: int, end: int) -> bytes:
        ids = self.ids[page * KEY_TOKENS : end].astype("<i4", copy=False)
        return blake2b(self._digests[page] + ids.tobytes(), digest_size=16).digest()
