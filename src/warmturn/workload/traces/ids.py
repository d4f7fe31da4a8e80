"""Turns hash ids into the cache's int32, and keeps one copy of a prefix that requests repeat."""

import re
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from warmturn.cache.tree import Ids
from warmturn.workload.trace import TraceEntry

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_BRANCHES = 16  # of one conversation, that may be growing at a time


class HashNumbering:
    """A map from hash ids to int32. Ids from 0 to 2**31 - 1 stay, and others become negative."""

    def __init__(self) -> None:
        self._numbers: dict[int | str, int] = {}

    def ids(self, hashes: Any, path: str = "hash_ids") -> Ids:
        if not isinstance(hashes, list):
            raise ValueError(f"{path}: expected a list")
        with suppress(struct.error):
            ids = np.frombuffer(struct.pack(f"{len(hashes)}i", *hashes), np.int32)
            if ids.min(initial=0) >= 0:
                return ids
        return np.array([self._number(each, path) for each in hashes], np.int32)

    def _number(self, given: Any, path: str) -> int:
        if isinstance(given, str):
            given = int(given) if _INTEGER.fullmatch(given) else given
        elif isinstance(given, float) and given.is_integer() and abs(given) < 2**53:
            given = int(given)
        elif not isinstance(given, int):
            raise ValueError(f"{path}: expected integers or strings, not {str(given)[:40]}")
        if isinstance(given, int) and 0 <= given < 2**31:
            return given
        return self._numbers.setdefault(given, -1 - len(self._numbers))


class PrefixSharer:
    """Lets the entries of a conversation, given from the last back, share their ids' memory."""

    def __init__(self) -> None:
        self._branches: deque[Ids] = deque(maxlen=_BRANCHES)

    def shared(self, ids: Ids) -> Ids:
        """A view of a later entry's ids if that extends these, and otherwise these."""
        own = ids.tobytes()
        size = len(ids)
        for index, later in enumerate(self._branches):
            if later[:size].tobytes() == own:
                ids = later[:size]
                del self._branches[index]
                break
        self._branches.appendleft(ids)
        return ids


def share_prefixes(entries: Sequence[TraceEntry]) -> None:
    """Ids that a later entry of the conversation extends become a view of that entry's."""
    branches = PrefixSharer()
    for entry in reversed(entries):
        entry.ids = branches.shared(entry.ids)
