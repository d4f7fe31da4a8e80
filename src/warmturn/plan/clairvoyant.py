"""The clairvoyant policy, which reads the rest of the trace and evicts what is needed last.

That is the best order only where all state costs the same for each token and requests keep their
recorded times. So it is no bound: with checkpoints, or in a closed loop, another policy can win.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from warmturn.cache.checkpoint import Checkpoint
from warmturn.cache.policies.queue import PriorityQueue
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.tree import Node, Tree, ancestry
from warmturn.plan.setup import Setup
from warmturn.workload.trace import TraceEntry

Future = dict[TraceEntry, dict[int, int]]
"""For each request, the positions in it where others will resume, and the index of the first."""


def read_future(entries: list[TraceEntry], setup: Setup) -> Future:
    """Finds where each request will resume, and so when each position is next used."""
    tree = Tree()
    ends = []
    for entry in entries:
        ids = entry.all_ids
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
        resume, end = ends[index]
        uses = {}
        soonest = None
        for node in ancestry(end):
            if node in next_use and (next_use[node] != soonest or setup.layout.has_checkpoints):
                soonest = next_use[node]
                uses[node.end] = soonest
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
    """A policy that takes only checkpoints that will be used, and evicts what is needed last."""

    def __init__(self) -> None:
        self._queue = PriorityQueue[Checkpoint]()
        self._uses: Mapping[int, float] = {}

    def foresee(self, uses: Mapping[int, float], cached: Iterable[Checkpoint]) -> None:
        """Notes when each position of the next request will be resumed from."""
        self._uses = uses
        for checkpoint in cached:
            self.add(checkpoint)

    def add(self, checkpoint: Checkpoint) -> None:
        self._queue.put(checkpoint, -self._uses.get(checkpoint.position, math.inf))

    def remove(self, checkpoint: Checkpoint) -> None:
        self._queue.discard(checkpoint)

    def victim(self, below: float = math.inf) -> Checkpoint | None:
        return self._queue.first()[1] if self._queue else None
