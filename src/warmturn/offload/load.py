"""One request's load: the states that it goes through, and the reads that fill its pages.

    IDLE --lookup--> WAITING --poll--> IDLE --load--> LOADING --poll--> LOADED or FAILED

`OffloadManager` makes these transitions, and its `cancel` leads from any state back to IDLE. The
pages belong to the request alone, and nothing reads them until every record has been checked.
"""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from warmturn.cache.keys import RecordAddress
from warmturn.cache.layout import StateClass
from warmturn.kernels.step import Bytes, Ints
from warmturn.offload.backends import LocalBackend
from warmturn.offload.backends.host import HostBackend
from warmturn.offload.codec import RecordCodec
from warmturn.offload.in_place import InPlaceRecord
from warmturn.offload.lookup import ResumePlan
from warmturn.offload.record import HEADER_BYTES, BadRecordError
from warmturn.offload.tier import LocalTier, OffloadTier

MOST_FAILURES = 3  # After this many failed loads, a request recomputes instead.

PageOf = Callable[[RecordAddress], Ints]  # Gives the blocks of the page that a record belongs in.


class LoadState(Enum):
    """Where a request is in getting its state from the tiers."""

    IDLE = auto()
    WAITING = auto()  # For its names to be hashed, a remote tier's answer, or a store it needs.
    LOADING = auto()
    LOADED = auto()
    FAILED = auto()  # Look it up again: the tiers now know what was damaged or gone.


class LoadRequest:
    """What the `OffloadManager` knows of one request. Its owner reads `state` after a poll."""

    def __init__(self) -> None:
        self.state = LoadState.IDLE
        self.failures = 0
        self.failed_until = 0  # A load that failed would have resumed the request here.
        self.has_asked_hasher = False  # A worker has been given the hashing for its lookups.
        self.checkpoint_addresses: dict[int, RecordAddress] = {}  # See `Query`.
        self.has_asked_remote = False
        self.has_awaited_stores = False
        self.reads: Reads | None = None  # From LOADING on.
        self._deadline_s = 0.0
        self._is_ready: Callable[[], bool] = bool
        self._awaited_tier: OffloadTier | None = None

    def wait(
        self, is_ready: Callable[[], bool], deadline_s: float, tier: OffloadTier | None = None
    ) -> None:
        """`tier` is marked as late if the deadline passes."""
        self.state = LoadState.WAITING
        self._is_ready = is_ready
        self._deadline_s = deadline_s
        self._awaited_tier = tier

    def start(self, reads: "Reads", deadline_s: float) -> None:
        self.state = LoadState.LOADING
        self.reads = reads
        self.checkpoint_addresses = {}
        self._deadline_s = deadline_s

    def advance(self, now_s: float) -> bool:
        """Leaves WAITING or LOADING if that is over or overdue. Returns whether it has left."""
        is_late = now_s >= self._deadline_s
        if self.state is LoadState.WAITING:
            if not self._is_ready():
                if not is_late:
                    return False
                if self._awaited_tier:
                    self._awaited_tier.mark_late("a lookup")
            self.state = LoadState.IDLE
            return True
        reads = self.reads
        assert reads
        if reads.outstanding and not is_late:
            return False
        for tier in reads.outstanding:
            tier.mark_late("a load")
        if reads.outstanding or reads.has_failed:
            self.failures += MOST_FAILURES if reads.outstanding else 1
            self.failed_until = max(self.failed_until, reads.plan.position)
        self.state = LoadState.LOADED if reads.is_complete else LoadState.FAILED
        return True

    def reset(self) -> None:
        """Goes back to IDLE. Its failures still count."""
        if self.reads:
            self.reads.abandon()
        self.state = LoadState.IDLE
        self.reads = None
        self.has_asked_hasher = False
        self.checkpoint_addresses = {}
        self.has_asked_remote = False
        self.has_awaited_stores = False


@dataclass
class _BatchResult:
    """What a reader thread found of one batch of records."""

    good: list[RecordAddress] = field(default_factory=list)
    missing: list[RecordAddress] = field(default_factory=list)
    damaged: dict[RecordAddress, str] = field(default_factory=dict)
    foreign: list[RecordAddress] = field(default_factory=list)  # Other kernels computed these.
    used_foreign: bool = False  # Some of those were loaded, because of `--reuse-inexact`.
    moved_bytes: Counter[StateClass] = field(default_factory=Counter)
    ended_s: float = 0.0  # The engine's thread only hears of it after its step.


class Reads:
    """Reads a plan's records into pages, in batches, on the tiers' reader threads.

    A reader writes to a page only under its batch's lock, and never holds that lock while it waits
    for a back end. So `abandon` can take the pages back at once, even from a tier that hangs.
    """

    def __init__(
        self, codec: RecordCodec, plan: ResumePlan, page_of: PageOf, clock: Callable[[], float]
    ):
        self.plan = plan
        self.outstanding: Counter[OffloadTier] = Counter()  # Counts batches.
        self.has_failed = False  # A tier was at fault.
        self.is_foreign = False  # Some of the loaded state is from other kernels.
        self.moved_bytes: Counter[StateClass] = Counter()
        self.took_s = 0.0
        self._codec = codec
        self._page_of = page_of
        self._fence = codec.fence()  # A step that is still running may write to the pages.
        self._clock = clock
        self._started_s = clock()
        self._is_refused = False  # Some of it is from other kernels, and may not be reused.
        self._is_abandoned = False
        self._locks: list[threading.Lock] = []
        for tier, addresses in plan.sources.items():
            tasks = []
            for batch in codec.batches(addresses):
                lock = threading.Lock()
                self._locks.append(lock)
                self.outstanding[tier] += 1
                read = partial(self._read_batch, tier, batch, lock)
                tasks.append((read, partial(self._finish_batch, tier, batch)))
            tier.run_all(tier.readers, tasks)

    @property
    def is_complete(self) -> bool:
        return not (self.outstanding or self.has_failed or self._is_refused)

    def abandon(self) -> None:
        """Once this returns, no reader touches the pages again."""
        self._is_abandoned = True
        for lock in self._locks:
            with lock:
                pass

    # On a reader's thread.

    def _read_batch(
        self, tier: OffloadTier, batch: list[RecordAddress], lock: threading.Lock
    ) -> _BatchResult:
        result = _BatchResult()
        with lock:
            if self._is_abandoned:
                return result
            pages = {address: self._page_of(address) for address in batch}
        if tier.is_down:
            raise ConnectionError("it is down")
        if isinstance(tier, LocalTier):
            pages = self._read_in_place(tier.local, pages, lock, result)
        self._read(tier, {tier.key(a.name): a for a in pages}, pages, lock, result)
        if result.foreign and tier.is_remote:  # Our own records may lie beside those.
            ours = {tier.second_key(a.name): a for a in result.foreign}
            self._read(tier, ours, pages, lock, result)
        result.ended_s = self._clock()
        for address in result.good:
            result.moved_bytes[address.state_class] += self._codec.payload_bytes(address)
        return result

    def _read_in_place(
        self,
        backend: LocalBackend,
        pages: dict[RecordAddress, Ints],
        lock: threading.Lock,
        result: _BatchResult,
    ) -> dict[RecordAddress, Ints]:
        """Reads the records that are already in memory straight into their pages.

        Returns the other pages, and those with any fault, which `_read` will then find and report.
        Each copy pushes Python's own code and data out of the processor's cache, so the copies run
        back to back, and the headers are checked after the last.
        """
        records = {
            address: InPlaceRecord(pieces)
            for address, page in pages.items()
            if (pieces := self._codec.memory.in_place(page, address))
        }
        copied = []
        for address, record in records.items():
            size_bytes = HEADER_BYTES + record.payload_bytes
            try:
                with backend.opened(address.name, size_bytes) as fill, lock:
                    if not self._is_abandoned and record.read(fill):
                        copied.append(address)
            except OSError:
                continue
        rest = dict(pages)
        for address in copied:
            try:
                is_foreign = self._codec.is_foreign(address, records[address])
            except BadRecordError:
                continue
            if self._is_usable(address, is_foreign, result):
                result.good.append(address)
            del rest[address]
        return rest

    def _read(
        self,
        tier: OffloadTier,
        keys: dict[str, RecordAddress],
        pages: dict[RecordAddress, Ints],
        lock: threading.Lock,
        result: _BatchResult,
    ) -> None:
        """Reads records into buffers, checks each one, and only then copies it to its page."""
        codec = self._codec
        checked: dict[RecordAddress, Bytes] = {}  # These wait to be copied together.
        records = tier.backend.read({key: codec.record_bytes(a) for key, a in keys.items()})
        for (key, address), record in zip(keys.items(), records, strict=True):
            if record is None:
                result.missing.append(address)
                continue
            try:
                is_foreign = codec.is_foreign(address, record)
            except BadRecordError as error:
                result.damaged[address] = str(error)
                continue
            if is_foreign and key != address.name:
                result.damaged[address] = "it is not of the numerics that its key names"
            elif self._is_usable(address, is_foreign, result):
                if not codec.batch_memory:
                    self._write({address: record}, pages, lock, result)
                elif isinstance(tier.backend, HostBackend):
                    checked[address] = record
                else:  # The back end may read the next record into the same buffer.
                    checked[address] = record.copy()
        if checked:
            self._write(checked, pages, lock, result)

    def _write(
        self,
        records: dict[RecordAddress, Bytes],
        pages: dict[RecordAddress, Ints],
        lock: threading.Lock,
        result: _BatchResult,
    ) -> None:
        with lock:
            if not self._is_abandoned:
                self._codec.decode(records, pages, self._fence)
                result.good += records

    def _is_usable(self, address: RecordAddress, is_foreign: bool, result: _BatchResult) -> bool:
        if is_foreign and not self._codec.reuses_inexact:
            result.foreign.append(address)
            return False
        result.used_foreign |= is_foreign
        return True

    # On the engine's thread.

    def _finish_batch(
        self,
        tier: OffloadTier,
        batch: list[RecordAddress],
        result: _BatchResult | Exception,
        _: float,
    ) -> None:
        """Counts the batch, and corrects what the tier is believed to hold."""
        self.outstanding -= Counter([tier])
        if isinstance(result, Exception):
            self.has_failed = True
            tier.fault("read", result, len(batch))
            if not tier.is_down:  # They are stored again when they are next computed.
                tier.mark_lost(batch)
            return
        self.took_s = max(self.took_s, result.ended_s - self._started_s)
        self.is_foreign |= result.used_foreign
        # Another load may have found, since this one was planned, that a name is not ours. A lookup
        # that was already under way may then have listed the other's record again.
        unchecked = [a for a in result.missing if not tier.present.get(a.name)]
        taken = [a for a in unchecked if a.name in tier.foreign]
        refused = {*result.foreign, *taken} - {*result.good, *result.damaged}
        self._is_refused |= bool(refused)
        self.has_failed |= len(result.good) + len(refused) < len(batch)
        if result.foreign:
            tier.mark_foreign(result.foreign)
        tier.mark_lost(refused)
        tier.mark_present([a.name for a in result.good if a.name in tier.present], is_checked=True)
        self.moved_bytes += result.moved_bytes
        tier.loaded_bytes += result.moved_bytes
        # A record that was evicted during the load is no fault.
        if gone := [address for address in result.missing if address.name in tier.present]:
            tier.fault("read", f"record {gone[0].name} is gone", len(gone))
            tier.mark_lost(gone)
        if result.damaged:
            address, cause = next(iter(result.damaged.items()))
            tier.fault("damaged", f"record {address.name}: {cause}", len(result.damaged))
            tier.discard(list(result.damaged))
        if not (self.outstanding[tier] or self._is_abandoned):
            tier.load_s += self.took_s
            size_bytes = self._codec.total_bytes(self.plan.sources[tier])
            tier.read_speed.note(size_bytes, self.took_s, self._clock())
