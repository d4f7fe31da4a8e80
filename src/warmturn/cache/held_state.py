"""Which state is cached for each node of the tree, and the order in which it is evicted."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.store import Span, SpanStore
from warmturn.cache.tree import Node, Tree, ancestry, walk


@dataclass(slots=True)
class NodeState:
    """The state that is cached for one node."""

    full: Span
    window: Span | None = None
    checkpoint: Checkpoint | None = None
    keepers: int = 0  # Counts the checkpoints whose window tail covers the node.
    children: int = 0  # Counts its children that have state here.


@dataclass(frozen=True)
class ResumeState:
    """All the state that a request needs to go on from `position`. Spans are in order."""

    position: int = 0
    full: list[Span] = field(default_factory=list)
    window: list[Span] = field(default_factory=list)
    recurrent: Span | None = None


class HeldState:
    """The cached state of a `PrefixCache`. If it holds a node, it also holds the node's parent.

    Eviction takes first the window KV that no checkpoint needs, then full KV that no checkpoint
    lies beyond, and only then the checkpoint that the policy names.
    """

    def __init__(self, layout: Layout, store: SpanStore, policy: EvictionPolicy):
        self.layout = layout
        self.store = store
        self.policy = policy
        self.capacity_bytes = store.free_bytes
        # Stale KV serves no hit by itself, so it need not go a page at a time.
        self._least_trim_bytes = layout.has_checkpoints * self.capacity_bytes // 128
        self.nodes: dict[Node, NodeState] = {}
        # It may save a victim's history elsewhere and drop it here, and returns whether it has.
        self.try_spill: Callable[[Checkpoint], bool] = lambda victim: False
        # What goes before any checkpoint, oldest first:
        self._loose: OrderedDict[Node, None] = OrderedDict()  # windows that no checkpoint keeps
        self._stale: OrderedDict[Node, None] = OrderedDict()  # leaves without a checkpoint

    def holds(self, node: Node) -> bool:
        return node in self.nodes

    def reach(self, last: Node | None, limit: int) -> tuple[int, int]:
        """Returns the resume point on the path to `last`, no later than `limit`, and the position
        at which that path's full KV ends."""
        last = next(filter(self.holds, ancestry(last)), None)
        end = last.end if last else 0
        layout = self.layout
        position = 0  # window KV is unbroken from the node to here
        for node in ancestry(last):
            state = self.nodes[node]
            if layout.recurrent_bytes:
                if state.checkpoint and node.end <= limit:
                    return node.end, end
            elif layout.window and not state.window:
                position = 0
            elif node.start < limit:
                position = position or min(node.end, limit)
                if node.start <= layout.tail_start(position):
                    return position, end
        return 0, end

    def resume(self, path: list[Node]) -> ResumeState:
        """The state at the end of `path`, which `reach` has found to be whole. This is a use."""
        if checkpoint := self.nodes[path[-1]].checkpoint:
            checkpoint.resumes += 1
            self._renew(checkpoint, checkpoint.rank)
        return replace(self.checkpoint_state(path[-1]), full=self.full_spans(path))

    def full_spans(self, path: list[Node]) -> list[Span]:
        return [state.full for state in map(self.nodes.get, path) if state]

    def checkpoint_state(self, node: Node) -> ResumeState:
        """All but the full KV at the end of a node. Unlike `resume`, this is not a use."""
        checkpoint = self.nodes[node].checkpoint
        window = [span for each in self.tail(node) if (span := self.nodes[each].window)]
        return ResumeState(node.end, [], window[::-1], checkpoint.recurrent if checkpoint else None)

    def keep_full(self, node: Node, source: object) -> None:
        if state := self.nodes.get(node):
            state.full = self.store.renew(state.full, source)
            return
        self.nodes[node] = NodeState(self.store.keep(source, StateClass.FULL, node.start, node.end))
        if node.parent in self.nodes:
            self.nodes[node.parent].children += 1

    def keep_window(self, node: Node, source: object) -> None:
        state = self.nodes[node]
        if state.window:
            state.window = self.store.renew(state.window, source)
        else:
            state.window = self.store.keep(source, StateClass.WINDOW, node.start, node.end)
        self.review(node)

    def tail(self, node: Node) -> Iterator[Node]:
        """The nodes whose window KV a checkpoint at the end of `node` keeps, from the last back."""
        start = self.layout.tail_start(node.end)
        return takewhile(lambda each: each.end > start, ancestry(node))

    def add_checkpoint(self, node: Node, rank: Rank, source: object) -> None:
        """Adds or renews a checkpoint. Its tail must begin where a node does, and be held."""
        state = self.nodes[node]
        if state.checkpoint:
            self._renew(state.checkpoint, min(rank, state.checkpoint.rank))
            return
        recurrent = None
        if self.layout.recurrent_bytes:
            recurrent = self.store.keep(source, StateClass.RECURRENT, node.end, node.end)
        state.checkpoint = Checkpoint(node, rank, recurrent)
        self.policy.add(state.checkpoint)
        self._keep_tail(node, +1)

    def weigh(self, checkpoint: Checkpoint) -> tuple[Checkpoint | None, float, bool]:
        """The checkpoint before it, the bytes that it keeps, and whether KV is among them.

        Branches share the cost of their trunk, or each would look cheap for the other's sake.
        """
        node = checkpoint.node
        layout = self.layout
        held = self.nodes
        state = held[node]
        tail_start = layout.tail_start(node.end)
        is_last = not (state.children or node.pins)
        share = float(is_last)
        full_ids = 0.0
        window_ids = 0
        above = None
        while node.parent and (not above or node.end > tail_start):
            if state.checkpoint is not checkpoint:
                above = above or state.checkpoint
                share = 0 if above or node.pins else share / state.children
            full_ids += share * (node.end - node.start)
            if state.keepers == 1 and node.end > tail_start:
                window_ids += node.end - node.start
            node = node.parent
            state = held.get(node, state)
        size_bytes = layout.recurrent_bytes + layout.tokens_per_id * (
            full_ids * layout.full_bytes_per_token + window_ids * layout.window_bytes_per_token
        )
        return above, size_bytes, is_last

    def evict(
        self, tree: Tree, size_bytes: int, below: float = math.inf, may_spill: bool = False
    ) -> bool:
        """Evicts one window, leaf or checkpoint. Returns False if none is worth under `below`."""
        if self._loose:
            self._drop_window(next(iter(self._loose)))
        elif self._stale:
            self._trim(tree, next(iter(self._stale)), max(size_bytes, self._least_trim_bytes))
        elif victim := self.policy.victim(below):
            has_spilled = may_spill and self.try_spill(victim)
            if not (has_spilled or self._shorten(tree, victim, size_bytes)):
                self.drop_checkpoint(victim)
        else:
            return False
        return True

    def unused_nodes(self) -> set[Node]:
        """The stale leaves, and the nodes that only they keep. No checkpoint needs their KV."""
        unused = set()
        for leaf in self._stale:
            for node in ancestry(leaf):
                state = self.nodes[node]
                if state.checkpoint or node.pins or state.children > 1:
                    break
                unused.add(node)
        return unused

    def unused_bytes(self) -> int:
        """About how much is evicted before any checkpoint is."""
        full_ids = sum(node.end - node.start for node in self.unused_nodes())
        window_ids = sum(node.end - node.start for node in self._loose)
        size_bytes = self.layout.size_bytes
        return size_bytes(StateClass.FULL, full_ids) + size_bytes(StateClass.WINDOW, window_ids)

    def drop_below(self, tree: Tree, top: Node) -> None:
        """Lets go of a node and all below it. None of them may be pinned."""
        nodes = [node for node in walk(top) if node in self.nodes]
        for node in nodes:
            if checkpoint := self.nodes[node].checkpoint:
                self.drop_checkpoint(checkpoint)
        for node in reversed(nodes):
            if self.nodes[node].window:
                self._drop_window(node)
            self._trim(tree, node, 1 << 62)

    def review(self, node: Node) -> None:
        """Updates a node's place in the eviction order. Call it when anything about it changes."""
        state = self.nodes.get(node)
        if state and state.window and not state.keepers:
            self._loose[node] = None
        else:
            self._loose.pop(node, None)
        if state and not (state.children or state.checkpoint or node.pins):
            self._stale[node] = None
        else:
            self._stale.pop(node, None)

    def split(self, upper: Node, lower: Node) -> None:
        if below := self.nodes.get(lower):
            full, below.full = self.store.split(below.full, upper.end)
            above = self.nodes[upper] = NodeState(full, keepers=below.keepers, children=1)
            if below.window:
                above.window, below.window = self.store.split(below.window, upper.end)
            self.review(upper)

    def can_fuse(self, upper: Node, lower: Node) -> bool:
        above = self.nodes.get(upper)
        below = self.nodes.get(lower)
        if not (above and below):
            return above is below
        alike = above.keepers == below.keepers and bool(above.window) == bool(below.window)
        return alike and not above.checkpoint

    def fuse(self, upper: Node, lower: Node) -> None:
        if above := self.nodes.pop(upper, None):
            below = self.nodes[lower]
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
            self.nodes[kept].keepers += change
            self.review(kept)
        self.review(node)

    def drop_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.policy.remove(checkpoint)
        if checkpoint.recurrent:
            self.store.drop(checkpoint.recurrent)
        self.nodes[checkpoint.node].checkpoint = None
        self._keep_tail(checkpoint.node, -1)

    def _shorten(self, tree: Tree, mark: Checkpoint, size_bytes: int) -> bool:
        """With full attention alone, trims a leaf and moves its checkpoint back instead of dropping
        it, since the rest is worth as much as it was. Returns whether it could."""
        node = mark.node
        state = self.nodes[mark.node]
        if self.layout.has_checkpoints or state.children or node.pins:
            return False
        at = node.end + size_bytes // -self.layout.size_bytes(StateClass.FULL, 1)
        if at < mark.turn.start < node.end:  # what comes before is more likely to be used
            at = mark.turn.start
        upper = tree.cut(node, at) if at > node.start else node.parent
        above = self.nodes.get(upper) if upper else None
        if (
            not (upper and above)
            or above.checkpoint
            or above.children > 1
            or upper.turn is not node.turn
        ):
            return False
        mark.node = upper
        above.checkpoint = mark
        state.checkpoint = None
        self._trim(tree, node, 1 << 62)
        self.policy.revise(mark.turn, [])
        return True

    def _drop_window(self, node: Node) -> None:
        state = self.nodes[node]
        self.store.drop(state.window)
        state.window = None
        self.review(node)

    def _trim(self, tree: Tree, node: Node, size_bytes: int) -> None:
        """Drops about `size_bytes` from the end of a leaf, whose window is gone by now."""
        if id_bytes := self.layout.size_bytes(StateClass.FULL, 1):
            at = node.end + size_bytes // -id_bytes
            if at > node.start:
                tree.cut(node, at)
        self.store.drop(self.nodes.pop(node).full)
        self.review(node)
        if node.parent in self.nodes:
            self.nodes[node.parent].children -= 1
            self.review(node.parent)
        tree.review(node)
        if len(node.children) == 1:
            tree.fuse(*node.children.values())
