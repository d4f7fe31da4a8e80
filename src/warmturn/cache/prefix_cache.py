"""The cache: find a prompt's resume point, file what a request computes, and make room."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from warmturn.cache.checkpoint import Checkpoint, Offers, Rank
from warmturn.cache.ending import Ending
from warmturn.cache.forecast import Forecast, latest_s
from warmturn.cache.held_state import HeldState, Resume
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.tree import Ids, Node, Tree, add_shortcuts, ancestry, path_to
from warmturn.cache.turn import Habit, Turn

_REMEMBERED_IDS = 1 << 22  # at least, of what no tier holds


@dataclass(frozen=True)
class Match:
    """Valid until the cache next changes. Positions count ids."""

    last: Node | None  # that the ids run into
    tier: HeldState | None  # that can serve `resume`
    resume: int
    held: int  # full KV is in some tier up to here
    known: int  # it was computed before, up to here

    def forks(self) -> list[int]:
        """Where prompts, this one too, have been seen to part, from the resume point on."""
        nodes = takewhile(lambda node: node.end >= self.resume, ancestry(self.last))
        ends = [node.end for node in nodes if len(node.children) > 1]
        if self.last and (self.known < self.last.end or self.last.children):
            ends.append(self.known)
        return [end for end in ends if 0 < end >= self.resume and end <= self.known]


@dataclass(slots=True)
class Lease:
    """A running request's place in the tree. Full KV up to there cannot be evicted."""

    node: Node
    root: Node
    turn: Turn

    @property
    def position(self) -> int:
        return self.node.end


class PrefixCache:
    """Tiers are listed nearest first. What a request computes is filed in all that have room."""

    def __init__(
        self, layout: Layout, tiers: Sequence[HeldState], remembered_ids: int | None = None
    ):
        if remembered_ids is None:
            id_bytes = max(1, layout.size_bytes(StateClass.FULL, 1))
            held_ids = max(tier.capacity_bytes for tier in tiers) // id_bytes
            remembered_ids = min(max(4 * held_ids, _REMEMBERED_IDS), 4 * _REMEMBERED_IDS)
        self.layout, self.tiers = layout, tiers
        self.tree, self.forecast = Tree(tiers, remembered_ids), Forecast()
        self.pinned_ids = 0
        for tier in tiers:
            tier.policy.attach(tier, self.forecast)

    def begin(
        self, prompt: Ids, salt: str | None, start: int, now_s: float, is_asked: bool = True
    ) -> Turn:
        """Call when a request arrives, and `end` when it is over, whether or not it ever ran."""
        self.forecast.now_s = now_s
        rewinds = self.forecast.rewinds.shares()
        turn = Turn(start, len(prompt), len(prompt), Habit(), rewinds, is_asked)
        if node := self._find(prompt, salt):
            if earlier := self.forecast.begin(turn, node):
                self._revise(earlier)
            path = path_to(node)
            turn.forks = {each.end: each.fork for each in path[:-1] if each.fork}
            self._take(turn, path)
        return turn

    def end(self, turn: Turn, ids: Ids, salt: str | None, ending: Ending, now_s: float) -> None:
        """`ids` are those that it computed."""
        self.forecast.now_s, node = now_s, self._find(ids, salt)
        turn.end = node.end if node else 0
        turn.start, turn.ending = min(turn.start, turn.end), ending
        self.forecast.end(turn)
        turn.forks.clear()
        self._take(turn, [each for each in path_to(node) if each.turn is not turn])
        self._revise(turn)

    def expect(self, ids: Ids, salt: str | None, return_in_s: float, now_s: float) -> None:
        """The client of the turn that ended with these ids has said when it will be back."""
        last, known = self.tree.match(ids, salt)
        if last and last.turn and last.turn.end == known:
            last.turn.due_s = now_s + return_in_s, now_s + latest_s(return_in_s)
            self._revise(last.turn)

    def hold_back(self, turn: Turn, longest_s: float) -> None:
        turn.held_s = longest_s
        self._revise(turn)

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

    def acquire(self, match: Match, salt: str | None, turn: Turn) -> tuple[Lease, Resume]:
        """Pins the match up to its resume point, and returns the state to go on from."""
        root = self.tree.root(salt)
        path = [node for node in path_to(match.last) if node.start < match.resume]
        if path:
            path[-1] = self.tree.cut(path[-1], match.resume)
        self._pin([root, *path], +1)
        if turn.is_asked and match.resume < match.known and self.layout.has_checkpoints:
            passed = takewhile(lambda node: node.end >= match.resume, ancestry(match.last))
            self.forecast.fall_back(passed, match.known)
        lease = Lease(path[-1] if path else root, root, turn)
        return lease, match.tier.resume(path) if match.tier else Resume()

    def checkpoints(
        self, tier: HeldState, ids: Ids, salt: str | None, after: int = 0
    ) -> list[Checkpoint]:
        """Those along the ids and past a position, from the last back."""
        last, known = self.tree.match(ids, salt)
        nodes = takewhile(lambda node: node.end > after, ancestry(last))
        holdings = (tier.held.get(node) for node in nodes if node.end <= known)
        return [holding.checkpoint for holding in holdings if holding and holding.checkpoint]

    def mark(self, tier: HeldState, ids: Ids, salt: str | None) -> None:
        """Where that takes no state, puts a checkpoint at their end if there is none."""
        node = None if self.layout.has_checkpoints else self._find(ids, salt)
        if node and tier.holds(node) and not tier.held[node].checkpoint:
            tier.add_checkpoint(node, Rank.END, None)

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        """Whether any policy would have a checkpoint there."""
        return any(tier.policy.wants(turn, position, rank) for tier in self.tiers)

    def commit(
        self,
        lease: Lease,
        ids: Ids,
        checkpoints: Offers,
        source: object = None,
        window_start: int = 0,
    ) -> None:
        """Files the state for `ids`, which go on from the lease's position, and moves the lease.

        `source` must have each checkpoint's recurrent state and window tail, and all window KV
        from `window_start` or the lease's position on, whichever is later.
        """
        start = lease.position
        for position, rank in sorted(checkpoints.items()):
            if not position:
                continue
            tiers = [tier for tier in self.tiers if tier.policy.wants(lease.turn, position, rank)]
            if not tiers:
                continue
            self._advance(lease, ids, position, source, window_start)
            for tier in tiers:
                self._checkpoint(tier, lease.node, rank, source)
            if rank == Rank.FORK and not lease.node.fork:
                self.forecast.part(lease.node)
        self._advance(lease, ids, len(ids), source, window_start)
        node = lease.node
        while node.parent and node.start >= start:
            parent = node.parent
            self.tree.fuse(node)
            node = parent if node.parent is parent else node

    def release(self, lease: Lease) -> None:
        """Unpins the path."""
        path = path_to(lease.node)
        self._pin([*reversed(path), lease.root], -1)
        for node in path:
            self.tree.fuse(node)
        add_shortcuts([node for node in path if node.parent])
        self.tree.prune()

    def make_room(
        self, tier: HeldState, need_bytes: Callable[[], int], below: float = math.inf
    ) -> bool:
        """Evicts until the need, which evicting may change, is free. False if what is left is
        pinned, or is worth more than `below`."""
        while (short := need_bytes() - tier.store.free_bytes) > 0:
            if not tier.evict(self.tree, short, below):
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
            while tier.evict(self.tree, 1 << 62):
                pass
        self.tree.prune(everything=True)

    def _find(self, ids: Ids, salt: str | None) -> Node | None:
        """The node that ends where the ids depart from all that is known."""
        last, known = self.tree.match(ids, salt)
        return self.tree.cut(last, known) if last and known else None

    def _take(self, turn: Turn, nodes: list[Node]) -> None:
        for node in nodes:
            node.turn = turn
        for tier in self.tiers:
            holdings = filter(None, map(tier.held.get, nodes))
            if taken := [each.checkpoint for each in holdings if each.checkpoint]:
                tier.policy.revise(turn, taken)

    def _revise(self, turn: Turn) -> None:
        for tier in self.tiers:
            tier.policy.revise(turn, [])

    def _pin(self, nodes: list[Node], change: int) -> None:
        for node in nodes:
            node.pins += change
            if node.pins == (change > 0):  # its first pin came, or its last one went
                self.pinned_ids += change * (node.end - node.start)
                for tier in self.tiers:
                    holding = tier.held.get(node)
                    if not (holding and holding.children):  # or else the pin changes nothing
                        self.tree.review(node)
                        tier.review(node)

    def _advance(self, lease: Lease, ids: Ids, end: int, source: object, window_start: int) -> None:
        while lease.position < end:
            has_window = lease.position >= window_start
            limit = end if has_window else min(end, window_start)
            node = lease.node = self.tree.descend(lease.node, ids, limit)
            self._pin([node], +1)
            if node.turn is not lease.turn:
                self._take(lease.turn, [node])
            for tier in self.tiers:
                if self._hold(tier, node, source) and self.layout.window and has_window:
                    # Window KV outside a checkpoint's tail displaces nothing.
                    cost_bytes = tier.store.cost_bytes(StateClass.WINDOW, node.end - node.start)
                    if cost_bytes <= tier.store.free_bytes:
                        tier.keep_window(node, source)

    def _hold(self, tier: HeldState, node: Node, source: object) -> bool:
        """Files the node's full KV, and that of any ancestors which the tier lacks."""
        if tier.holds(node):
            tier.keep_full(node, source)
            return True
        for each in reversed(list(takewhile(lambda each: not tier.holds(each), ancestry(node)))):
            cost_bytes = tier.store.cost_bytes(StateClass.FULL, each.end - each.start)
            if not self.make_room(tier, partial(int, cost_bytes)):
                return False
            tier.keep_full(each, source)
        return True

    def _checkpoint(self, tier: HeldState, node: Node, rank: Rank, source: object) -> None:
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

        if not self.make_room(tier, cost_bytes):
            return
        for each in tail:
            if not tier.held[each].window:
                tier.keep_window(each, source)
        tier.add_checkpoint(node, rank, source)
