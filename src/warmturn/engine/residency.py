"""Moves sequences' state between the cache and the pool."""

from dataclasses import replace
from itertools import takewhile

from warmturn.cache.checkpoint import SPACING_TOKENS, Checkpoint, Rank, add_offer
from warmturn.cache.core import Cache, Match
from warmturn.cache.layout import StateClass
from warmturn.cache.policies import Policy
from warmturn.cache.policies.hinted import Hinted
from warmturn.cache.report import Report
from warmturn.cache.tier import Resume, Tier
from warmturn.cache.tree import Ids, ancestry, common_prefix
from warmturn.engine.sequence import Running, Sequence
from warmturn.kernels.step import PAGE_TOKENS, Chunk
from warmturn.storage.pool import Pool, RequestState

PROMISED_SHARE = 0.5  # of the pool, at most, is kept for conversations that said they will be back


class Residency:
    def __init__(self, pool: Pool, policy: Policy, caching: bool = True, exact: bool = True):
        """`exact` is whether the kernels make a hit bit-identical to a cold run."""
        self.pool, self.caching, self.exact = pool, caching, exact
        self._layout = pool.geometry.layout
        self.policy = Hinted(policy, int(pool.capacity_bytes * PROMISED_SHARE))
        self.device = Tier("device", self._layout, pool, self.policy)
        self.cache = Cache(self._layout, [self.device])

    def lookup(self, sequence: Sequence) -> Match:
        return self.cache.lookup(sequence.tokens, sequence.salt, limit=sequence.outputs_from)

    def admit(self, sequence: Sequence, match: Match) -> bool:
        """Resumes the sequence, if there is room for all its tokens beside those running."""
        report, forks = self._report(sequence, match), match.forks()
        lease, resume = (
            self.cache.acquire(match, sequence.salt) if self.caching else (None, Resume())
        )
        state = self.pool.open(resume, sequence.max_length)
        if not self._grow(state, sequence.length, resume.position + 1):
            self.pool.close(state)
            if lease:
                self.cache.release(lease)
            return False
        sequence.running, sequence.computed = Running(state, lease), resume.position
        if not sequence.furthest:
            sequence.report = report
        for position in forks:
            add_offer(sequence.offers, position, Rank.FORK)
        return True

    def can_share(self, leader: Sequence, position: int) -> bool:
        """Whether a request could resume at a position that the leader is about to pass."""
        rank = min(Rank.FORK, leader.offers.get(position, Rank.FORK))
        return self.caching and (
            not self._layout.recurrent_bytes or self.cache.wants(position, rank)
        )

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Makes room for the sequence's next tokens."""
        assert sequence.running
        state, end = sequence.running.state, sequence.computed + count
        if sequence.may_end_here and self._layout.recurrent_bytes:
            # The client never sees a stop string, so its next turn would depart here.
            sequence.running.due[sequence.computed] = Rank.MESSAGE
            self.publish(sequence)
            sequence.running.writable, sequence.may_end_here = 0, False
        if end <= sequence.running.writable:
            return True
        if not self._grow(state, end, end):
            return False
        sequence.running.writable = end + -end % PAGE_TOKENS
        return True

    def chunk(self, sequence: Sequence, count: int) -> Chunk:
        """The reserved tokens as input for the kernels, with the checkpoints that have room."""
        assert sequence.running
        state, start, end = sequence.running.state, sequence.computed, sequence.computed + count
        if self.caching and (self._layout.window or self._layout.recurrent_bytes):
            offers = {
                at: sequence.offers.get(at, Rank.SPACING)
                for at in range(start + 1, end + 1)
                if at in sequence.offers or at % SPACING_TOKENS == 0
            }
            for position, rank in sorted(offers.items(), key=lambda offer: offer[1]):
                if self.cache.wants(position, rank) and self._snapshot(state, position, rank):
                    sequence.running.due[position] = rank
        full, window, recurrent = (table.rows for table in state.tables.values())
        outputs = max(0, end - max(start, sequence.outputs_from))
        tokens = sequence.tokens[start:end]
        return Chunk(tokens, start, outputs, full, window, recurrent, state.snapshots)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Call when a chunk has run."""
        assert sequence.running
        sequence.computed = sequence.running.state.position = sequence.computed + count
        # While decoding it is enough to do this when a window page is left behind, or when
        # a page fills.
        behind = (
            self._layout.tail_start(sequence.computed) if self._layout.window else sequence.computed
        )
        if count > 1 or sequence.running.due or behind % PAGE_TOKENS == 0 < behind:
            self.publish(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Files what the sequence has computed, so that others can find it."""
        running = sequence.running
        assert running
        if running.lease and (running.due or running.lease.position < sequence.computed):
            tokens = sequence.tokens[: sequence.computed]
            self.cache.commit(running.lease, tokens, running.due, running.state)
            running.due.clear()
        self.pool.shed(running.state)

    def release(self, sequence: Sequence) -> None:
        """Frees the sequence's pages, and leaves a checkpoint where it got to."""
        running = sequence.running
        assert running
        running.due = {sequence.computed: Rank.END}
        self.publish(sequence)
        self.pool.close(running.state)
        if running.lease:
            self.cache.release(running.lease, min(sequence.turn_start, sequence.computed))
        sequence.running = None

    def checkpoints(self, ids: Ids, salt: str | None, after: int) -> list[Checkpoint]:
        """Those along the ids and past a position, from the last back."""
        last, known = self.cache.tree.match(ids, salt)
        nodes = takewhile(lambda node: node.end > after, ancestry(last))
        holdings = (self.device.held.get(node) for node in nodes if node.end <= known)
        return [holding.checkpoint for holding in holdings if holding and holding.checkpoint]

    def held_bytes(self, lines: list[Ids], checkpoints: int) -> int:
        """At most what that many checkpoints keep, on lines that branch from the first."""
        tokens = len(lines[0]) + sum(len(line) - common_prefix(line, lines[0]) for line in lines)
        size_bytes = self._layout.size_bytes
        window_tokens = min(tokens, checkpoints * (self._layout.window or 0))
        return (
            size_bytes(StateClass.FULL, tokens + PAGE_TOKENS * checkpoints)
            + size_bytes(StateClass.WINDOW, window_tokens + PAGE_TOKENS * checkpoints)
            + self._layout.recurrent_bytes * checkpoints
        )

    def _report(self, sequence: Sequence, match: Match) -> Report:
        report = match.report(sequence.length)
        if sequence.outputs_from < sequence.length - 1:  # no cache holds logits
            report = Report(
                {}, {"prompt_logprobs": match.held, "new": sequence.length - match.held}
            )
        return replace(report, exact=self.exact or not report.cached_tokens)

    def _grow(self, state: RequestState, full_end: int, window_end: int) -> bool:
        def need_bytes() -> int:
            return self.pool.need_bytes(state, full_end, window_end)

        # Evict only if that can be enough. A borrowed page needs no copy once the cache lets go.
        least_bytes = self.pool.need_bytes(state, full_end, window_end, copies=False)
        if least_bytes > self.pool.capacity_bytes - self.pool.pinned_bytes:
            return False
        if not self.cache.make_room(self.device, need_bytes):
            return False
        self.pool.grow(state, full_end, window_end)
        return True

    def _snapshot(self, state: RequestState, position: int, rank: Rank) -> bool:
        size_bytes = self.pool.geometry.width(StateClass.RECURRENT) * self.pool.geometry.block_bytes
        if size_bytes > self.pool.capacity_bytes - self.pool.pinned_bytes:
            return False
        if not self.cache.make_room(self.device, lambda: size_bytes, rank):
            return False
        if size_bytes:
            self.pool.add_snapshot(state, position)
        return True
