"""A tier below the device: what it is believed to hold, and whether it works.

Its fields belong to the engine's thread. Only `backend` is used on others.
"""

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

FAULTS = ("damaged", "read", "write", "dropped", "late", "unreachable", "other_model")
RETRY_S = 0.5  # between tries to reach one that is down
REMEMBERED_NAMES = 1 << 20  # of a remote tier
_QUIET_S = 10.0  # between two log lines about one kind of fault


@dataclass(frozen=True)
class TierContext:
    """What the tiers of one server share."""

    mailbox: Mailbox
    clock: Callable[[], float]
    announce: Announce
    make_workers: Callable[[str, int], Workers] = Workers
    readers: int = 2  # of each tier
    queue_bytes: int = 256 << 20  # of staged records that wait for one tier; one may exceed it
    title: str = "Tier"  # with which their log lines begin
    numerics_id: str = ""
    # The tiers that have shown records of other numerics, to the model or to its drafter.
    mixed_tiers: set[str] = field(default_factory=set)
    secrets: Sequence[str] = field(default=(), repr=False)  # that no log line may hold


class OffloadTier:
    """By itself it is a remote one, which evicts as it sees fit, and which others write to."""

    is_remote = True
    needs_windows = False  # even those that would be cheaper to rebuild

    def __init__(self, name: str, backend: Backend, context: TierContext):
        self.name, self.backend, self._context = name, backend, context
        self.writer = context.make_workers(f"{name} writer", 1)
        self.readers = context.make_workers(f"{name} reader", context.readers)
        # Least recently seen first, each with whether this server has written or loaded it.
        self.present: OrderedDict[str, bool] = OrderedDict()
        self.foreign: OrderedDict[str, None] = OrderedDict()  # names that other numerics have taken
        self.pending: set[str] = set()  # of stores that have been scheduled
        self._cancelled: set[str] = set()  # of those
        self._undeleted: list[str] = []
        self.queued_bytes = 0  # of those that have been staged
        self.changing = 0  # other tasks of its writer
        self.latency, self.read_speed, self.write_speed = Speed(memory=0), Speed(), Speed()
        self.stored_bytes: Counter[StateClass] = Counter()
        self.loaded_bytes: Counter[StateClass] = Counter()
        self.load_s = 0.0
        self.faults = Counter(dict.fromkeys(FAULTS, 0))
        self.is_down = False
        self._retry_at_s: float | None = 0.0  # None while a try is under way
        self._logged_s: dict[str, float] = {}

    def run(
        self,
        workers: Workers,
        task: Callable[[], T],
        done: Callable[[T | Exception, float], object],
    ) -> None:
        """`done` hears, on the engine's thread, the result and how long it took."""
        clock, mailbox = self._context.clock, self._context.mailbox

        def attempt() -> None:
            started_s = clock()
            result: T | Exception
            try:
                result = task()
            except Exception as error:  # a store's client can raise anything
                result = error.with_traceback(None)
            mailbox.post(partial(done, result, clock() - started_s))

        workers.submit(attempt)

    def run_pending(
        self, task: Callable[[], T], done: Callable[[T | Exception, float], object]
    ) -> None:
        """Runs a task after the writer's others, and counts it until it is done."""

        def counted(result: T | Exception, took_s: float) -> None:
            self.changing -= 1
            done(result, took_s)

        self.changing += 1
        self.run(self.writer, task, counted)

    def wants(self, name: str) -> bool:
        return name not in self._cancelled

    @property
    def is_mixed(self) -> bool:
        return self.name in self._context.mixed_tiers

    def lacks(self, name: str) -> bool:
        """Once it has shown a record of other numerics, any that is only listed may be another."""
        is_there = self.present.get(name, False) if self.is_mixed else name in self.present
        return not (is_there or name in self.pending)

    def key(self, name: str) -> str:
        """What the back end calls this server's record of that name."""
        return self.second_key(name) if name in self.foreign else name

    def second_key(self, name: str) -> str:
        """For a name that other numerics have taken. Their servers may still use a remote tier, so
        there the two records are kept side by side. Elsewhere ours replaces theirs."""
        return f"{name}-{self._context.numerics_id}" if self.is_remote else name

    def has(self, names: Sequence[str]) -> list[bool]:
        """Asks the back end, so it is for a worker's thread."""
        return self.backend.has(list(map(self.key, names)))

    def met_foreign(self, addresses: list[RecordAddress]) -> None:
        """A load has found that those names hold records of other numerics."""
        self._context.mixed_tiers.add(self.name)
        self.foreign |= dict.fromkeys(address.name for address in addresses)
        while len(self.foreign) > REMEMBERED_NAMES:
            self.present.pop(self.foreign.popitem(last=False)[0], None)

    def saw(self, names: Iterable[str], is_checked: bool = False) -> None:
        for name in names:
            self.present[name] = is_checked or self.present.get(name, False)
            self.present.move_to_end(name)
        while self.is_remote and len(self.present) > REMEMBERED_NAMES:
            self.present.popitem(last=False)

    def stored(self, line: TokenKeys, addresses: list[RecordAddress]) -> None:
        kept = [address for address in addresses if self.wants(address.name)]
        self.saw((address.name for address in kept), is_checked=True)
        self._context.announce(self.name, kept, line)
        self._delete([address.name for address in {*addresses} - {*kept}])

    def end_stores(self, addresses: list[RecordAddress]) -> None:
        for address in addresses:
            self.pending.discard(address.name)
            self._cancelled.discard(address.name)

    def lost(self, addresses: Iterable[RecordAddress]) -> None:
        if gone := [each for each in addresses if self.present.pop(each.name, None) is not None]:
            self._context.announce(self.name, gone, None)

    def discard(self, addresses: list[RecordAddress]) -> None:
        self.lost(addresses)
        self._delete([address.name for address in addresses])

    def clear(self) -> None:
        """Of what this server has written or seen there, and what it is about to write."""
        self._cancelled |= self.pending
        self._delete([*self.present, *self.foreign.keys() - self.present.keys()])
        self.present.clear()
        self._context.announce(self.name, None, None)

    def fault(self, kind: str, cause: object, count: int = 1) -> None:
        if isinstance(cause, ConnectionError) and self.is_remote:
            kind, self.is_down = "unreachable", True
        self.faults[kind] += count
        now_s, text = self._context.clock(), str(cause)
        if now_s - self._logged_s.get(kind, -_QUIET_S) >= _QUIET_S:
            self._logged_s[kind] = now_s
            for secret in self._context.secrets:
                text = text.replace(secret, "***")
            log.warning("%s %s, fault '%s': %s", self._context.title, self.name, kind, text)

    def give_up(self, what: str) -> None:
        self.fault("late", f"{what} took too long")
        self.is_down |= self.is_remote

    def check(self) -> None:
        """Tries to reach it, if it is time to."""
        if self._retry_at_s is not None and self._context.clock() >= self._retry_at_s:
            self._retry_at_s = None
            self.run(self.readers, partial(self.backend.has, ["probe"]), self._checked)

    @property
    def is_checking(self) -> bool:
        return self._retry_at_s is None

    def status(self) -> dict[str, Any]:
        stored, loaded = self.stored_bytes, self.loaded_bytes
        by_class = {"stored": stored, "loaded": loaded, "moved": stored + loaded}
        return {
            "pinned_bytes": 0,
            **{
                f"{key}_bytes_by_class": {c.value: sizes[c] for c in StateClass}
                for key, sizes in by_class.items()
            },
            "load_s": self.load_s,
            "load_s_per_byte": self.read_speed.seconds(1, self._context.clock()),
            "queued_bytes": self.queued_bytes,
            "up": not self.is_down,
            "faults": dict(self.faults),
        }

    def close(self) -> None:
        self.writer.close()
        self.readers.close()

    def _checked(self, result: object, took_s: float) -> None:
        self._retry_at_s = self._context.clock() + RETRY_S
        if isinstance(result, Exception):
            self.fault("unreachable", result)
            self.is_down = True
        elif self.is_down:
            self.is_down, self.latency, self.read_speed = False, Speed(memory=0), Speed()
            names, self._undeleted = self._undeleted, []
            self._delete(names)
            log.info("%s %s is back", self._context.title, self.name)

    def _delete(self, names: list[str]) -> None:
        """What a remote tier misses while it is down is done when it is back."""
        for name in names:
            self.foreign.pop(name, None)
        for start in range(0, len(names), 1000):
            some = names[start : start + 1000]
            keys = list(dict.fromkeys([*some, *map(self.second_key, some)]))
            self._change(partial(self.backend.delete, keys), partial(self._miss, some))

    def _miss(self, names: list[str]) -> None:
        self._undeleted += names

    def _change(
        self, task: Callable[[], object], missed: Callable[[], None] = lambda: None
    ) -> None:
        def done(result: object, took_s: float) -> None:
            if isinstance(result, Exception):
                self.fault("write", result)
                if self.is_down:
                    missed()

        if self.is_down:
            missed()
        else:
            self.run_pending(task, done)


class LocalTier(OffloadTier):
    """This server's own, with a shelf to keep it within its size."""

    is_remote = False

    def __init__(
        self,
        name: str,
        backend: LocalBackend,
        context: TierContext,
        make_shelf: Callable[..., TierIndex],
    ):
        super().__init__(name, backend, context)
        self.local = backend
        self.shelf = make_shelf(added=self._claim, removed=self._let_go)
        self._size_bytes = self.shelf.capacity_bytes
        self.present = OrderedDict.fromkeys(backend.names(), False)
        self._change(backend.take_stock)
        self.reconcile()

    def wants(self, name: str) -> bool:
        return self.shelf.owns(name) and super().wants(name)

    def stored(self, line: TokenKeys, addresses: list[RecordAddress]) -> None:
        super().stored(line, addresses)
        for address in addresses:
            self.foreign.pop(address.name, None)

    def check_fit(self, position: int) -> None:
        if not self.shelf.fits(position):
            self.fault("dropped", f"a history of {position:,} tokens is larger than it is")

    def clear(self) -> None:
        self.shelf.clear()
        super().clear()

    def status(self) -> dict[str, Any]:
        used = {each.value: self.local.used_bytes[each.value[0]] for each in StateClass}
        sizes = {"capacity_bytes": self.shelf.capacity_bytes, "used_bytes": sum(used.values())}
        return sizes | {"used_bytes_by_class": used} | super().status()

    def _claim(self, addresses: list[RecordAddress]) -> None:
        if found := [a.name for a in addresses if a.name in self.present or a.name in self.foreign]:
            self._change(partial(self.local.claim, found))

    def _let_go(self, addresses: list[RecordAddress]) -> None:
        """Those that are being stored are seen to when that is done."""
        self.discard([address for address in addresses if address.name not in self.pending])

    def reconcile(self) -> None:
        """Learns what the back end has deleted unasked, and what room it has, after its tasks."""

        def done(found: tuple[list[str], float] | Exception, took_s: float) -> None:
            if not isinstance(found, Exception):
                self.lost(map(RecordAddress.named, found[0]))
                self.shelf.resize(int(min(self._size_bytes, found[1])))

        self.run_pending(lambda: (self.local.pushed_out(), self.local.room_bytes()), done)
