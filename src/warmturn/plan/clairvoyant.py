"""The yardstick: it takes only checkpoints that will be used, and gives up what is needed last."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from warmturn.cache.checkpoint import Checkpoint
from warmturn.cache.policies.queue import PriorityQueue
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.tree import Node, Tree, ancestry
from warmturn.plan.setup import Setup
from warmturn.workload.trace import Entry

Future = dict[Entry, dict[int, int]]
"""For each request, the places on its line where others will resume, and the first that will."""


def read_future(entries: list[Entry], setup: Setup) -> Future:
    tree, ends = Tree(), []
    for entry in entries:
        ids = entry.line
        last, known = tree.match(ids[: entry.limit], entry.salt)
        resume = _cut(tree, last, setup.aligned(known))
        last, known = tree.match(ids, entry.salt)
        end = _cut(tree, last, known) or tree.root(entry.salt)
        ends.append((resume, tree.descend(end, ids, len(ids)) if known < len(ids) else end))
    counts = Counter(resume for resume, _ in ends)
    shared = {node for node, count in counts.items() if node and min(count, len(node.children)) > 2}
    future: Future = {}
    next_use: dict[Node, int] = {}
    for index in reversed(range(len(entries))):
        (resume, end), uses, soonest = ends[index], {}, None
        for node in ancestry(end):
            if node in next_use and (next_use[node] != soonest or setup.layout.has_checkpoints):
                soonest = uses[node.end] = next_use[node]
        future[entries[index]] = uses
        # Full KV alone can be resumed from anywhere on the way. Otherwise a request whose own
        # checkpoint is gone falls back on one that many share.
        for node in ancestry(resume):
            if node is resume or not setup.layout.has_checkpoints or node in shared:
                next_use[node] = index
    return future


def _cut(tree: Tree, last: Node | None, at: int) -> Node | None:
    node = next((each for each in ancestry(last) if each.start < at), None)
    return node and tree.cut(node, at)


class Clairvoyant(EvictionPolicy):
    def __init__(self) -> None:
        self._queue = PriorityQueue[Checkpoint]()
        self._uses: Mapping[int, float] = {}

    def foresee(self, uses: Mapping[int, float], on_line: Iterable[Checkpoint]) -> None:
        """When each position of the line that is about to be filed will next be resumed from."""
        self._uses = uses
        for checkpoint in on_line:
            self.add(checkpoint)

    def add(self, checkpoint: Checkpoint) -> None:
        self._queue.put(checkpoint, -self._uses.get(checkpoint.position, math.inf))

    def remove(self, checkpoint: Checkpoint) -> None:
        self._queue.discard(checkpoint)

    def victim(self, below: float = math.inf) -> Checkpoint | None:
        return self._queue.first()[1] if self._queue else None
