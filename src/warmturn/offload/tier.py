"""One tier below the device: what it is believed to hold, how fast it is, and whether it works.

A tier's fields belong to the engine's thread. Worker threads use its back end, and only read its
fields: the one that hashes a long prompt looks names up in `present` and `pending`.
"""

import itertools
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from warmturn.cache.events import Announce
from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.offload.backends import Backend, LocalBackend
from warmturn.offload.cost import Speed
from warmturn.offload.tier_index import TierIndex
from warmturn.offload.workers import Mailbox, Workers

log = logging.getLogger(__name__)

T = TypeVar("T")
Done = Callable[[T | Exception, float], object]  # Takes a task's result, and the time that it took.

FAULTS = ("damaged", "read", "write", "dropped", "late", "unreachable", "other_model")
RETRY_S = 0.5  # Between probes of a tier that is down.
REMEMBERED_NAMES = 1 << 20  # The most records that a remote tier is believed to hold.
_QUIET_S = 10.0  # Between two log lines about one kind of fault.
_LAST_FAULT_CHARACTERS = 300
_DELETES_PER_CALL = 1000


@dataclass(frozen=True)
class TierContext:
    """What the tiers of one model share."""

    mailbox: Mailbox
    clock: Callable[[], float]
    announce: Announce
    make_workers: Callable[[str, int], Workers] = Workers
    readers: int = 2  # Threads for each tier.
    queue_bytes: int = 256 << 20  # Of copies that wait for one tier. One batch may exceed it.
    title: str = "Tier"  # Their log lines begin with this.
    numerics_id: str = ""
    # The tiers in which the model or its drafter has found records from other kernels.
    mixed_tiers: set[str] = field(default_factory=set)
    secrets: Sequence[str] = field(default=(), repr=False)  # These are masked in log lines.


class OffloadTier:
    """A back end, with its threads, its counters and the names that it is believed to hold.

    This class by itself is a remote tier: other servers write to it, and it evicts as it likes.
    """

    is_remote = True
    needs_windows = False  # Whether it takes even those windows that are cheaper to rebuild.

    def __init__(self, name: str, backend: Backend, context: TierContext):
        self.name = name
        self.backend = backend
        self.writer = context.make_workers(f"{name} writer", 1)
        self.readers = context.make_workers(f"{name} reader", context.readers)
        # Least recently seen first. True means that this server has written or loaded the record.
        self.present: OrderedDict[str, bool] = OrderedDict()
        self.foreign: OrderedDict[str, None] = OrderedDict()  # Other kernels computed these.
        self.pending: set[str] = set()  # These are on their way there.
        self.queued_bytes = 0  # Of the pending records that have been copied off the device.
        self.other_writes = 0  # The writer's tasks that are not stores, such as deletions.
        self.latency = Speed(decay=0)
        self.read_speed = Speed()
        self.write_speed = Speed()
        self.stored_bytes: Counter[StateClass] = Counter()
        self.loaded_bytes: Counter[StateClass] = Counter()
        self.load_s = 0.0
        self.faults = Counter(dict.fromkeys(FAULTS, 0))
        self.last_fault: str | None = None  # the last that was logged, without secrets
        self.is_down = False
        self._context = context
        self._cancelled: set[str] = set()  # Pending stores that a reset has overtaken.
        self._undeleted: list[str] = []  # Deletions that it missed while it was down.
        self._probe_at_s: float | None = 0.0  # None while a probe is under way.
        self._logged_s: dict[str, float] = {}

    def run(self, workers: Workers, task: Callable[[], T], done: Done[T]) -> None:
        """Runs `task` on a worker thread, and then `done` on the engine's."""
        self.run_all(workers, [(task, done)])

    def run_all(self, workers: Workers, tasks: Sequence[tuple[Callable[[], T], Done[T]]]) -> None:
        """Does `run` for each pair, but wakes the engine only after the last has ended, since the
        engine's thread would compete with the workers for the GIL."""
        clock = self._context.clock
        mailbox = self._context.mailbox
        total = len(tasks)
        ended = itertools.count(1)

        def attempt(task: Callable[[], T], done: Done[T]) -> None:
            started_s = clock()
            result: T | Exception
            try:
                result = task()
            except Exception as error:  # A back end's client can raise anything.
                result = error.with_traceback(None)
            mailbox.post(partial(done, result, clock() - started_s), wakes=False)
            if next(ended) == total:
                mailbox.wake()

        for task, done in tasks:
            workers.submit(partial(attempt, task, done))

    # What it is believed to hold.

    def wants(self, name: str) -> bool:
        """Whether a record of this name should be stored here."""
        return name not in self._cancelled

    def lacking(self, addresses: list[RecordAddress]) -> list[RecordAddress]:
        """Those that it wants, and neither has nor is being sent."""
        present = self.present
        if self.is_mixed:  # A record that we have only seen listed may be from other kernels.
            absent = [each for each in addresses if not present.get(each.name)]
        else:
            absent = [each for each in addresses if each.name not in present]
        return [each for each in absent if each.name not in self.pending and self.wants(each.name)]

    def mark_present(self, names: Iterable[str], is_checked: bool = False) -> None:
        """`is_checked` says that this server has written or loaded them, and not only seen them."""
        for name in names:
            self.present[name] = is_checked or self.present.get(name, False)
            self.present.move_to_end(name)
        while self.is_remote and len(self.present) > REMEMBERED_NAMES:
            self.present.popitem(last=False)

    def mark_stored(self, keys: TokenKeys, addresses: list[RecordAddress]) -> None:
        """A write has succeeded. Records that are no longer wanted are deleted again."""
        kept = [address for address in addresses if self.wants(address.name)]
        self.mark_present((address.name for address in kept), is_checked=True)
        self._context.announce(self.name, kept, keys)
        self._delete([address.name for address in {*addresses} - {*kept}])

    def end_stores(self, addresses: list[RecordAddress]) -> None:
        """Those records are no longer pending, whether or not they were written."""
        for address in addresses:
            self.pending.discard(address.name)
            self._cancelled.discard(address.name)

    def mark_lost(self, addresses: Iterable[RecordAddress]) -> None:
        if gone := [each for each in addresses if self.present.pop(each.name, None) is not None]:
            self._context.announce(self.name, gone, None)

    def verify(self, addresses: list[RecordAddress], if_gone: Callable[[], None]) -> None:
        """Asks the back end about those that it is believed to have."""
        believed = [each for each in addresses if each.name in self.present]

        def done(found: list[bool] | Exception, took_s: float) -> None:
            if isinstance(found, Exception):
                self.fault("read", found)
                return
            self.latency.note(1, took_s, self._context.clock())
            if not all(found):
                self.mark_lost(a for a, exists in zip(believed, found, strict=True) if not exists)
                if_gone()

        if believed:
            self._run_after_writes(lambda: self.has([each.name for each in believed]), done)

    def discard(self, addresses: list[RecordAddress]) -> None:
        self.mark_lost(addresses)
        self._delete([address.name for address in addresses])

    def clear(self) -> None:
        """Deletes what this server has written or seen there, and cancels its pending stores."""
        self._cancelled |= self.pending
        self._delete([*self.present, *self.foreign.keys() - self.present.keys()])
        self.present.clear()
        self._context.announce(self.name, None, None)

    # Records from other kernels. A name does not say which kernels computed a record: a load finds
    # that in its header.

    @property
    def is_mixed(self) -> bool:
        """Whether any record from other kernels has been found in it."""
        return self.name in self._context.mixed_tiers

    def mark_foreign(self, addresses: list[RecordAddress]) -> None:
        self._context.mixed_tiers.add(self.name)
        self.foreign |= dict.fromkeys(address.name for address in addresses)
        while len(self.foreign) > REMEMBERED_NAMES:
            self.present.pop(self.foreign.popitem(last=False)[0], None)

    def key(self, name: str) -> str:
        """The key in the back end of this server's record of that name."""
        return self.second_key(name) if name in self.foreign else name

    def second_key(self, name: str) -> str:
        """The key to use when a record from other kernels has taken the name.

        Their servers may still use a remote tier, so there ours goes beside it. In a local tier,
        ours replaces it.
        """
        return f"{name}-{self._context.numerics_id}" if self.is_remote else name

    def has(self, names: Sequence[str]) -> list[bool]:
        """Asks the back end, so it must be called on a worker thread."""
        return self.backend.has(list(map(self.key, names)))

    # Its health.

    def fault(self, kind: str, cause: object, count: int = 1) -> None:
        """Counts and logs a fault. A remote tier that cannot be reached is marked down."""
        if isinstance(cause, ConnectionError) and self.is_remote:
            kind = "unreachable"
            self.is_down = True
        self.faults[kind] += count
        now_s = self._context.clock()
        text = str(cause)
        if now_s - self._logged_s.get(kind, -_QUIET_S) >= _QUIET_S:
            self._logged_s[kind] = now_s
            for secret in self._context.secrets:
                text = text.replace(secret, "***")
            self.last_fault = text[:_LAST_FAULT_CHARACTERS]
            log.warning("%s %s, fault '%s': %s", self._context.title, self.name, kind, text)

    def mark_late(self, what: str) -> None:
        self.fault("late", f"{what} took too long")
        self.is_down |= self.is_remote

    def probe(self) -> None:
        """Tries to reach the back end, unless that was tried a moment ago."""
        if self._probe_at_s is not None and self._context.clock() >= self._probe_at_s:
            self._probe_at_s = None
            self.run(self.readers, partial(self.backend.has, ["probe"]), self._finish_probe)

    @property
    def is_probing(self) -> bool:
        return self._probe_at_s is None

    def status(self) -> dict[str, Any]:
        stored = self.stored_bytes
        loaded = self.loaded_bytes
        by_class = {"stored": stored, "loaded": loaded, "moved": stored + loaded}
        return {
            "pinned_bytes": 0,
            **{
                f"{key}_bytes_by_class": {c.value: sizes[c] for c in StateClass}
                for key, sizes in by_class.items()
            },
            "load_s": self.load_s,
            "load_s_per_byte": self.read_speed.s_per_unit(self._context.clock()),
            "queued_bytes": self.queued_bytes,
            "up": not self.is_down,
            "faults": dict(self.faults),
            "last_fault": self.last_fault,
        }

    def close(self) -> None:
        self.writer.close()
        self.readers.close()

    def _finish_probe(self, result: object, took_s: float) -> None:
        self._probe_at_s = self._context.clock() + RETRY_S
        if isinstance(result, Exception):
            self.fault("unreachable", result)
            self.is_down = True
        elif self.is_down:
            self.is_down = False
            self.latency = Speed(decay=0)
            self.read_speed = Speed()
            names = self._undeleted
            self._undeleted = []
            self._delete(names)
            log.info("%s %s is back", self._context.title, self.name)

    def _delete(self, names: list[str]) -> None:
        for name in names:
            self.foreign.pop(name, None)
        for start in range(0, len(names), _DELETES_PER_CALL):
            some = names[start : start + _DELETES_PER_CALL]
            keys = list(dict.fromkeys([*some, *map(self.second_key, some)]))
            self._change(partial(self.backend.delete, keys), undeleted=some)

    def _change(self, task: Callable[[], object], undeleted: Sequence[str] = ()) -> None:
        """Runs a task that changes the back end. If the tier is down, `undeleted` are the names to
        delete when it is back."""

        def done(result: object, took_s: float) -> None:
            if isinstance(result, Exception):
                self.fault("write", result)
                if self.is_down:
                    self._undeleted += undeleted

        if self.is_down:
            self._undeleted += undeleted
        else:
            self._run_after_writes(task, done)

    def _run_after_writes(self, task: Callable[[], T], done: Done[T]) -> None:
        def counted(result: T | Exception, took_s: float) -> None:
            self.other_writes -= 1
            done(result, took_s)

        self.other_writes += 1
        self.run(self.writer, task, counted)


class LocalTier(OffloadTier):
    """A tier that this server has to itself, such as host memory or a disk.

    Its `index` runs the eviction policy, and so decides which records it wants.
    """

    is_remote = False

    def __init__(
        self,
        name: str,
        backend: LocalBackend,
        context: TierContext,
        make_index: Callable[..., TierIndex],
    ):
        super().__init__(name, backend, context)
        self.local = backend
        self.index = make_index(added=self._claim, removed=self._evict)
        self._size_bytes = self.index.capacity_bytes
        self.present = OrderedDict.fromkeys(backend.names(), False)
        self._change(backend.scan)
        self.reconcile()

    def wants(self, name: str) -> bool:
        return self.index.owns(name) and super().wants(name)

    def mark_stored(self, keys: TokenKeys, addresses: list[RecordAddress]) -> None:
        super().mark_stored(keys, addresses)
        for address in addresses:
            self.foreign.pop(address.name, None)

    def check_fit(self, position: int) -> None:
        """Counts a fault if a history of that length is too large for the whole tier."""
        if not self.index.fits(position):
            self.fault("dropped", f"a history of {position:,} tokens is larger than it is")

    def reconcile(self) -> None:
        """Learns what the back end has deleted by itself, and how much room it has."""

        def done(found: tuple[list[str], float] | Exception, took_s: float) -> None:
            if not isinstance(found, Exception):
                deleted, room_bytes = found
                self.mark_lost(map(RecordAddress.named, deleted))
                self.index.resize(int(min(self._size_bytes, room_bytes)))

        self._run_after_writes(lambda: (self.local.pushed_out(), self.local.room_bytes()), done)

    def clear(self) -> None:
        self.index.clear()
        super().clear()

    def status(self) -> dict[str, Any]:
        used = {each.value: self.local.used_bytes[each.value[0]] for each in StateClass}
        sizes = {"capacity_bytes": self.index.capacity_bytes, "used_bytes": sum(used.values())}
        return sizes | {"used_bytes_by_class": used} | super().status()

    def _claim(self, addresses: list[RecordAddress]) -> None:
        """Keeps records of an earlier run that the index has now taken in."""
        if found := [a.name for a in addresses if a.name in self.present or a.name in self.foreign]:
            self._change(partial(self.local.claim, found))

    def _evict(self, addresses: list[RecordAddress]) -> None:
        """A record that is still pending is deleted by `mark_stored` instead."""
        self.discard([address for address in addresses if address.name not in self.pending])
