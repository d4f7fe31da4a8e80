"""A model for the simulation: a real cache manager, pool and tiers, and no tensors.

In place of KV, a slot holds a hash of the salt and of all tokens up to its own. Anything read from
the wrong page, position or conversation therefore differs from what is expected.
"""

from collections import Counter

import numpy as np

from tests.support.below import SLOT_BYTES, Below, SlotMemory
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policies.named import POLICIES
from warmturn.cache.tree import path_to
from warmturn.engine.cache_manager import CacheManager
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
    tier = cache.state
    assert set(tier.nodes) <= set(nodes)
    ends = [node for node, holding in tier.nodes.items() if holding.checkpoint]
    keepers = Counter(kept for node in ends for kept in tier.tail(node))
    for node, holding in tier.nodes.items():
        assert node.start == 0 or node.parent in tier.nodes
        assert (holding.full.start, holding.full.end) == (node.start, node.end)
        assert holding.children == sum(child in tier.nodes for child in node.children.values())
        assert holding.keepers == keepers[node]
        assert holding.window or not holding.keepers


def spans_of(holding):
    spans = (holding.full, holding.window, holding.checkpoint and holding.checkpoint.recurrent)
    return [span for span in spans if span]


class SimulatedModel:
    def __init__(self, r, can_rebuild=True):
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
        can_rebuild = can_rebuild and width and not recurrent
        replay_tokens = SLIDING_LAYERS * (width - 1) if can_rebuild else None
        self.below = Below(r, self.pool, memory, replay_tokens, LONGEST)
        self.offload, policy = self.below.offload, r.choice(list(POLICIES.values()))()
        self.cache = CacheManager(self.pool, policy, self.offload, self.below.hear)
        self.cache.prefix_cache.tree._remembered_ids = r.choice([0, 1000, 1 << 20])

    def evict(self, share):
        self.cache.prefix_cache.make_room(lambda: int(self.pool.capacity_bytes * share))

    def compute(self, expected, chunk):
        start, end = chunk.position, chunk.position + len(chunk.tokens)
        for table, first in (
            (chunk.tables.full, 0),
            (chunk.tables.window, self._window_start(start)),
        ):
            self._expect(table, 0, first, start, expected)
            new = np.arange(start, end)[:, None]
            self.memory[table[new[:, 0] // PAGE_TOKENS], new % PAGE_TOKENS] = expected[new]
        if start:
            assert (self.memory[chunk.tables.recurrent] == expected[start - 1]).all(), (
                "wrong recurrent state"
            )
        for position, blocks in [*chunk.snapshots.items(), (end, chunk.tables.recurrent)]:
            self.memory[blocks] = expected[position - 1]

    def replay(self, expected, chunk, began):
        """The last sliding layer's KV is right only once those before it have had whole windows."""
        start, end = chunk.position, chunk.position + len(chunk.tokens)
        self._expect(chunk.tables.full, 0, 0, end, expected)
        seen = np.arange(self._window_start(start), start)[:, None]
        assert (
            self.memory[chunk.tables.window[seen[:, 0] // PAGE_TOKENS], seen % PAGE_TOKENS]
            != POISON
        ).all()
        new = np.arange(start, end)[:, None]
        is_right = new >= began + (SLIDING_LAYERS - 1) * (self.layout.window - 1)
        values = np.where(is_right, expected[new], JUNK)
        self.memory[chunk.tables.window[new[:, 0] // PAGE_TOKENS], new % PAGE_TOKENS] = values

    def _window_start(self, position):
        """Worked out here, apart from the code under test."""
        return max(0, position - (self.layout.window or 1) + 1)

    def _expect(self, table, first_page, start, end, expected):
        at = np.arange(start, end)[:, None]
        found = self.memory[table[at[:, 0] // PAGE_TOKENS - first_page], at % PAGE_TOKENS]
        assert (found == expected[at]).all(), "wrong KV"

    def check(self, sequences):
        allocations = [each.allocation for each in sequences if each.allocation]
        check_index(self.cache.prefix_cache, [each.lease for each in allocations])
        self._check_pages([each.state for each in allocations])
        for node in self.cache.prefix_cache.state.nodes:
            self._check_resume_point(node)

    def check_emptied(self):
        self.below.settle()
        self.check([])
        self.cache.prefix_cache.clear()
        assert self.pool.free_bytes == self.pool.capacity_bytes
        assert not list(self.cache.prefix_cache.tree)
        self.below.check_at_rest()

    def _check_pages(self, states):
        """Bytes add up, and no block is both free and referred to, or in two pages."""
        pinned = [(kind, table.used) for state in states for kind, table in state.tables.items()]
        for batch in self.below.pinning:
            pinned += [(address.state_class, page[None]) for address, page in batch.pages.items()]
        held = self.cache.prefix_cache.state.nodes.values()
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
        tier, path = self.cache.prefix_cache.state, path_to(node)
        holding = tier.nodes[node]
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
            assert all(tier.nodes[each].window for each in needed), "the window is not whole"
            assert not self.layout.recurrent_bytes or holding.checkpoint.recurrent

    def _poison(self, table):
        self.memory[table] = POISON
        self._reclaim(table)
