"""A seeded simulation of the real scheduler, cache core and pool, without tensors.

In place of KV, a slot holds a hash of the salt and of all tokens up to its own. Anything read from
the wrong page, position or conversation therefore differs from what is expected.
"""

import random
from collections import Counter
from functools import partial

import numpy as np

from tests.support.below import SLOT_BYTES, Below, SlotMemory
from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policies.named import POLICIES
from warmturn.cache.tree import path_to
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.options import EngineOptions
from warmturn.engine.prefetch import LEAD_S
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.pool.pages import Geometry, PagePool

POISON, JUNK, LONGEST, SLIDING_LAYERS = -1, -2, 260, 2
BLOCK_BYTES = PAGE_TOKENS * SLOT_BYTES
FULL, WINDOW, RECURRENT = StateClass
_WEIGHTS = np.random.default_rng(0).integers(1, 1 << 40, LONGEST)


def hashes(root, ids):
    """Entry i stands for the state after i + 1 tokens."""
    return np.cumsum((np.asarray(ids, np.int64) + 1) * _WEIGHTS[: len(ids)]) + sum(root.key)


def check_index(cache, leases):
    """The tree's and the tiers' own counts, against a count from scratch."""
    nodes = list(cache.tree)
    pins = Counter(node for lease in leases for node in (lease.root, *path_to(lease.node)))
    for node in nodes:
        assert node.pins == pins[node]
        assert len(node.ids) == 4 * (node.end - node.start)
        for key, child in node.children.items():
            assert (child.parent, child.start, child.ids[:4]) == (node, node.end, key)
    for tier in cache.tiers:
        assert set(tier.held) <= set(nodes)
        ends = [node for node, holding in tier.held.items() if holding.checkpoint]
        keepers = Counter(kept for node in ends for kept in tier.tail(node))
        for node, holding in tier.held.items():
            assert node.start == 0 or node.parent in tier.held
            assert (holding.full.start, holding.full.end) == (node.start, node.end)
            assert holding.children == sum(child in tier.held for child in node.children.values())
            assert holding.keepers == keepers[node]
            assert holding.window or not holding.keepers


def spans_of(holding):
    spans = (holding.full, holding.window, holding.checkpoint and holding.checkpoint.recurrent)
    return [span for span in spans if span]


class Simulation:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        full, window, recurrent = r.choice(
            [(2, 0, 0), (1, 2, 0), (1, 0, 3), (1, 1, 2), (1, 1, 2), (1, 2, 0), (0, 1, 0), (0, 0, 1)]
        )
        size = SLOT_BYTES
        width = r.choice([2, 17, 33, 70]) if window else None
        self.layout = Layout(full * size, window * size, width, recurrent * size)
        geometry = Geometry(self.layout, BLOCK_BYTES, (BLOCK_BYTES,) * recurrent)
        blocks = int(geometry.request_bytes(LONGEST) // BLOCK_BYTES * r.choice([1, 1.5, 3, 8]))
        self.memory = np.full((blocks, PAGE_TOKENS), POISON)
        memory = SlotMemory(self.memory)
        self.pool = PagePool(geometry, blocks, memory)
        self._reclaim, self.pool.blocks._reclaim = self.pool.blocks._reclaim, self._poison
        replay_tokens = SLIDING_LAYERS * (width - 1) if width and not recurrent else None
        self.below = Below(r, self.pool, memory, replay_tokens, LONGEST)
        self.residency = CacheManager(
            self.pool, r.choice(list(POLICIES.values()))(), self.below.lower
        )
        self.cache = self.residency.cache
        self.cache.tree._remembered_ids = r.choice([0, 1000, 1 << 20])
        options = EngineOptions(
            max_num_seqs=r.choice([1, 3, 8]),
            max_num_batched_tokens=r.choice([7, 32, 100]),
            prefill_decode_interval=r.choice([0, 2]),
        )
        self.scheduler = Scheduler(self.residency, options)
        self.seen, self.reused, self.causes = [], Counter(), Counter()

    def run(self, steps=150):
        r, scheduler = self.random, self.scheduler
        for _ in range(steps):
            live = scheduler.running + scheduler.waiting
            if r.random() < (0.3 if len(live) < 6 else 0):
                self._arrive()
            if live and r.random() < 0.04:
                scheduler.remove(r.choice(live), Ending("abort"), self.below.now_s)
            if self.below.lower.tiers and r.random() < 0.15:  # so that there is much to load
                wanted_bytes = self.pool.capacity_bytes * r.choice([0.5, 0.9, 1])
                self.cache.make_room(self.residency.device, partial(int, wanted_bytes))
            self._step()
            self._check()
        for _ in range(20_000):
            if not scheduler.running + scheduler.waiting:
                break
            self._step()
        assert not scheduler.running + scheduler.waiting, "requests are stuck"
        scheduler.prefetcher.clear()
        self.below.settle()
        self._check()
        self.cache.clear()
        assert self.pool.free_bytes == self.pool.capacity_bytes
        assert not list(self.cache.tree)
        self.below.check_at_rest()

    def _arrive(self):
        """A next turn, a regenerate, a fork or a new conversation, of ids that often collide."""
        r = self.random
        base = r.choice(self.seen[-8:]).tokens.tolist() if self.seen and r.random() < 0.85 else []
        base = base[: r.choice([len(base), r.randint(0, len(base))])]
        added = r.choices(range(3), k=r.choice([0, 1, 5, 40, 90]))
        prompt = np.array((base + added)[: LONGEST - 1] or [0], np.int32)
        boundaries = {
            r.randint(1, len(prompt)): r.choice(list(Rank)) for _ in range(r.randint(0, 3))
        }
        length = min(LONGEST, len(prompt) + r.choice([1, 2, 12, 70]))
        salt = r.choice([None, None, None, "a"])
        self.seen.append(Sequence(prompt, length, salt, boundaries, score_prompt=r.random() < 0.05))
        self.scheduler.add(self.seen[-1], self.below.now_s)

    def _step(self):
        self.below.work()
        batch = self.scheduler.schedule(self.below.now_s)
        self.below.work()  # as while the kernels run
        assert sum(chunk.outputs for _, chunk in batch) <= self.scheduler._options.max_num_seqs
        for sequence, chunk in batch:
            expected = hashes(sequence.running.lease.root, sequence.tokens)
            if chunk.replays:
                self._replay(
                    expected, chunk, sequence.running.resumed_at - sequence.running.replay_tokens
                )
            else:
                self._compute(expected, chunk)
        self.scheduler.advance(batch)
        for sequence, _ in batch:
            if not sequence.remaining:
                sequence.append(self.random.choice([0, 0, 0, 1]))
                sequence.may_end_here = self.random.random() < 0.05
                if sequence.length == sequence.max_length:
                    self.scheduler.remove(sequence, Ending("stop"), self.below.now_s)
                    due_s = self.below.now_s + LEAD_S + self.random.uniform(0.05, 1)
                    sequence.turn.due_s = due_s, due_s + 5
                    self.scheduler.prefetcher.watch(sequence, sequence, self.below.now_s)
                    report = sequence.report
                    assert (
                        report.cached_tokens + sum(report.computed.values())
                        == sequence.prompt_length
                    )
                    assert min(report.computed.values()) >= 0
                    self.reused.update(report.reused)
                    self.causes.update(report.computed)

    def _compute(self, expected, chunk):
        start, end = chunk.position, chunk.position + len(chunk.tokens)
        for table, first in ((chunk.full, 0), (chunk.window, self._window_start(start))):
            self._expect(table, 0, first, start, expected)
            new = np.arange(start, end)[:, None]
            self.memory[table[new[:, 0] // PAGE_TOKENS], new % PAGE_TOKENS] = expected[new]
        if start:
            assert (self.memory[chunk.recurrent] == expected[start - 1]).all(), (
                "wrong recurrent state"
            )
        for position, blocks in [*chunk.snapshots.items(), (end, chunk.recurrent)]:
            self.memory[blocks] = expected[position - 1]

    def _replay(self, expected, chunk, began):
        """The last sliding layer's KV is right only once those before it have had whole windows."""
        start, end = chunk.position, chunk.position + len(chunk.tokens)
        self._expect(chunk.full, 0, 0, end, expected)
        seen = np.arange(self._window_start(start), start)[:, None]
        assert (
            self.memory[chunk.window[seen[:, 0] // PAGE_TOKENS], seen % PAGE_TOKENS] != POISON
        ).all()
        new = np.arange(start, end)[:, None]
        is_right = new >= began + (SLIDING_LAYERS - 1) * (self.layout.window - 1)
        values = np.where(is_right, expected[new], JUNK)
        self.memory[chunk.window[new[:, 0] // PAGE_TOKENS], new % PAGE_TOKENS] = values

    def _window_start(self, position):
        """Worked out here, apart from the code under test."""
        return max(0, position - (self.layout.window or 1) + 1)

    def _expect(self, table, first_page, start, end, expected):
        at = np.arange(start, end)[:, None]
        found = self.memory[table[at[:, 0] // PAGE_TOKENS - first_page], at % PAGE_TOKENS]
        assert (found == expected[at]).all(), "wrong KV"

    def _check(self):
        prefetched = self.scheduler.prefetcher._current
        sequences = [*self.scheduler.running, *(prefetched[1:] if prefetched else ())]
        running = [sequence.running for sequence in sequences if sequence.running]
        check_index(self.cache, [each.lease for each in running])
        self._check_pages([each.state for each in running])
        for node in self.residency.device.held:
            self._check_resume_point(node)

    def _check_pages(self, states):
        """Bytes add up, and no block is both free and referred to, or in two pages."""
        pinned = [(kind, table.used) for state in states for kind, table in state.tables.items()]
        for batch in self.below.pinning:
            pinned += [(address.state_class, page[None]) for address, page in batch.pages.items()]
        held = self.residency.device.held.values()
        cached = [(span.state_class, span.table) for each in held for span in spans_of(each)]
        references = Counter(
            (kind, *page) for kind, table in pinned + cached for page in table.tolist()
        )
        blocks = self.pool.blocks
        used = [block for _, *page in references for block in page]
        assert sorted(used + blocks._stack[: blocks.free].tolist()) == list(range(blocks.count))
        for (_, *page), count in references.items():
            assert not page or blocks._references[page[0]] == count
        for kind in StateClass:
            count = sum(len(page) for each, *page in references if each is kind)
            assert self.pool.used_bytes(kind) == count * BLOCK_BYTES
        count = len({block for _, table in pinned for block in table.flat})
        assert self.pool.pinned_bytes == count * BLOCK_BYTES

    def _check_resume_point(self, node):
        """What the node holds is right, and if a request could resume there, nothing is missing."""
        tier, path = self.residency.device, path_to(node)
        holding = tier.held[node]
        ids = np.frombuffer(b"".join(each.ids for each in path), np.int32)
        expected = hashes(path[0].parent, ids)
        for span in spans_of(holding):
            if span.state_class is RECURRENT:
                assert (self.memory[span.table] == expected[-1]).all(), "wrong checkpoint"
            else:
                self._expect(span.table, span.first_page, span.start, span.end, expected)
        resumable = tier.reach(node, node.end)[0] == node.end
        assert resumable or not holding.checkpoint
        if resumable:
            needed = [each for each in path if each.end > self._window_start(node.end)]
            assert all(tier.held[each].window for each in needed), "the window is not whole"
            assert not self.layout.recurrent_bytes or holding.checkpoint.recurrent

    def _poison(self, table):
        self.memory[table] = POISON
        self._reclaim(table)
