"""Feeds a head's twins with the model's hidden states, which exist only during the model's step.

So a head cannot compute state that it lacks. It then keeps none and makes no drafts for that
sequence, and `rebuild.py` may later run the model again for it.

EAGLE-3 and MTP make a token's state from the hidden states of the token before, which a sequence
that resumes has not computed. A model with recurrent layers resumes only at checkpoints, so the
head keeps those hidden states in its own. Any other model *rereads* that one token: it runs the
token again, and leaves its cached KV as it is. A model with only full KV also rereads a few more
tokens, if those are all that the head lacks.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from warmturn.cache.ending import Ending
from warmturn.cache.layout import StateClass
from warmturn.cache.tree import common_prefix
from warmturn.engine.model_runner import ModelRunner
from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.draft_cache import DraftCache, Twin
from warmturn.engine.speculation.drafter import Drafter
from warmturn.engine.speculation.rebuild import HeadRebuilder
from warmturn.kernels.step import PAGE_TOKENS, Chunk, Floats, Ints

_MOST_LAG = 2 * PAGE_TOKENS  # Other twins' drafts may take all the rows until one is so far behind.


class HeadCache(DraftCache):
    """The twins of a head."""

    def __init__(
        self,
        drafter: Drafter,
        vocab_size: int,
        step_tokens: int,
        counters: Counter[str],
        model: ModelRunner,
        rebuilder: HeadRebuilder,
    ):
        head = drafter.head
        assert head
        assert head.program.given
        super().__init__(drafter, vocab_size, step_tokens, counters, head.draft_rows)
        self._head = head
        self._given_width = head.program.given.width
        self._model = model
        self._rebuilder = rebuilder
        # A twin that has no room may be this far behind. Past that, its rows would fill the memory.
        self._most_rows = 2 * (step_tokens + PAGE_TOKENS)

    def blank_rows(self, count: int) -> Floats:
        """What the head's program is given for tokens that the model has not computed."""
        return np.zeros((count, self._given_width), np.float32)

    def token_id(self, index: int) -> int:
        """The token that one of the head's logits stands for."""
        token_ids = self._head.token_ids
        return index if token_ids is None else int(token_ids[index])

    def attach(self, admitted: Iterable[Sequence], now_s: float) -> None:
        super().attach(admitted, now_s)
        for twin in self.twins.values():
            if twin.missing_from is not None:
                self._rebuilder.note_missing(twin, now_s)

    def can_draft(self, target: Sequence) -> bool:
        return super().can_draft(target) and self.twins[target].has_begun

    def schedule(self, lookaheads: dict[Twin, int]) -> dict[Twin, bool]:
        """A twin has no hidden states until its target's first step, which has its rereads."""
        return super().schedule({twin: n for twin, n in lookaheads.items() if twin.has_begun})

    def rereads(self, batch: Batch) -> Batch:
        shift = 0 if self._head.keeps_hidden else self._head.taps.shift
        chunks = []
        for target, chunk in batch:
            twin = self.twins.get(target)
            end = chunk.position
            if twin and twin.missing_from is None and end == twin.target_allocation.resumed_at:
                start = max(0, end - twin.gap_tokens - shift)
                twin.gap_tokens = 0
                if start < end:
                    reread = Chunk(target.slice(start, end), start, 0, chunk.tables, {})
                    chunks.append((target, replace(reread, replays=True, writes_window=False)))
        return chunks

    def follow(self, batch: Batch, can_wait: Collection[Sequence]) -> None:
        hidden = None
        end = 0
        for target, chunk in batch:
            start = end
            end += len(chunk.tokens)
            twin = self.twins.get(target)
            rebuilds_window = chunk.replays and chunk.writes_window  # Its rows are not yet right.
            if twin and twin.missing_from is None and not rebuilds_window:
                hidden = self._model.hidden_states() if hidden is None else hidden
                first = chunk.position + self._head.taps.shift
                twin.hidden.update(enumerate(hidden[start:end].copy(), first))
        near = {s for s in can_wait if s in self.twins and self.twins[s].lag < _MOST_LAG}
        super().follow(batch, near)
        for target, _ in batch:
            if (twin := self.twins.get(target)) and len(twin.hidden) > self._most_rows:
                self._give_up(twin)

    def end(self, target: Sequence, ending: Ending | None, now_s: float, offloads: bool) -> None:
        if twin := self.twins.get(target):  # The hidden states that it holds are about to be lost.
            self._catch_up_in_full(twin)
        super().end(target, ending, now_s, offloads)

    def chunk(self, twin: Twin, with_logits: bool = False) -> Chunk:
        chunk = super().chunk(twin, with_logits)
        chunk.given = self.blank_rows(len(chunk.tokens))
        # With a shift, position 0 has no hidden states. No other position attends to it.
        for position in range(max(chunk.position, self._head.taps.shift), chunk.end):
            row = twin.hidden[position]
            chunk.given[position - chunk.position, : len(row)] = row
        return chunk

    def _catch_up_in_full(self, twin: Twin) -> None:
        while self._catch_up([twin]):
            pass

    def _resume(self, twin: Twin) -> bool:
        """Its target may have resumed within a reply that another twin has yet to compute."""
        for other in self.twins.values():
            if other.is_ready and other.lag:
                shared = common_prefix(other.target.tokens, twin.target.tokens)
                if shared > other.sequence.computed:
                    self._catch_up_in_full(other)
        return super()._resume(twin)

    def _give_up(self, twin: Twin) -> None:
        """Caches what the twin has computed, and lets its sequence go on without it."""
        self._keep_hidden(twin)
        self._cache.free(twin.sequence)
        twin.missing_from = twin.sequence.computed
        twin.is_ready = False
        twin.hidden.clear()
        twin.target_allocation.awaits_drafter = False

    def _can_resume_at(self, twin: Twin, position: int) -> bool:
        gap_tokens = twin.target_allocation.resumed_at - position
        twin.gap_tokens = 0
        others = sum(each.gap_tokens for each in self.twins.values())
        if gap_tokens and (twin.has_begun or others + gap_tokens > self._head.most_gap_tokens):
            return False
        twin.gap_tokens = gap_tokens
        return True

    def _start(self, twin: Twin) -> None:
        super()._start(twin)
        if self._head.keeps_hidden and twin.sequence.computed:
            twin.hidden[twin.sequence.computed] = self._read_hidden(twin.sequence)

    def _note_prefill(self, tokens: int, took_s: float) -> None:
        """A head cannot recompute what it lacks, so that must never seem cheaper than a load."""

    def _advance(self, twin: Twin, chunk: Chunk) -> None:
        if self._head.keeps_hidden:
            for position, page in chunk.snapshots.items():
                self._write_hidden(twin, position, page[0])
        for position in range(chunk.position, twin.verified_end):
            twin.hidden.pop(position, None)
        super()._advance(twin, chunk)

    def _release(self, twin: Twin, ending: Ending | None, now_s: float, offloads: bool) -> None:
        self._keep_hidden(twin)
        super()._release(twin, ending, now_s, offloads)
        self._rebuilder.note_end(twin, is_final=offloads)

    # The hidden states in a checkpoint are the start of the head's recurrent state, so they are
    # cached and offloaded like any other.

    def _keep_hidden(self, twin: Twin) -> None:
        """Completes the twin's own recurrent state, which is about to become a checkpoint."""
        own = twin.sequence
        if self._head.keeps_hidden and own.allocation and own.computed > own.allocation.resumed_at:
            self._write_hidden(twin, own.computed, own.allocation.state.page_tables.recurrent[0])

    def _read_hidden(self, own: Sequence) -> Floats:
        assert own.allocation
        codec = self._offload.codec
        address = own.keys.address(StateClass.RECURRENT, own.computed)
        payload = codec.memory.buffer(codec.payload_bytes(address))
        codec.memory.read(own.allocation.state.page(address), address, payload)
        return payload.view(np.float32)[: self._head.tapped_width].copy()

    def _write_hidden(self, twin: Twin, position: int, page: Ints) -> None:
        codec = self._offload.codec
        address = twin.sequence.keys.address(StateClass.RECURRENT, position)
        payload = np.zeros(codec.payload_bytes(address) // 4, np.float32)
        payload[: self._head.tapped_width] = twin.hidden[position]
        codec.memory.write(page, address, payload.view(np.uint8))
