"""One request's load, into pages that nothing else sees until every record has been checked."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import StateClass
from warmturn.kernels.step import Ints
from warmturn.offload.backends import LocalBackend
from warmturn.offload.codec import RecordCodec
from warmturn.offload.record import HEADER_BYTES, BadRecordError
from warmturn.offload.tier import LocalTier, OffloadTier


@dataclass
class _Fetched:
    good: list[RecordAddress] = field(default_factory=list)
    missing: list[RecordAddress] = field(default_factory=list)
    damaged: dict[RecordAddress, str] = field(default_factory=dict)
    foreign: list[RecordAddress] = field(
        default_factory=list
    )  # whose names other numerics have taken
    is_foreign: bool = False  # some that are good are of other numerics
    ended_s: float = 0.0  # the engine hears of it only after its step


class Load:
    def __init__(
        self,
        codec: RecordCodec,
        sources: dict[OffloadTier, list[RecordAddress]],
        page_of: Callable[[RecordAddress], Ints],
        clock: Callable[[], float],
    ):
        self._codec, self._clock, self.started_s = codec, clock, clock()
        self._is_abandoned = False
        self._locks: list[threading.Lock] = []
        self.outstanding: Counter[OffloadTier] = Counter()  # batches
        self.has_failed = False  # a tier was at fault
        self.is_refused = False  # some of it is of other numerics, which may not be reused
        self.is_foreign = False  # or which may
        self.moved_bytes: Counter[StateClass] = Counter()
        self.took_s = 0.0
        self._sizes = {tier: sum(map(codec.record_bytes, each)) for tier, each in sources.items()}
        for tier, addresses in sources.items():
            for batch in codec.batches(addresses):
                self._locks.append(lock := threading.Lock())
                self.outstanding[tier] += 1
                pages = {address: page_of(address).copy() for address in batch}
                tier.run(
                    tier.readers,
                    partial(self._fetch, tier, pages, lock),
                    partial(self._fetched, tier, batch),
                )

    @property
    def is_complete(self) -> bool:
        return not (self.outstanding or self.has_failed or self.is_refused)

    def abandon(self) -> None:
        """Once this returns, it never touches the pool again. It waits for no store."""
        self._is_abandoned = True
        for lock in self._locks:
            with lock:
                pass

    def _fetch(
        self, tier: OffloadTier, pages: dict[RecordAddress, Ints], lock: threading.Lock
    ) -> _Fetched:
        """On one of the tier's threads."""
        fetched = _Fetched()
        if self._is_abandoned:
            return fetched
        if tier.is_down:
            raise ConnectionError("it is down")
        if isinstance(tier, LocalTier):
            backend = tier.local
            pages = {
                a: p
                for a, p in pages.items()
                if not self._fetch_in_place(backend, a, p, lock, fetched)
            }
        self._read(tier, {tier.key(a.name): a for a in pages}, pages, lock, fetched)
        if fetched.foreign and tier.is_remote:  # ours may lie beside them
            ours = {tier.second_key(a.name): a for a in fetched.foreign}
            self._read(tier, ours, pages, lock, fetched)
        fetched.ended_s = self._clock()
        return fetched

    def _read(
        self,
        tier: OffloadTier,
        keys: dict[str, RecordAddress],
        pages: dict[RecordAddress, Ints],
        lock: threading.Lock,
        fetched: _Fetched,
    ) -> None:
        codec = self._codec
        records = tier.backend.read({key: codec.record_bytes(a) for key, a in keys.items()})
        for (key, address), record in zip(keys.items(), records, strict=True):
            if record is None:
                fetched.missing.append(address)
                continue
            try:
                is_foreign = codec.is_foreign(address, record)
            except BadRecordError as error:
                fetched.damaged[address] = str(error)
                continue
            if is_foreign and key != address.name:
                fetched.damaged[address] = "it is not of the numerics that its key names"
            elif self._is_usable(address, is_foreign, fetched):
                with lock:
                    if not self._is_abandoned:
                        codec.decode(address, record, pages[address])
                        fetched.good.append(address)

    def _is_usable(self, address: RecordAddress, is_foreign: bool, fetched: _Fetched) -> bool:
        if is_foreign and not self._codec.reuses_inexact:
            fetched.foreign.append(address)
            return False
        fetched.is_foreign |= is_foreign
        return True

    def _fetch_in_place(
        self,
        backend: LocalBackend,
        address: RecordAddress,
        page: Ints,
        lock: threading.Lock,
        fetched: _Fetched,
    ) -> bool:
        """Saves a copy. Whatever goes wrong is left for the usual way to find and report."""
        header, pieces = (
            np.empty(HEADER_BYTES, np.uint8),
            self._codec.memory.in_place(page, address),
        )
        if pieces:
            with suppress(OSError, BadRecordError), backend.opened(address.name) as fill, lock:
                if not self._is_abandoned and fill([header, *pieces]):
                    is_foreign = self._codec.is_foreign(address, header, *pieces)
                    if self._is_usable(address, is_foreign, fetched):
                        fetched.good.append(address)
                    return True
        return False

    def _fetched(
        self, tier: OffloadTier, batch: list[RecordAddress], result: _Fetched | Exception, _: float
    ) -> None:
        now_s = self._clock()
        self.outstanding -= Counter([tier])
        if isinstance(result, Exception):
            self.has_failed = True
            tier.fault("read", result, len(batch))
            if not tier.is_down:  # they are written again when they are next computed
                tier.lost(batch)
            return
        self.took_s = max(self.took_s, result.ended_s - self.started_s)
        self.is_foreign |= result.is_foreign
        # Another load may have found, since this one was planned, that a name is not ours. A lookup
        # that was already under way may then have listed the other's record again.
        unchecked = [a for a in result.missing if not tier.present.get(a.name)]
        taken = [a for a in unchecked if a.name in tier.foreign]
        refused = {*result.foreign, *taken} - {*result.good, *result.damaged}
        self.is_refused |= bool(refused)
        self.has_failed |= len(result.good) + len(refused) < len(batch)
        if result.foreign:
            tier.met_foreign(result.foreign)
        tier.lost(refused)
        tier.saw((a.name for a in result.good if a.name in tier.present), is_checked=True)
        for address in result.good:
            self.moved_bytes[address.state_class] += self._codec.payload_bytes(address)
            tier.loaded_bytes[address.state_class] += self._codec.payload_bytes(address)
        # What was evicted while this was under way is no fault.
        if gone := [address for address in result.missing if address.name in tier.present]:
            tier.fault("read", f"record {gone[0].name} is gone", len(gone))
            tier.lost(gone)
        if result.damaged:
            address, cause = next(iter(result.damaged.items()))
            tier.fault("damaged", f"record {address.name}: {cause}", len(result.damaged))
            tier.discard(list(result.damaged))
        if not (self.outstanding[tier] or self._is_abandoned):
            tier.load_s += self.took_s
            tier.read_speed.note(self._sizes[tier], self.took_s, now_s)
