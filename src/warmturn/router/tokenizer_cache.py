"""Tokenises a long text in pieces that it remembers, so that a history is tokenised only once."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from warmturn.cache.tree import Ids

Encode = Callable[[str], tuple[list[int], list[int]]]  # gives ids, and where each ends

_CHARACTERS = 1024
_MARGIN = 64
_MOST_MERGED = 16  # beyond these, the rest of the text is one piece
_OWN_BYTES = 1000  # of a piece, beside its tokens


class _TokenizedPiece(NamedTuple):
    """The tokens of about a thousand characters of a text."""

    ids: Ids
    ends: Ids  # from its start
    head: bytes  # the tokens on both sides of its start
    tail: bytes


class TokenizerCache:
    """Tokenises a text piece by piece, and caches the pieces. It is thread-safe.

    Each piece is tokenised with a margin of its neighbours' text. Two pieces that disagree on the
    tokens around their seam are merged.
    """

    def __init__(self, encode: Encode, size_bytes: int):
        self._encode = encode
        self._lock = threading.Lock()
        self._known = LRUCache[int, _TokenizedPiece](size_bytes, _size_bytes)

    def ids(self, text: str, salt: str | None) -> Ids:
        return np.concatenate([piece.ids for _, piece in self._cut(text, salt)])

    def with_ends(self, text: str, salt: str | None) -> tuple[list[int], list[int]]:
        pieces = self._cut(text, salt)
        ends = np.concatenate([start + piece.ends for start, piece in pieces])
        return np.concatenate([piece.ids for _, piece in pieces]).tolist(), ends.tolist()

    def _cut(self, text: str, salt: str | None) -> list[tuple[int, _TokenizedPiece]]:
        """Returns each piece with its offset. Salts share no piece, or the time taken would reveal
        another tenant's prompts."""
        pieces: list[tuple[int, _TokenizedPiece]] = []
        start = 0
        end = _CHARACTERS
        while start < len(text) or not pieces:
            lead = min(start, _MARGIN)
            piece = self._piece(text[start - lead : end + _MARGIN], lead, end - start, salt)
            if pieces and not (piece.head and piece.head == pieces[-1][1].tail):
                start = pieces.pop()[0]
                end = end if end - start <= _MOST_MERGED * _CHARACTERS else len(text)
            else:
                pieces.append((start, piece))
                start = end
                end = end + _CHARACTERS
        return pieces

    def _piece(self, text: str, lead: int, length: int, salt: str | None) -> _TokenizedPiece:
        key = hash((text, lead, length, salt))
        with self._lock:
            if key in self._known:
                return self._known[key]
        ids, ends = (np.array(each, np.int32) for each in self._encode(text))
        ends -= lead

        def around(at: int) -> bytes:
            near = abs(ends - at) <= _MARGIN // 2
            return bytes(ids[near].tobytes() + (ends[near] - at).tobytes())

        own = (ends > (0 if lead else -1)) & (ends <= length)
        piece = _TokenizedPiece(ids[own], ends[own], around(0), around(length))
        with self._lock, suppress(ValueError):  # It is larger than the whole cache.
            self._known[key] = piece
        return piece


def _size_bytes(piece: _TokenizedPiece) -> int:
    return _OWN_BYTES + piece.ids.nbytes + piece.ends.nbytes
