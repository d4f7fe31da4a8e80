"""Drafts with a smaller model or an MTP head, whose state is cached like the model's own.

The drafter has its own `CacheManager` and `OffloadManager`. Each admitted sequence has a twin there
with the same tokens. The twin resumes where its sequence does if it can, takes the same
checkpoints, and is never ahead.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending
from warmturn.cache.layout import StateClass
from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.model_runner import ModelRunner
from warmturn.engine.sampler import token_set
from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Allocation, Priority, Sequence
from warmturn.engine.speculation.proposer import Proposer
from warmturn.kernels.step import (
    PAGE_TOKENS,
    AsyncRunner,
    Chunk,
    Floats,
    Ints,
    KernelRunner,
    RowSampling,
)
from warmturn.offload.load import LoadState
from warmturn.offload.manager import OffloadManager


@dataclass(frozen=True)
class Drafter:
    """A draft model or an MTP head, ready to run."""

    cache: CacheManager
    offload: OffloadManager
    kernels: KernelRunner
    vocab_size: int
    hidden_width: int  # An MTP head takes the model's hidden states. For a draft model this is 0.


@dataclass(eq=False)
class _Twin:
    """A sequence in the drafter's cache, for as long as its target keeps one allocation."""

    sequence: Sequence
    target: Sequence
    target_allocation: Allocation
    is_ready: bool = False  # It has been admitted, and any load is complete.
    hidden: dict[int, Floats] = field(default_factory=dict)  # By the position that each predicted.

    @property
    def lag(self) -> int:
        """How many tokens its target is ahead."""
        target = self.target_allocation
        return 0 if target.is_loading else max(0, target.state.position - self.sequence.computed)


class DraftModelProposer(Proposer):
    """Keeps the drafter's state in step with the model's, and drafts greedily from it."""

    def __init__(
        self,
        drafter: Drafter,
        model: ModelRunner,
        vocab_size: int,
        step_tokens: int,
        counters: Counter[str],
    ):
        self._drafter = drafter
        self._cache = drafter.cache
        self._offload = drafter.offload
        self._model = model
        self._vocab_size = vocab_size
        self._step_tokens = step_tokens
        self._counters = counters
        self._twins: dict[Sequence, _Twin] = {}
        self._unknown_hidden = np.zeros(drafter.hidden_width, np.float32)
        self._device = drafter.kernels if isinstance(drafter.kernels, AsyncRunner) else None
        self._greedy = RowSampling()
        if drafter.vocab_size > vocab_size:
            shared_ids = np.arange(vocab_size, dtype=np.int32)
            self._greedy.allowed = token_set(shared_ids, drafter.vocab_size)

    def attach(self, admitted: Iterable[Sequence], now_s: float) -> None:
        """Gives each new sequence a twin, and blocks it while the twin's state is being loaded.

        A twin that finds no room tries again at each step, and its sequence goes on without it.
        """
        self._offload.poll()
        self._cache.finish_loads()
        for target, twin in list(self._twins.items()):
            if target.allocation is not twin.target_allocation:  # It was pre-empted or paused.
                self._end(target, None, now_s, offloads=target.priority is Priority.REQUEST)
        for target in admitted:
            allocation = target.allocation
            assert allocation
            if target.priority is Priority.AUDIT or target.is_blending:
                continue
            if target not in self._twins:
                own = target.for_drafter()
                own.logits_from = allocation.resumed_at
                self._twins[target] = _Twin(own, target, allocation)
                self._cache.begin(own, now_s)
                allocation.awaits_drafter = True
            if not (twin := self._twins[target]).is_ready:
                allocation.awaits_drafter &= self._resume(twin)

    def propose(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A twin whose sequence wants no draft catches up only once it is a page behind."""
        wanted = {self._twins[s]: length for s, length in lengths.items() if s in self._twins}
        due = [twin for twin, length in wanted.items() if length or twin.lag >= PAGE_TOKENS]
        chunks, guesses = self._catch_up(due, wanted)
        drafts: dict[_Twin, list[int]] = {}
        while guesses:
            asked = [each for each in chunks.items() if each[1].outputs]
            chunks = {}
            hidden = None
            for row, (twin, last) in enumerate(asked):
                drafts.setdefault(twin, []).append(guesses[row])
                if len(drafts[twin]) < wanted[twin]:
                    chunk = Chunk(np.array([guesses[row]], np.int32), last.end, 1, last.tables, {})
                    if self._drafter.hidden_width:
                        hidden = self._drafter.kernels.hidden() if hidden is None else hidden
                        chunk.given = hidden[row : row + 1].copy()
                    chunks[twin] = chunk
            guesses = self._run(chunks, Counter())
        return {twin.target: tokens for twin, tokens in drafts.items()}

    def follow(self, batch: Batch, can_wait: Collection[Sequence]) -> None:
        if self._drafter.hidden_width:
            hidden = self._model.hidden_states()
            end = 0
            for target, chunk in batch:
                start = end
                end += len(chunk.tokens)
                if (twin := self._twins.get(target)) and not chunk.replays:
                    twin.hidden.update(enumerate(hidden[start:end].copy(), chunk.position + 1))
        due = [self._twins[s] for s, _ in batch if s in self._twins and s not in can_wait]
        if due:  # It takes two steps, so that a twin that is behind gains on its sequence.
            self._catch_up(due, {})
            self._catch_up(due, {})

    def remove(self, sequence: Sequence, ending: Ending | None, now_s: float) -> None:
        self._end(sequence, ending, now_s, offloads=True)

    def _end(self, target: Sequence, ending: Ending | None, now_s: float, offloads: bool) -> None:
        if twin := self._twins.get(target):
            self._catch_up([twin], {})
            del self._twins[target]
            self._cache.end(twin.sequence, ending, now_s, offloads)

    def _resume(self, twin: _Twin) -> bool:
        """Admits the twin if it can. Returns whether it is waiting for a lower tier."""
        own = twin.sequence
        if not own.allocation:
            if own.load.state is LoadState.WAITING:
                return True
            for other in self._twins.values():
                if other.is_ready:
                    self._cache.commit(other.sequence)
            if not (plan := self._cache.match(own)):
                return True
            if not self._cache.admit(own, plan):
                return self._offload.hurry()
        if own.is_blocked:
            return True
        if reads := own.load.reads:
            self._count(twin, "draft_moved_bytes", reads.moved_bytes.total())
        own.logits_from = own.max_length
        twin.is_ready = True
        if self._drafter.hidden_width and own.computed:
            twin.hidden[own.computed] = self._read_hidden(own)
        return False

    def _catch_up(
        self, twins: list[_Twin], draft_lengths: dict[_Twin, int]
    ) -> tuple[dict[_Twin, Chunk], list[int]]:
        """Runs one step of the drafter, for the twins that are least behind first.

        A twin that catches up and wants a draft also runs its next token, for the first guess.
        """
        chunks: dict[_Twin, Chunk] = {}
        sure_counts: Counter[_Twin] = Counter()  # The tokens that the model has computed too.
        spare_tokens = self._step_tokens
        for twin in sorted((each for each in twins if each.is_ready), key=lambda each: each.lag):
            own = twin.sequence
            target = twin.target
            own.length = target.length
            own.offers |= dict.fromkeys(target.stop_points, Rank.MESSAGE) | target.offers
            count = min(twin.lag, spare_tokens)
            lookahead = draft_lengths.get(twin, 0) if count < spare_tokens else 0
            while count + lookahead and not self._cache.allocate(own, count + lookahead):
                count = count if lookahead else count // 2
                lookahead = 0
            if count + lookahead:
                chunks[twin] = self._chunk(twin, count, guesses=lookahead > 0)
                sure_counts[twin] = count
                spare_tokens -= len(chunks[twin].tokens)
        guesses = self._run(chunks, sure_counts)
        for twin, chunk in chunks.items():
            self._advance(twin, chunk, sure_counts[twin])
        return chunks, guesses

    def _chunk(self, twin: _Twin, count: int, guesses: bool) -> Chunk:
        chunk = self._cache.chunk(twin.sequence, count)
        chunk.outputs = int(guesses)
        tokens = twin.sequence.tokens[chunk.position : chunk.end + chunk.outputs]
        chunk.tokens = np.where(tokens < self._drafter.vocab_size, tokens, 0)
        if self._drafter.hidden_width:
            positions = range(chunk.position, chunk.end)
            chunk.given = np.stack([twin.hidden.get(at, self._unknown_hidden) for at in positions])
        return chunk

    def _run(self, chunks: dict[_Twin, Chunk], sure_counts: Counter[_Twin]) -> list[int]:
        if not chunks:
            return []
        for twin, chunk in chunks.items():
            self._cache.lend_ring(twin.sequence, chunk, twin.sequence.computed + sure_counts[twin])
        started_s = time.monotonic()
        guesses = self._guess(list(chunks.values()))
        # A head cannot recompute what it lacks, so that must never seem cheaper than a load.
        if not self._drafter.hidden_width:
            self._offload.note_prefill(sure_counts.total(), time.monotonic() - started_s)
        return guesses

    def _guess(self, chunks: list[Chunk]) -> list[int]:
        """Runs the chunks, and returns the likeliest of the model's tokens for each output. The
        drafter's vocabulary may be padded further."""
        if self._device:
            rows = [self._greedy] * sum(chunk.outputs for chunk in chunks)
            return list(self._device.submit(chunks, rows)().tokens.tolist())
        logits = self._drafter.kernels.run(chunks)
        size = self._vocab_size
        return [
            best if best < size else int(logits.values[row, :size].argmax())
            for row, best in enumerate(logits.best.tolist())
        ]

    def _advance(self, twin: _Twin, chunk: Chunk, count: int) -> None:
        start = chunk.position
        end = chunk.position + count
        if self._drafter.hidden_width:
            for position, page in (*chunk.snapshots.items(), (end, chunk.tables.recurrent)):
                self._write_hidden(twin, position, page[0])
            for position in range(start, end):
                twin.hidden.pop(position, None)
        self._cache.advance(twin.sequence, count)
        prefilled = min(end, twin.sequence.prompt_length) - start
        self._count(twin, "draft_prefill_tokens", max(0, prefilled))

    def _count(self, twin: _Twin, counter: str, amount: int) -> None:
        self._counters[counter] += amount
        twin.target.draft_counts[counter] += amount

    # To resume at a position, a head needs the model's hidden state of the token before it. That
    # is kept as the head's recurrent state, so it is checkpointed and offloaded like any other.

    def _read_hidden(self, own: Sequence) -> Floats:
        assert own.allocation
        codec = self._offload.codec
        address = own.keys.address(StateClass.RECURRENT, own.computed)
        payload = codec.memory.buffer(codec.payload_bytes(address))
        codec.memory.read(own.allocation.state.page(address), address, payload)
        return payload.view(np.float32)[: self._drafter.hidden_width].copy()

    def _write_hidden(self, twin: _Twin, position: int, page: Ints) -> None:
        codec = self._offload.codec
        address = twin.sequence.keys.address(StateClass.RECURRENT, position)
        payload = np.zeros(codec.payload_bytes(address) // 4, np.float32)
        payload[: self._drafter.hidden_width] = twin.hidden.get(position, self._unknown_hidden)
        codec.memory.write(page, address, payload.view(np.uint8))
