"""Lower tiers for the simulation, whose transfers are delayed, reordered, failed and damaged."""

import numpy as np

from warmturn.cache.layout import StateClass
from warmturn.cache.policies.named import POLICIES
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.offload.backends.host import HostBackend
from warmturn.offload.codec import RecordCodec
from warmturn.offload.manager import OffloadManager
from warmturn.offload.opening import local_tier
from warmturn.offload.tier import OffloadTier, TierContext
from warmturn.offload.workers import Mailbox

SLOT_BYTES = 8


class SlotMemory:
    def __init__(self, slots):
        self.slots = slots

    def copy(self, sources, targets):
        self.slots[targets] = self.slots[sources]

    def zero(self, page):
        self.slots[page] = 0

    def copy_tokens(self, source, target, count):
        self.slots[target, :count] = self.slots[source, :count]

    def buffer(self, size_bytes):
        return np.empty(size_bytes, np.uint8)

    def read(self, page, address, payload):
        payload[:] = self.slots[page, : _tokens(address)].ravel().view(np.uint8)

    def in_place(self, page, address):
        is_whole = _tokens(address) == PAGE_TOKENS and address.end % 64  # so both ways are taken
        return [self.slots[block].view(np.uint8) for block in page] if is_whole else None

    def write(self, page, address, payload):
        count = _tokens(address)
        self.slots[page, :count] = payload.copy().view(np.int64).reshape(len(page), count)


def _tokens(address):
    return (
        PAGE_TOKENS if address.state_class is StateClass.RECURRENT else address.end - address.start
    )


class Unreliable(HostBackend):
    def __init__(self, random, trouble, is_remote):
        super().__init__()
        self.random, self.trouble, self.is_remote = random, trouble, is_remote

    def has(self, names):
        self._risk()
        return super().has(names)

    def read(self, sizes):
        self._risk()
        for record in super().read(sizes):
            if record is not None and self.random.random() < self.trouble / 2:
                flipped = record.copy()
                flipped[self.random.randrange(len(record))] ^= 1
                record = self.random.choice(
                    [flipped, flipped, record[:-1], *list(self._records.values())[:1]]
                )
            yield record

    def write(self, records):
        self._risk()
        super().write(records)
        if self.is_remote and self.random.random() < self.trouble:  # it evicts without a word
            self.delete([self.random.choice(list(self._records))])

    def _risk(self):
        if self.random.random() < self.trouble:
            raise self.random.choice([OSError, ConnectionError])("planted")


class ByHand:
    """Workers whose tasks run when the simulation says. Several run theirs in any order."""

    def __init__(self, count):
        self.count, self.tasks, self.asleep = count, [], 0

    def submit(self, task):
        self.tasks.append(task)


class Below:
    def __init__(self, random, pool, memory, replay_tokens, longest):
        self.random, self.workers, self.now_s, self.pinning = random, [], 0.0, []
        self.announced = set()
        size_bytes, trouble = pool.geometry.request_bytes(longest), random.choice([0, 0.03, 0.2])
        self.trouble, queue_bytes = trouble, random.choice([size_bytes // 4, 1 << 30, 1 << 30])
        context = TierContext(
            Mailbox(), lambda: self.now_s, self.hear, self._workers, queue_bytes=queue_bytes
        )
        windows = random.choice(["auto", "store", "rebuild" if replay_tokens else "auto"])
        codec = RecordCodec(pool.geometry, memory, bytes(16), "simulated")
        kinds, tiers = random.choice([(), ("host",), ("remote",), ("host", "remote")]), []
        if "host" in kinds:
            backend, policy = Unreliable(random, trouble, False), random.choice(list(POLICIES))
            host = "host", backend, random.choice([1, 3, 30]) * size_bytes
            tiers.append(local_tier(codec, context, policy, windows != "rebuild", *host))
        if "remote" in kinds:
            tiers.append(OffloadTier("remote", Unreliable(random, trouble, True), context))
        self.offload = OffloadManager(tiers, pool, codec, context, replay_tokens, windows)
        if kinds:
            self._watch_pins(self.offload._stores)

    def work(self):
        r, self.now_s = self.random, self.now_s + 0.02
        for workers in self.workers:
            workers.asleep = (
                max(0, workers.asleep - 1)
                or r.choices([0, 10, 400], [1, 0.005, self.trouble / 100])[0]
            )
            while workers.tasks and not workers.asleep and r.random() < 0.7:
                workers.tasks.pop(r.randrange(len(workers.tasks)) if workers.count > 1 else 0)()

    def settle(self):
        for _ in range(20_000):
            if not self.offload.poll() and not self.offload.pending_writes and not self._is_busy():
                return
            self.work()
        raise AssertionError("stores are stuck")

    def check_at_rest(self):
        """Beliefs, events and bytes agree with what is there."""
        for tier in self.offload.tiers:
            assert tier.queued_bytes == 0
            if not tier.is_remote:
                assert set(tier.present) <= tier.backend._records.keys()
                assert tier.backend.used_bytes.total() <= tier.index.capacity_bytes
                assert {name for t, name in self.announced if t == tier.name} == set(tier.present)
        assert not [name for tier, name in self.announced if tier == "device"]

    def _is_busy(self):
        return any(workers.tasks for workers in self.workers)

    def hear(self, tier, addresses, keys):
        named = {(tier, address.name) for address in addresses}
        self.announced = self.announced | named if keys else self.announced - named

    def _workers(self, name, count):
        self.workers.append(ByHand(count))
        return self.workers[-1]

    def _watch_pins(self, stores):
        pump, unpin = stores.pump, stores._unpin

        def noting(hurry=False):
            self.pinning += [
                b for b in stores._unstaged if not any(b is each for each in self.pinning)
            ]
            pump(hurry)

        def forgetting(batch):
            self.pinning = [each for each in self.pinning if each is not batch]
            unpin(batch)

        stores.pump, stores._unpin = noting, forgetting
