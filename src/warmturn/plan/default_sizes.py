"""Chooses sizes to try, around the trace's working set."""

import math
from collections import Counter
from itertools import accumulate

from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.tree import Node, Tree
from warmturn.plan.units import round_size
from warmturn.workload.trace import TraceEntry

_COUNT = 5


def default_sizes(entries: list[TraceEntry], layout: Layout, least_bytes: int) -> list[int]:
    """Returns five powers of two, up to at least twice the working set, as LRU wastes room.

    Where the first would be below `least_bytes`, they start there and lie closer together.
    """
    most_bytes = 2 * max(2**_COUNT, least_bytes, working_set_bytes(entries, layout))
    top_bytes: int = 2 ** math.ceil(math.log2(most_bytes))
    if top_bytes >> (_COUNT - 1) >= least_bytes:
        return [top_bytes >> index for index in reversed(range(_COUNT))]
    ratio = (top_bytes / least_bytes) ** (1 / (_COUNT - 1))
    between = (round_size(int(least_bytes * ratio**index)) for index in range(1, _COUNT - 1))
    return [least_bytes, *between, top_bytes]


def working_set_bytes(entries: list[TraceEntry], layout: Layout) -> int:
    """The most state at one time that is in use or will be again, with a checkpoint on each tip."""
    tree = Tree()
    users: dict[Node, list[int]] = {}  # indices of requests, its first and last among them
    for index, entry in enumerate(entries):
        users.setdefault(_insert(tree, entry), []).append(index)
    changes = Counter[int]()
    for node in reversed(list(tree)):  # children first
        if not node.parent:
            continue
        first = min(users[node])
        last = max(users[node])
        users.setdefault(node.parent, []).extend((first, last))
        # Its checkpoint is needed until a child comes that will itself be used again.
        below = (users[child] for child in node.children.values())
        passed = min((min(each) for each in below if min(each) < max(each)), default=last + 1)
        full_bytes = layout.size_bytes(StateClass.FULL, node.end - node.start)
        changes[first] += full_bytes + layout.checkpoint_bytes
        changes[last + 1] -= full_bytes
        changes[passed] -= layout.checkpoint_bytes
    return max(accumulate(changes[index] for index in range(len(entries))))


def _insert(tree: Tree, entry: TraceEntry) -> Node:
    ids = entry.all_ids
    last, known = tree.match(ids, entry.salt)
    node = tree.cut(last, known) if last else tree.root(entry.salt)
    return tree.descend(node, ids, len(ids)) if known < len(ids) else node
