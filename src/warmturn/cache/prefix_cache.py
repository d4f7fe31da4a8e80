"""The prefix cache: finds where a prompt can resume, keeps what requests compute, and evicts.

It is bookkeeping only. The bytes are in a `SpanStore`, which is the page pool in the server and a
counter in the planner. Positions count ids, which are tokens in the server.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from warmturn.cache.checkpoint import Checkpoint, Offers, Rank
from warmturn.cache.ending import Ending
from warmturn.cache.forecast import Forecast, latest_s
from warmturn.cache.held_state import HeldState, ResumeState
from warmturn.cache.layout import Layout, StateClass
from warmturn.cache.policy import EvictionPolicy
from warmturn.cache.store import SpanStore
from warmturn.cache.tree import Ids, Node, Tree, add_shortcuts, ancestry, path_to
from warmturn.cache.turn import Habit, Turn

_REMEMBERED_IDS = 1 << 22  # The tree remembers at least this many evicted ids, to explain misses.


@dataclass(frozen=True)
class Match:
    """How much of a prompt the cache has. It is valid until the cache next changes."""

    last: Node | None  # The last node that the prompt runs into.
    resume: int  # Every class of state is cached for this position.
    held: int  # Full KV is cached up to here.
    known: int  # The prompt has been computed before up to here, but may have been evicted.

    def forks(self) -> list[int]:
        """The positions, from the resume point on, at which prompts have been seen to part."""
        nodes = takewhile(lambda node: node.end >= self.resume, ancestry(self.last))
        ends = [node.end for node in nodes if len(node.children) > 1]
        if self.last and (self.known < self.last.end or self.last.children):
            ends.append(self.known)
        return [end for end in ends if 0 < end >= self.resume and end <= self.known]


@dataclass(slots=True)
class Lease:
    """A running request's lock on a path of the tree. Full KV on that path cannot be evicted."""

    node: Node
    root: Node
    turn: Turn

    @property
    def position(self) -> int:
        return self.node.end


class PrefixCache:
    """A radix tree of prompts, the state that is cached for it, and a policy that evicts.

    A request calls `begin`, `lookup`, `acquire`, `commit` as it computes, `release` and `end`.
    """

    def __init__(
        self,
        layout: Layout,
        store: SpanStore,
        policy: EvictionPolicy,
        remembered_ids: int | None = None,
    ):
        self.layout = layout
        self.store = store
        self.policy = policy
        self.state = HeldState(layout, store, policy)
        if remembered_ids is None:
            id_bytes = max(1, layout.size_bytes(StateClass.FULL, 1))
            held_ids = self.state.capacity_bytes // id_bytes
            remembered_ids = min(max(4 * held_ids, _REMEMBERED_IDS), 4 * _REMEMBERED_IDS)
        self.tree = Tree(self.state, remembered_ids)
        self.forecast = Forecast()
        self.pinned_ids = 0
        policy.attach(self.state, self.forecast)

    def begin(
        self, prompt: Ids, salt: str | None, start: int, now_s: float, is_request: bool = True
    ) -> Turn:
        """Tells the forecast that a request has arrived. `end` must follow, even if it never runs.

        `start` is the position from which the next prompt may differ, and `is_request` is false for
        background work.
        """
        self.forecast.now_s = now_s
        rewinds = self.forecast.rewinds.shares()
        turn = Turn(start, len(prompt), len(prompt), Habit(), rewinds, is_request)
        if node := self._last_known_node(prompt, salt):
            if earlier := self.forecast.begin(turn, node):
                self.policy.revise(earlier, [])
            path = path_to(node)
            turn.forks = {each.end: each.fork for each in path[:-1] if each.fork}
            self._assign(turn, path)
        return turn

    def end(self, turn: Turn, ids: Ids, salt: str | None, ending: Ending, now_s: float) -> None:
        """Tells the forecast that the request is over, having computed `ids`."""
        self.forecast.now_s = now_s
        node = self._last_known_node(ids, salt)
        turn.end = node.end if node else 0
        turn.start = min(turn.start, turn.end)
        turn.ending = ending
        self.forecast.end(turn)
        turn.forks.clear()
        self._assign(turn, [each for each in path_to(node) if each.turn is not turn])
        self.policy.revise(turn, [])

    def remember(self, turn: Turn, ids: Ids, salt: str | None) -> None:
        """Takes in a turn that ran elsewhere, as if its state had been evicted here."""
        node = self.tree.root(salt)
        while node.end < len(ids):
            node = self.tree.descend(node, ids, len(ids))
            self.tree.review(node)
        self._assign(turn, [each for each in path_to(node) if not each.pins])
        self.tree.review(node)
        self.tree.prune()

    def expect(self, ids: Ids, salt: str | None, return_in_s: float, now_s: float) -> None:
        """Notes when the client whose turn ended with these ids has said that it will be back."""
        last, known = self.tree.match(ids, salt)
        if last and last.turn and last.turn.end == known:
            last.turn.due_s = now_s + return_in_s, now_s + latest_s(return_in_s)
            self.policy.revise(last.turn, [])

    def hold_back(self, turn: Turn, longest_s: float) -> None:
        """Notes that the scheduler may keep this request waiting, so its state is needed later."""
        turn.held_s = longest_s
        self.policy.revise(turn, [])

    def lookup(self, ids: Ids, salt: str | None = None, limit: int | None = None) -> Match:
        """Finds the longest prefix, of at most `limit` ids, that every class of state can serve."""
        last, known = self.tree.match(ids, salt)
        resume, held = self.state.reach(last, known if limit is None else min(limit, known))
        return Match(last, resume, min(held, known), known)

    def acquire(self, match: Match, salt: str | None, turn: Turn) -> tuple[Lease, ResumeState]:
        """Locks the match up to its resume point, and returns the state to go on from."""
        lease, path = self._lock(match, match.resume, salt, turn)
        return lease, self.state.resume(path) if path else ResumeState()

    def acquire_full_kv(self, match: Match, position: int, salt: str | None, turn: Turn) -> Lease:
        """Locks only the full KV up to a position, for a caller that gets the rest elsewhere."""
        return self._lock(match, position, salt, turn)[0]

    def commit(
        self,
        lease: Lease,
        ids: Ids,
        checkpoints: Offers,
        source: object = None,
        window_start: int = 0,
    ) -> None:
        """Caches the state of `ids`, which go on from the lease's position, and moves the lease.

        `source` must have each checkpoint's recurrent state and window tail, and all window KV
        from `window_start` or the lease's position on, whichever is later.
        """
        start = lease.position
        for position, rank in sorted(checkpoints.items()):
            if not (position and self.policy.wants(lease.turn, position, rank)):
                continue
            self._advance(lease, ids, position, source, window_start)
            self._add_checkpoint(lease.node, rank, source)
            if rank == Rank.FORK and not lease.node.fork:
                self.forecast.note_fork(lease.node)
        self._advance(lease, ids, len(ids), source, window_start)
        node = lease.node
        while node.parent and node.start >= start:
            parent = node.parent
            self.tree.fuse(node)
            node = parent if node.parent is parent else node

    def release(self, lease: Lease) -> None:
        """Unlocks the lease's path. Its state stays cached until it is evicted."""
        path = path_to(lease.node)
        self._pin([lease.root, *path], -1)
        for node, above in zip(path[1:], map(self.state.nodes.get, path), strict=False):
            if not (above and above.checkpoint):
                self.tree.fuse(node)
        add_shortcuts([node for node in path if node.parent])
        self.tree.prune()

    def checkpoints(self, ids: Ids, salt: str | None, after: int = 0) -> list[Checkpoint]:
        """The checkpoints along the ids and past a position, from the last back."""
        last, known = self.tree.match(ids, salt)
        nodes = takewhile(lambda node: node.end > after, ancestry(last))
        states = (self.state.nodes.get(node) for node in nodes if node.end <= known)
        return [state.checkpoint for state in states if state and state.checkpoint]

    def mark(self, ids: Ids, salt: str | None) -> None:
        """Puts a checkpoint at the end of the ids, if the model's checkpoints need no state."""
        node = None if self.layout.has_checkpoints else self._last_known_node(ids, salt)
        if node and self.state.holds(node) and not self.state.nodes[node].checkpoint:
            self.state.add_checkpoint(node, Rank.END, None)

    def make_room(self, need_bytes: Callable[[], int], below: float = math.inf) -> bool:
        """Evicts until `need_bytes()`, which eviction may change, are free.

        Returns False if all that is left is locked, or is worth more than `below`.
        """
        while (short_bytes := need_bytes() - self.store.free_bytes) > 0:
            if not self.state.evict(self.tree, short_bytes, below, may_spill=below == math.inf):
                return False
            self.tree.prune()
        return True

    def drop(self, ids: Ids, salt: str | None = None) -> None:
        """Evicts every prompt that begins as `ids` does. No lease may be open."""
        for top in path_to(self.tree.match(ids, salt)[0])[:1]:
            self.state.drop_below(self.tree, top)
        self.tree.prune()

    def clear(self) -> None:
        """Evicts and forgets everything. No lease may be open."""
        while self.state.evict(self.tree, 1 << 62):
            pass
        self.tree.prune(everything=True)

    def _last_known_node(self, ids: Ids, salt: str | None) -> Node | None:
        """The node that ends where the ids depart from the tree. A node is split if need be."""
        last, known = self.tree.match(ids, salt)
        return self.tree.cut(last, known) if last and known else None

    def _assign(self, turn: Turn, nodes: list[Node]) -> None:
        """Makes `turn` the last one to have run through those nodes."""
        for node in nodes:
            node.turn = turn
        states = filter(None, map(self.state.nodes.get, nodes))
        if checkpoints := [each.checkpoint for each in states if each.checkpoint]:
            self.policy.revise(turn, checkpoints)

    def _lock(
        self, match: Match, position: int, salt: str | None, turn: Turn
    ) -> tuple[Lease, list[Node]]:
        root = self.tree.root(salt)
        path = path_to(match.last)
        while path and path[-1].start >= position:
            path.pop()
        if path:
            path[-1] = self.tree.cut(path[-1], position)
        self._pin([root, *path], +1)
        if turn.is_request and position < match.known and self.layout.has_checkpoints:
            passed = takewhile(lambda node: node.end >= position, ancestry(match.last))
            self.forecast.fall_back(passed, match.known)
        return Lease(path[-1] if path else root, root, turn), path

    def _pin(self, path: list[Node], change: int) -> None:
        """Adds `change`, which is 1 or -1, to the pins of consecutive nodes, from the top down."""
        for node in path:
            node.pins += change
        # No node has more pins than its parent, so those that were or are now unpinned come last.
        changed = path[bisect_left(path, True, key=lambda node: node.pins <= (change > 0)) :]
        if not changed:
            return
        self.pinned_ids += change * (changed[-1].end - changed[0].start)
        # A pin means nothing to a node that has cached children, since it cannot be evicted anyway.
        states = self.state.nodes
        ends = takewhile(lambda node: not (node in states and states[node].children), changed[::-1])
        for node in dict.fromkeys([*ends, changed[0]]):
            self.tree.review(node)
            self.state.review(node)

    def _advance(self, lease: Lease, ids: Ids, end: int, source: object, window_start: int) -> None:
        """Moves the lease to `end`, and caches the KV on the way."""
        while lease.position < end:
            has_window = lease.position >= window_start
            limit = end if has_window else min(end, window_start)
            node = lease.node = self.tree.descend(lease.node, ids, limit)
            self._pin([node], +1)
            if node.turn is not lease.turn:
                self._assign(lease.turn, [node])
            if self._keep_full_kv(node, source) and self.layout.window and has_window:
                # Window KV outside a checkpoint's tail evicts nothing.
                cost_bytes = self.store.cost_bytes(StateClass.WINDOW, node.end - node.start)
                if cost_bytes <= self.store.free_bytes:
                    self.state.keep_window(node, source)

    def _keep_full_kv(self, node: Node, source: object) -> bool:
        """Caches the full KV of the node, and of any ancestors that lack it, if there is room."""
        state = self.state
        if state.holds(node):
            state.keep_full(node, source)
            return True
        lacking = list(takewhile(lambda each: not state.holds(each), ancestry(node)))
        for each in reversed(lacking):
            cost_bytes = self.store.cost_bytes(StateClass.FULL, each.end - each.start)
            if not self.make_room(partial(int, cost_bytes)):
                return False
            state.keep_full(each, source)
        return True

    def _add_checkpoint(self, node: Node, rank: Rank, source: object) -> None:
        state = self.state
        if not state.holds(node):
            return
        own = state.nodes[node]
        start = self.layout.tail_start(node.end)
        tail = list(state.tail(node))
        if tail and tail[-1].start < start:
            self.tree.cut(tail[-1], start)

        def cost_bytes() -> int:
            """It is worked out again each time, because making room can evict from this tail."""
            ids = sum(each.end - each.start for each in tail if not state.nodes[each].window)
            recurrent = 0 if own.checkpoint else self.store.cost_bytes(StateClass.RECURRENT, 0)
            return recurrent + self.store.cost_bytes(StateClass.WINDOW, ids)

        if not self.make_room(cost_bytes):
            return
        for each in tail:
            if not state.nodes[each].window:
                state.keep_window(each, source)
        state.add_checkpoint(node, rank, source)
