"""The prefix index: a radix tree of runs of ids, for each salt.

It knows what has been computed, whether or not any tier still holds it. Ids are compared in full,
as bytes, so a match is exact and costs at most one comparison for each run.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmturn.cache.turn import Habit, Turn

Ids = NDArray[np.int32]

_ID_BYTES = 4
_NODE_COST_IDS = 128  # a node's own memory, counted in ids
_SHORTCUT_NODES = 64


@dataclass(eq=False, slots=True)
class Node:
    """A run of ids, from position `start` to `end`, that prompts have in common."""

    ids: bytes
    start: int
    end: int
    parent: "Node | None"
    key: bytes  # in its parent's children
    children: dict[bytes, "Node"] = field(default_factory=dict)
    pins: int = 0  # running requests whose path holds this node
    turn: Turn | None = None  # The last turn that ran through it.
    fork: Habit | None = None  # It is set if prompts part at its end.
    # A node far below, and the ids from this one's end to its end. Void once it has no parent.
    shortcut: "tuple[Node, bytes] | None" = None


class Holder(Protocol):
    """Whatever keeps state for the tree's nodes. It is told when they are split or fused."""

    def holds(self, node: Node) -> bool: ...

    def split(self, upper: Node, lower: Node) -> None: ...

    def can_fuse(self, upper: Node, lower: Node) -> bool: ...

    def fuse(self, upper: Node, lower: Node) -> None: ...


def common_prefix(a: Ids, b: Ids) -> int:
    """The length of the prefix that both share."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def ancestry(node: Node | None) -> Iterator[Node]:
    """The node and those above it, short of the salt's root."""
    while node and node.parent:
        yield node
        node = node.parent


def path_to(node: Node | None) -> list[Node]:
    """The nodes of `ancestry`, from the top down."""
    path = []
    while node and node.parent:
        path.append(node)
        node = node.parent
    return path[::-1]


def add_shortcuts(path: list[Node]) -> None:
    """Lets a match leap along the path, however many checkpoints have cut it up."""
    for index, node in enumerate(path):
        last = index + _SHORTCUT_NODES
        if index % _SHORTCUT_NODES or last >= len(path):
            node.shortcut = None
        elif not node.shortcut or node.shortcut[0] is not path[last]:
            node.shortcut = path[last], b"".join(each.ids for each in path[index + 1 : last + 1])


class Tree:
    """A radix tree for each salt. Nodes whose state has been evicted stay in it, up to
    `remembered_ids`, so that a miss can be explained and an old fork recognised."""

    def __init__(self, holder: Holder | None = None, remembered_ids: int = 0):
        self._holder = holder
        self._roots: dict[bytes, Node] = {}
        self._dropped: OrderedDict[Node, int] = OrderedDict()  # costs of unheld nodes, oldest first
        self._dropped_ids = 0
        self._remembered_ids = remembered_ids

    def root(self, salt: str | None) -> Node:
        """Finds or makes a salt's root. The caller must pin it, and `review` it afterwards."""
        key = salt_key(salt)
        return self._roots.setdefault(key, Node(b"", 0, 0, None, key))

    def match(self, ids: Ids, salt: str | None) -> tuple[Node | None, int]:
        """The last node that `ids` runs into, and how far it gets."""
        node = self._roots.get(salt_key(salt))
        data = ids.tobytes()
        while node:
            at = node.end * _ID_BYTES
            if node.shortcut and node.shortcut[0].parent and data.startswith(node.shortcut[1], at):
                node = node.shortcut[0]
                continue
            child = node.children.get(data[at : at + _ID_BYTES])
            if child is None:
                return node, node.end
            if not data.startswith(child.ids, at):
                return child, child.start + _shared(child, ids)
            node = child
        return None, 0

    def descend(self, node: Node, ids: Ids, limit: int) -> Node:
        """The child of `node` along `ids`, made or cut so that it ends by `limit`."""
        key = ids[node.end : node.end + 1].tobytes()
        child = node.children.get(key)
        if child is None:
            node.children[key] = Node(ids[node.end : limit].tobytes(), node.end, limit, node, key)
            return node.children[key]
        end = min(limit, child.end)
        if not child.ids.startswith(ids[child.start : end].tobytes()):
            end = child.start + _shared(child, ids[:limit])
        return self.cut(child, end)

    def cut(self, node: Node, at: int) -> Node:
        """The node that ends at `at`. If that takes a split, `node` becomes the lower part."""
        if at == node.end:
            return node
        assert node.parent
        offset = (at - node.start) * _ID_BYTES
        upper = Node(node.ids[:offset], node.start, at, node.parent, node.key)
        upper.pins = node.pins
        upper.turn = node.turn
        node.parent.children[node.key] = upper
        node.ids = node.ids[offset:]
        node.start = at
        node.parent = upper
        node.key = node.ids[:_ID_BYTES]
        upper.children[node.key] = node
        if self._holder:
            self._holder.split(upper, node)
        if node in self._dropped:
            self.review(node)
            self.review(upper)
        return upper

    def fuse(self, node: Node) -> None:
        """Takes the node's parent into it, if nothing tells them apart."""
        upper = node.parent
        if not (upper and upper.parent and len(upper.children) == 1):
            return
        if upper.pins != node.pins or upper.turn is not node.turn:
            return
        if self._holder:
            if not self._holder.can_fuse(upper, node):
                return
            self._holder.fuse(upper, node)
        node.ids = upper.ids + node.ids
        node.start = upper.start
        node.key = upper.key
        node.parent = upper.parent
        upper.parent.children[node.key] = node
        upper.parent = None
        self._dropped_ids -= self._dropped.pop(upper, 0)
        self.review(node)

    def review(self, node: Node) -> None:
        """Call when a node's pins or holders change."""
        self._dropped_ids -= self._dropped.pop(node, 0)
        if node.pins:
            return
        if node.parent is None:
            if not node.children:
                del self._roots[node.key]
            return
        if self._holder and self._holder.holds(node):
            return
        self._dropped[node] = node.end - node.start + _NODE_COST_IDS
        self._dropped_ids += self._dropped[node]

    def prune(self, everything: bool = False) -> None:
        """Forgets the oldest of what was dropped, down to the bound."""
        while self._dropped_ids > (0 if everything else self._remembered_ids):
            top = next(iter(self._dropped))
            parent = top.parent
            assert parent
            for node in walk(top):
                self._dropped_ids -= self._dropped.pop(node)
                node.parent = None
            del parent.children[top.key]
            if parent.parent is None:
                self.review(parent)

    def __iter__(self) -> Iterator[Node]:
        return (node for root in self._roots.values() for node in walk(root))


def walk(top: Node) -> Iterator[Node]:
    """The node and all below it, parents first."""
    stack = [top]
    while stack:
        yield (node := stack.pop())
        stack.extend(node.children.values())


def _shared(node: Node, ids: Ids) -> int:
    return common_prefix(np.frombuffer(node.ids, np.int32), ids[node.start :])


@lru_cache(maxsize=256)
def salt_key(salt: str | None) -> bytes:
    if salt is None:
        return b""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16).digest()
