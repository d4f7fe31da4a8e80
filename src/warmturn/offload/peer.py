"""Another server as a tier. A prefill worker stores to it. A decoder loads from it, and so does a
replica that borrows or adopts a history."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from warmturn.cache.keys import RecordAddress, TokenKeys, page_start
from warmturn.cache.layout import Layout, StateClass
from warmturn.kernels.step import Bytes
from warmturn.offload.cost import Speed
from warmturn.offload.tier import OffloadTier, TierContext

FULL, WINDOW, RECURRENT = StateClass

Pull = Callable[[Mapping[str, int]], list[Bytes]]  # records by name, with their sizes


def records_to_resume(layout: Layout, keys: TokenKeys, held: int, position: int) -> list[str]:
    """Names the records that a server with full KV up to `held` needs to resume at a position."""
    found = keys.pages(FULL, page_start(held + 1), position) if held < position else []
    found += keys.pages(WINDOW, layout.tail_start(position), position)
    found += [keys.address(RECURRENT, position)] if layout.recurrent_bytes else []
    return [address.name for address in found]


class _PeerBackend:
    """On a prefill worker it keeps records in memory. On a decoder it pulls them from the
    worker."""

    def __init__(self) -> None:
        self.records: dict[str, Bytes] = {}
        self.pulls: dict[str, list[Pull]] = {}  # Any of a name's pulls can fetch it.

    def has(self, names: Sequence[str]) -> list[bool]:
        return [name in self.pulls for name in names]

    def read(self, sizes: Mapping[str, int]) -> Iterator[Bytes | None]:
        shares: dict[Pull, dict[str, int]] = {}
        for name, size_bytes in sizes.items():
            for pull in self.pulls.get(name, [])[-1:]:
                shares.setdefault(pull, {})[name] = size_bytes
        found = {n: r for pull, own in shares.items() for n, r in zip(own, pull(own), strict=True)}
        return map(found.get, sizes)

    def write(self, records: Mapping[str, Bytes]) -> None:
        self.records |= records

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self.records.pop(name, None)


class PeerTier(OffloadTier):
    """One end of a hand-over. It holds only what hand-overs in progress need, and announces none of
    it.

    Its speed is never measured, so a load from it always wins: the decoder is not meant to prefill.
    """

    is_remote = False
    needs_windows = True

    def __init__(self, context: TierContext):
        self._records = _PeerBackend()
        super().__init__("peer", self._records, replace(context, announce=lambda *_: None))
        self.read_speed = Speed(fresh_s=-1)
        self._wanted: Counter[str] = Counter()

    @property
    def is_in_use(self) -> bool:
        return bool(self._wanted or self.present or self.foreign)

    # On a prefill worker.

    def wants(self, name: str) -> bool:
        return name in self._wanted

    def want(self, names: Collection[str]) -> None:
        self._wanted.update(names)

    def mark_stored(self, keys: TokenKeys, addresses: list[RecordAddress]) -> None:
        self._records.delete([each.name for each in addresses if each.name not in self._wanted])

    def staged(self, names: Collection[str]) -> dict[str, Bytes] | None:
        """Returns those records, or None while any is still being copied."""
        records = self._records.records
        is_over = self.pending.isdisjoint(names)
        return {name: records[name] for name in names if name in records} if is_over else None

    def unwant(self, names: Collection[str]) -> None:
        self._wanted -= Counter(names)
        self._records.delete([name for name in names if name not in self._wanted])

    # On a decoder, or a replica.

    def offer(self, names: Collection[str], pull: Pull) -> None:
        for name in names:
            self._records.pulls.setdefault(name, []).append(pull)
        self.mark_present(names)

    def offer_in_memory(self, records: Mapping[str, Bytes]) -> Callable[[], None]:
        """Offers records that are already in memory, and returns the function that withdraws them.
        They are checked as they are loaded."""

        def pull(sizes: Mapping[str, int]) -> list[Bytes]:
            return [records[name] for name in sizes]

        self.offer(records, pull)
        return partial(self.withdraw, records, pull)

    def withdraw(self, names: Collection[str], pull: Pull) -> None:
        pulls = self._records.pulls
        for name in names:
            pulls[name].remove(pull)
            if not pulls[name]:
                del pulls[name]
                self.present.pop(name, None)
                self.foreign.pop(name, None)

    def status(self) -> dict[str, Any]:
        used_bytes = sum(map(len, list(self._records.records.values())))
        return super().status() | {"used_bytes": used_bytes}

    def clear(self) -> None:
        """It has nothing that outlasts its request."""
