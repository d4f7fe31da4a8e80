"""What one tier holds of the tree, and the order in which it lets go."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.store import Span, SpanStore
from warmturn.cache.tree import Node, Tree, ancestry, walk


@dataclass(slots=True)
class NodeState:
    """A node's state in one tier."""

    full: Span
    window: Span | None = None
    checkpoint: Checkpoint | None = None
    keepers: int = 0  # checkpoints whose window tail covers the node
    children: int = 0  # that this tier holds


@dataclass(frozen=True)
class Resume:
    """All the state that a request needs to go on from `position`. Spans are in order."""

    position: int = 0
    spans: list[Span] = field(default_factory=list)


class HeldState:
    def __init__(self, name: str, layout: Layout, store: SpanStore, policy: EvictionPolicy):
        self.name, self.layout, self.store, self.policy = name, layout, store, policy
        self.capacity_bytes = store.free_bytes
        # Stale KV serves no hit by itself, so it need not go a page at a time.
        self._least_trim_bytes = layout.has_checkpoints * self.capacity_bytes // 128
        self.held: dict[Node, NodeState] = {}
        # What goes before any checkpoint, oldest first:
        self._loose: OrderedDict[Node, None] = OrderedDict()  # windows that no checkpoint keeps
        self._stale: OrderedDict[Node, None] = OrderedDict()  # leaves without a checkpoint

    def holds(self, node: Node) -> bool:
        return node in self.held

    def reach(self, last: Node | None, limit: int) -> tuple[int, int]:
        """On the way to `last`: the last position up to `limit` that every class can serve, and
        where full KV ends."""
        last = next(filter(self.holds, ancestry(last)), None)
        end, layout = last.end if last else 0, self.layout
        position = 0  # window KV is unbroken from the node to here
        for node in ancestry(last):
            holding = self.held[node]
            if layout.recurrent_bytes:
                if holding.checkpoint and node.end <= limit:
                    return node.end, end
            elif layout.window and not holding.window:
                position = 0
            elif node.start < limit:
                position = position or min(node.end, limit)
                if node.start <= layout.tail_start(position):
                    return position, end
        return 0, end

    def resume(self, path: list[Node]) -> Resume:
        """The state at the end of `path`, which `reach` has found to be whole."""
        position, holdings = path[-1].end, [self.held[node] for node in path]
        spans, tail_start = [holding.full for holding in holdings], self.layout.tail_start(position)
        spans += [h.window for h in holdings if h.window and h.window.end > tail_start]
        if checkpoint := holdings[-1].checkpoint:
            checkpoint.resumes += 1
            self._renew(checkpoint, checkpoint.rank)
            spans += [checkpoint.recurrent] if checkpoint.recurrent else []
        return Resume(position, spans)

    def full_kv(self, path: list[Node]) -> Resume:
        return Resume(path[-1].end if path else 0, [self.held[node].full for node in path])

    def checkpoint_state(self, node: Node) -> Resume:
        """All but the full KV. Unlike resuming, this does not count as a use."""
        checkpoint = self.held[node].checkpoint
        spans = [self.held[each].window for each in self.tail(node)][::-1]
        spans.append(checkpoint.recurrent if checkpoint else None)
        return Resume(node.end, [span for span in spans if span])

    def keep_full(self, node: Node, source: object) -> None:
        if holding := self.held.get(node):
            holding.full = self.store.renew(holding.full, source)
            return
        self.held[node] = NodeState(self.store.keep(source, StateClass.FULL, node.start, node.end))
        if node.parent in self.held:
            self.held[node.parent].children += 1

    def keep_window(self, node: Node, source: object) -> None:
        holding = self.held[node]
        if holding.window:
            holding.window = self.store.renew(holding.window, source)
        else:
            holding.window = self.store.keep(source, StateClass.WINDOW, node.start, node.end)
        self.review(node)

    def tail(self, node: Node) -> Iterator[Node]:
        """The nodes whose window KV a checkpoint at the end of `node` keeps, from the last back."""
        start = self.layout.tail_start(node.end)
        return takewhile(lambda each: each.end > start, ancestry(node))

    def add_checkpoint(self, node: Node, rank: Rank, source: object) -> None:
        """The tail must begin where a node does, and be held."""
        holding = self.held[node]
        if holding.checkpoint:
            self._renew(holding.checkpoint, min(rank, holding.checkpoint.rank))
            return
        recurrent = None
        if self.layout.recurrent_bytes:
            recurrent = self.store.keep(source, StateClass.RECURRENT, node.end, node.end)
        holding.checkpoint = Checkpoint(node, rank, recurrent)
        self.policy.add(holding.checkpoint)
        self._keep_tail(node, +1)

    def weigh(self, checkpoint: Checkpoint) -> tuple[Checkpoint | None, float, bool]:
        """The checkpoint before it, the bytes that it keeps, and whether KV is among them.

        Branches share the cost of their trunk, or each would look cheap for the other's sake.
        """
        node, layout, held = checkpoint.node, self.layout, self.held
        holding, tail_start = held[node], layout.tail_start(node.end)
        is_last = not (holding.children or node.pins)
        share, full_ids, window_ids = float(is_last), 0.0, 0
        above = None
        while node.parent and (not above or node.end > tail_start):
            if holding.checkpoint is not checkpoint:
                above = above or holding.checkpoint
                share = 0 if above or node.pins else share / holding.children
            full_ids += share * (node.end - node.start)
            if holding.keepers == 1 and node.end > tail_start:
                window_ids += node.end - node.start
            node = node.parent
            holding = held.get(node, holding)
        size_bytes = layout.recurrent_bytes + layout.tokens_per_id * (
            full_ids * layout.full_bytes_per_token + window_ids * layout.window_bytes_per_token
        )
        return above, size_bytes, is_last

    def evict(self, tree: Tree, size_bytes: int, below: float = math.inf) -> bool:
        """Lets go of one thing, if anything is worth less than `below`."""
        if self._loose:
            self._drop_window(next(iter(self._loose)))
        elif self._stale:
            self._trim(tree, next(iter(self._stale)), max(size_bytes, self._least_trim_bytes))
        elif victim := self.policy.victim(below):
            if not self._shorten(tree, victim, size_bytes):
                self._drop_checkpoint(victim)
        else:
            return False
        return True

    def drop_below(self, tree: Tree, top: Node) -> None:
        """Lets go of a node and all below it. None of them may be pinned."""
        nodes = [node for node in walk(top) if node in self.held]
        for node in nodes:
            if checkpoint := self.held[node].checkpoint:
                self._drop_checkpoint(checkpoint)
        for node in reversed(nodes):
            if self.held[node].window:
                self._drop_window(node)
            self._trim(tree, node, 1 << 62)

    def review(self, node: Node) -> None:
        """Call when anything about a node changes."""
        holding = self.held.get(node)
        if holding and holding.window and not holding.keepers:
            self._loose[node] = None
        else:
            self._loose.pop(node, None)
        if holding and not (holding.children or holding.checkpoint or node.pins):
            self._stale[node] = None
        else:
            self._stale.pop(node, None)

    def split(self, upper: Node, lower: Node) -> None:
        if below := self.held.get(lower):
            full, below.full = self.store.split(below.full, upper.end)
            above = self.held[upper] = NodeState(full, keepers=below.keepers, children=1)
            if below.window:
                above.window, below.window = self.store.split(below.window, upper.end)
            self.review(upper)

    def can_fuse(self, upper: Node, lower: Node) -> bool:
        above, below = self.held.get(upper), self.held.get(lower)
        if not (above and below):
            return above is below
        alike = above.keepers == below.keepers and bool(above.window) == bool(below.window)
        return alike and not above.checkpoint

    def fuse(self, upper: Node, lower: Node) -> None:
        if above := self.held.pop(upper, None):
            below = self.held[lower]
            below.full = self.store.join(above.full, below.full)
            if below.window:
                below.window = self.store.join(above.window, below.window)
            self.review(upper)

    def _renew(self, checkpoint: Checkpoint, rank: Rank) -> None:
        self.policy.remove(checkpoint)
        checkpoint.rank = rank
        self.policy.add(checkpoint)

    def _keep_tail(self, node: Node, change: int) -> None:
        for kept in self.tail(node):
            self.held[kept].keepers += change
            self.review(kept)
        self.review(node)

    def _drop_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.policy.remove(checkpoint)
        if checkpoint.recurrent:
            self.store.drop(checkpoint.recurrent)
        self.held[checkpoint.node].checkpoint = None
        self._keep_tail(checkpoint.node, -1)

    def _shorten(self, tree: Tree, mark: Checkpoint, size_bytes: int) -> bool:
        """Where full KV alone will do, the rest of a leaf is worth as much as it was."""
        node, holding = mark.node, self.held[mark.node]
        if self.layout.has_checkpoints or holding.children or node.pins:
            return False
        at = node.end + size_bytes // -self.layout.size_bytes(StateClass.FULL, 1)
        if at < mark.turn.start < node.end:  # what comes before is more likely to be used
            at = mark.turn.start
        upper = tree.cut(node, at) if at > node.start else node.parent
        above = self.held.get(upper) if upper else None
        if (
            not (upper and above)
            or above.checkpoint
            or above.children > 1
            or upper.turn is not node.turn
        ):
            return False
        mark.node, above.checkpoint, holding.checkpoint = upper, mark, None
        self._trim(tree, node, 1 << 62)
        self.policy.revise(mark.turn, [])
        return True

    def _drop_window(self, node: Node) -> None:
        holding = self.held[node]
        self.store.drop(holding.window)
        holding.window = None
        self.review(node)

    def _trim(self, tree: Tree, node: Node, size_bytes: int) -> None:
        """Drops about `size_bytes` from the end of a leaf, whose window is gone by now."""
        if id_bytes := self.layout.size_bytes(StateClass.FULL, 1):
            at = node.end + size_bytes // -id_bytes
            if at > node.start:
                tree.cut(node, at)
        self.store.drop(self.held.pop(node).full)
        self.review(node)
        if node.parent in self.held:
            self.held[node.parent].children -= 1
            self.review(node.parent)
        tree.review(node)
        if len(node.children) == 1:
            tree.fuse(*node.children.values())
