"""Keeps a drafter's state in step with the model's, and drafts from it.

Each running sequence has a shadow: the same tokens, in the drafter's own pool and tiers. It resumes
where its sequence does if it can, takes the same checkpoints, and is never ahead.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.cache.layout import StateClass
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sequence import Allocation, Sequence
from warmturn.kernels.step import PAGE_TOKENS, Chunk, Floats, Ints, KernelRunner

RECURRENT = StateClass.RECURRENT


@dataclass(frozen=True)
class Drafter:
    residency: CacheManager
    runner: KernelRunner
    vocab_size: int
    given_width: int  # of the model's hidden state, if it is a head that takes that


@dataclass(eq=False)
class _Shadow:
    of: Sequence
    during: Allocation
    own: Sequence
    given: dict[int, Floats] = field(default_factory=dict)  # by the position that each foretold
    is_ready: bool = False

    @property
    def lag(self) -> int:
        return 0 if self.during.load else max(0, self.during.state.position - self.own.computed)


class Shadows:
    def __init__(
        self,
        drafter: Drafter,
        model: KernelRunner,
        vocab_size: int,
        most_rows: int,
        count: Callable[[Sequence, str, int], None],
    ):
        """`count` hears of draft_prefill_tokens and draft_moved_bytes."""
        self._drafter, self._residency, self._model = drafter, drafter.residency, model
        self._vocab_size, self._most_rows, self._count = vocab_size, most_rows, count
        self._shadows: dict[Sequence, _Shadow] = {}
        self._unknown = np.zeros(drafter.given_width, np.float32)

    def escort(self, running: Iterable[Sequence], now_s: float) -> None:
        """Holds each sequence until its shadow has been loaded. One that finds no room tries again
        at each step, and its sequence goes on meanwhile."""
        self._residency.lower.poll()
        for sequence in [
            s for s, shadow in self._shadows.items() if s.running is not shadow.during
        ]:
            self.end(sequence, None, now_s)
        for sequence in running:
            assert sequence.running
            if sequence not in self._shadows:
                own = sequence.twin()
                own.outputs_from, sequence.running.is_held = sequence.running.resumed_at, True
                self._shadows[sequence] = _Shadow(sequence, sequence.running, own)
                self._residency.begin(own, now_s)
            if not (shadow := self._shadows[sequence]).is_ready:
                sequence.running.is_held &= self._must_wait(shadow)

    def follow(self, ran: list[tuple[Sequence, Chunk]], later: Collection[Sequence] = ()) -> None:
        """Call when the model has run those chunks and advanced. Some can be followed `later`."""
        if self._drafter.given_width:
            hidden, end = self._model.hidden(), 0
            for sequence, chunk in ran:
                start, end, shadow = end, end + len(chunk.tokens), self._shadows[sequence]
                if not chunk.replays:
                    shadow.given.update(enumerate(hidden[start:end].copy(), chunk.position + 1))
        due = [self._shadows[sequence] for sequence, _ in ran if sequence not in later]
        for _ in range(2 * bool(due)):  # so that one that is behind gains on its sequence
            self._catch_up(due, {})

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Takes all that are about to decode. One that wants no draft is followed page by page."""
        wanted = {self._shadows[sequence]: length for sequence, length in lengths.items()}
        due = [shadow for shadow, length in wanted.items() if length or shadow.lag >= PAGE_TOKENS]
        chunks, logits = self._catch_up(due, wanted)
        drafts: dict[_Shadow, list[int]] = {}
        while guesses := list(self._guesses(chunks, logits)):
            chunks = {}
            for shadow, last, token_id, hidden in guesses:
                drafts.setdefault(shadow, []).append(token_id)
                if len(drafts[shadow]) < wanted[shadow]:
                    tables = last.full, last.window, last.recurrent
                    chunks[shadow] = Chunk(np.array([token_id], np.int32), last.end, 1, *tables, {})
                    chunks[shadow].given = hidden
            logits = self._run(chunks, Counter())
        return {shadow.of: tokens for shadow, tokens in drafts.items()}

    def end(
        self, sequence: Sequence, ending: Ending | None, now_s: float, offloads: bool = True
    ) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._catch_up([shadow], {})
            self._residency.end(shadow.own, ending, now_s, offloads)

    def _must_wait(self, shadow: _Shadow) -> bool:
        residency, fetcher, own = self._residency, self._residency.lower.fetcher, shadow.own
        if not own.running:
            if fetcher.is_waiting(own):
                return True
            for other in self._shadows.values():
                if other.is_ready:
                    residency.publish(other.own)
            if not (plan := fetcher.plan(own, residency.lookup(own))):
                return True
            if not residency.admit(own, plan):
                return residency.lower.hurry()
        assert own.running
        if load := own.running.load:
            if not residency.land(own):
                residency.release(own)
            if not own.running or own.running.load:
                return True
            self._count(shadow.of, "draft_moved_bytes", sum(load.moved_bytes.values()))
        own.outputs_from, shadow.is_ready = own.max_length, True
        if self._drafter.given_width and own.computed:
            shadow.given[own.computed] = self._read_hidden(own)
        return False

    def _catch_up(
        self, shadows: list[_Shadow], lengths: dict[_Shadow, int]
    ) -> tuple[dict[_Shadow, Chunk], Floats | None]:
        """One step, nearest first. One that gets there and wants a draft runs its next token."""
        chunks: dict[_Shadow, Chunk] = {}
        sure: Counter[_Shadow] = Counter()
        rows = self._most_rows
        for shadow in sorted((each for each in shadows if each.is_ready), key=lambda s: s.lag):
            own, count = shadow.own, min(shadow.lag, rows)
            own.length = shadow.of.length
            own.offers |= dict.fromkeys(shadow.of.stop_points, Rank.MESSAGE) | shadow.of.offers
            length = lengths.get(shadow, 0) if count < rows else 0
            while count + length and not self._residency.reserve(own, count + length):
                count, length = count if length else count // 2, 0
            if not count + length:
                continue
            chunk = chunks[shadow] = self._residency.chunk(own, count)
            chunk.outputs, sure[shadow] = min(1, length), count
            tokens = own.tokens[chunk.position : chunk.end + chunk.outputs]
            chunk.tokens = np.where(tokens < self._drafter.vocab_size, tokens, 0)
            if self._drafter.given_width:
                at = range(chunk.position, chunk.end)
                chunk.given = np.stack([shadow.given.get(each, self._unknown) for each in at])
            rows -= len(tokens)
        logits = self._run(chunks, sure)
        for shadow, chunk in chunks.items():
            start, end = chunk.position, chunk.position + sure[shadow]
            if self._drafter.given_width:
                for position, page in (*chunk.snapshots.items(), (end, chunk.recurrent)):
                    self._write_hidden(shadow, position, page[0])
                for position in range(start, end):
                    shadow.given.pop(position, None)
            self._residency.advance(shadow.own, end - start)
            if (prefilled := min(end, shadow.own.prompt_length) - start) > 0:
                self._count(shadow.of, "draft_prefill_tokens", prefilled)
        return chunks, logits

    def _run(self, chunks: dict[_Shadow, Chunk], sure: Counter[_Shadow]) -> Floats | None:
        if not chunks:
            return None
        for shadow, chunk in chunks.items():
            if (rings := self._residency.rings) and shadow.own.running:
                rings.lend(shadow.own.running, chunk, shadow.own.computed + sure[shadow])
        # A head cannot recompute what it lacks, so that must never seem cheaper than to load it.
        is_timed = not self._drafter.given_width
        with self._residency.lower.timing(sure.total()) if is_timed else nullcontext():
            return self._drafter.runner.run(list(chunks.values()))[0]

    def _guesses(
        self, chunks: dict[_Shadow, Chunk], logits: Floats | None
    ) -> Iterator[tuple[_Shadow, Chunk, int, Floats | None]]:
        asking = [(shadow, chunk) for shadow, chunk in chunks.items() if chunk.outputs]
        for row, (shadow, chunk) in enumerate(asking):
            assert logits is not None
            runner, is_head = self._drafter.runner, self._drafter.given_width
            hidden = runner.hidden()[row : row + 1].copy() if is_head else None
            yield shadow, chunk, int(logits[row, : self._vocab_size].argmax()), hidden

    def _read_hidden(self, own: Sequence) -> Floats:
        assert own.running
        codec, address = self._residency.lower.codec, own.line.address(RECURRENT, own.computed)
        payload = codec.memory.buffer(codec.payload_bytes(address))
        codec.memory.read(own.running.state.page(address), address, payload)
        return payload.view(np.float32)[: self._drafter.given_width].copy()

    def _write_hidden(self, shadow: _Shadow, position: int, page: Ints) -> None:
        codec, address = self._residency.lower.codec, shadow.own.line.address(RECURRENT, position)
        payload = np.zeros(codec.payload_bytes(address) // 4, np.float32)
        payload[: self._drafter.given_width] = shadow.given.get(position, self._unknown)
        codec.memory.write(page, address, payload.view(np.uint8))
