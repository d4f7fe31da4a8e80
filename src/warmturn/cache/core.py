"""The cache: find a prompt's resume point, file what a request computes, and make room."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.report import Report
from warmturn.cache.tier import Resume, Tier
from warmturn.cache.tree import REMEMBERED_IDS, Ids, Node, Tree, add_shortcuts, ancestry, path_to


@dataclass(frozen=True)
class Match:
    """Valid until the cache next changes. Positions count ids."""

    last: Node | None  # that the ids run into
    tier: Tier | None  # that can serve `resume`
    resume: int
    held: int  # full KV is in some tier up to here
    known: int  # it was computed before, up to here

    def forks(self) -> list[int]:
        """Places past the resume point where prompts have been seen to part, this one included."""
        nodes = takewhile(lambda node: node.end > self.resume, ancestry(self.last))
        ends = [node.end for node in nodes if len(node.children) > 1]
        if self.last and (self.known < self.last.end or self.last.children):
            ends.append(self.known)
        return [end for end in ends if self.resume < end <= self.known]

    def report(self, length: int, tokens_per_id: int = 1) -> Report:
        whole = self.held == length == self.resume + 1
        computed = {
            "last_token" if whole else "no_checkpoint": self.held - self.resume,
            "evicted": self.known - self.held,
            "new": length - self.known,
        }
        reused = {self.tier.name: self.resume * tokens_per_id} if self.tier else {}
        return Report(reused, {cause: ids * tokens_per_id for cause, ids in computed.items()})


@dataclass(slots=True)
class Lease:
    """A running request's place in the tree. Full KV up to there cannot be evicted."""

    node: Node
    root: Node

    @property
    def position(self) -> int:
        return self.node.end


class Cache:
    """Tiers are listed nearest first. What a request computes is filed in all that have room."""

    def __init__(self, layout: Layout, tiers: Sequence[Tier], remembered_ids: int = REMEMBERED_IDS):
        self.layout, self.tiers = layout, tiers
        self.tree = Tree(tiers, remembered_ids)

    def lookup(self, ids: Ids, salt: str | None = None, limit: int | None = None) -> Match:
        """The longest prefix, of at most `limit` ids, that every class of state can serve."""
        last, known = self.tree.match(ids, salt)
        best, resume, held = None, 0, 0
        for tier in self.tiers:
            position, end = tier.reach(last, known if limit is None else min(limit, known))
            held = max(held, min(end, known))
            if position > resume:
                best, resume = tier, position
        return Match(last, best, resume, held, known)

    def acquire(self, match: Match, salt: str | None = None) -> tuple[Lease, Resume]:
        """Pins the match up to its resume point, and returns the state to go on from."""
        root = self.tree.root(salt)
        path = [node for node in path_to(match.last) if node.start < match.resume]
        if path:
            path[-1] = self.tree.cut(path[-1], match.resume)
        for node in (root, *path):
            self._pin(node, +1)
        lease = Lease(path[-1] if path else root, root)
        return lease, match.tier.resume(path) if match.tier else Resume()

    def wants(self, position: int, rank: Rank) -> bool:
        """Whether any policy would have a checkpoint there."""
        tokens = position * self.layout.tokens_per_id
        return any(tier.policy.wants(tokens, rank) for tier in self.tiers)

    def commit(
        self,
        lease: Lease,
        ids: Ids,
        checkpoints: Offers,
        source: object = None,
        window_start: int = 0,
    ) -> None:
        """Files the state for `ids`, which go on from the lease's position, and moves the lease.

        `source` must have the recurrent state at each checkpoint, and have window KV from the
        tail of the lease's position on, or else from `window_start`, which no tail may precede.
        """
        start = lease.position
        self._advance(lease, ids, window_start, source, has_window=False)
        for position, rank in sorted(checkpoints.items()):
            self._advance(lease, ids, position, source)
            for tier in self.tiers:
                if position and tier.policy.wants(position * self.layout.tokens_per_id, rank):
                    self._checkpoint(tier, lease.node, rank, source)
        self._advance(lease, ids, len(ids), source)
        node = lease.node
        while node.parent and node.start >= start:
            parent = node.parent
            self.tree.fuse(node)
            node = parent if node.parent is parent else node

    def release(self, lease: Lease, turn_start: int = 0, spared: Container[int] = ()) -> None:
        """Unpins the path. Checkpoints before `turn_start` belong to turns that are now past, but
        for those at the spared positions."""
        path = path_to(lease.node)
        for tier in self.tiers:
            for holding in map(tier.held.get, path):
                checkpoint = holding.checkpoint if holding else None
                if (
                    checkpoint
                    and checkpoint.position < turn_start
                    and checkpoint.position not in spared
                ):
                    tier.policy.supersede(checkpoint)
        for node in (*reversed(path), lease.root):
            self._pin(node, -1)
        for node in path:
            self.tree.fuse(node)
        add_shortcuts(path_to(lease.node))
        self.tree.prune()

    def make_room(self, tier: Tier, need_bytes: Callable[[], int], rank: Rank = Rank.END) -> bool:
        """Evicts until the need, which evicting may change, is free. False if what is left is
        pinned, or is worth more than state of that rank."""
        while (short := need_bytes() - tier.store.free_bytes) > 0:
            if not tier.evict(self.tree, short, rank):
                return False
            self.tree.prune()
        return True

    def drop(self, ids: Ids, salt: str | None = None) -> None:
        """Drops the state of everything that begins as `ids` does. No lease may be open."""
        for tier in self.tiers:
            for top in path_to(self.tree.match(ids, salt)[0])[:1]:
                tier.drop_below(self.tree, top)
        self.tree.prune()

    def clear(self) -> None:
        """Drops and forgets everything. No lease may be open."""
        for tier in self.tiers:
            while tier.evict(self.tree, 1 << 62, Rank.END):
                pass
        self.tree.prune(everything=True)

    def _pin(self, node: Node, change: int) -> None:
        node.pins += change
        if node.pins == (change > 0):  # its first pin came, or its last one went
            self.tree.review(node)
            for tier in self.tiers:
                tier.review(node)

    def _advance(
        self, lease: Lease, ids: Ids, end: int, source: object, has_window: bool = True
    ) -> None:
        while lease.position < end:
            node = lease.node = self.tree.descend(lease.node, ids, end)
            self._pin(node, +1)
            for tier in self.tiers:
                if self._hold(tier, node, source) and self.layout.window and has_window:
                    # Window KV outside a checkpoint's tail displaces nothing.
                    cost_bytes = tier.store.cost_bytes(StateClass.WINDOW, node.end - node.start)
                    if cost_bytes <= tier.store.free_bytes:
                        tier.keep_window(node, source)

    def _hold(self, tier: Tier, node: Node, source: object) -> bool:
        """Files the node's full KV, and that of any ancestors which the tier lacks."""
        lacking = takewhile(lambda each: not tier.holds(each), ancestry(node.parent))
        for each in reversed([node, *lacking]):
            ids = 0 if tier.holds(each) else each.end - each.start
            cost_bytes = partial(tier.store.cost_bytes, StateClass.FULL, ids)
            if not self.make_room(tier, cost_bytes):
                return False
            tier.keep_full(each, source)
        return True

    def _checkpoint(self, tier: Tier, node: Node, rank: Rank, source: object) -> None:
        if not tier.holds(node):
            return
        holding, start = tier.held[node], self.layout.tail_start(node.end)
        tail = list(tier.tail(node))
        if tail and tail[-1].start < start:
            self.tree.cut(tail[-1], start)

        def cost_bytes() -> int:
            """Making room can take loose windows from this very tail."""
            ids = sum(each.end - each.start for each in tail if not tier.held[each].window)
            recurrent = 0 if holding.checkpoint else tier.store.cost_bytes(StateClass.RECURRENT, 0)
            return recurrent + tier.store.cost_bytes(StateClass.WINDOW, ids)

        if not self.make_room(tier, cost_bytes, rank):
            return
        for each in tail:
            if not tier.held[each].window:
                tier.keep_window(each, source)
        tier.add_checkpoint(node, rank, source)
