"""Keeps a device busy while Python works, by submitting the next step of decoding early.

That step's tokens are not known yet, so it names them by the rows that are being sampled. Each is
like a draft of one token: its KV lies past the sequence's end, and its recurrent update is only in
the ring. The scheduler knows nothing of it, and makes the next batch as usual. A chunk of that
batch that has been submitted already is not computed again. Any other row is simply dropped, as
when its sequence has stopped, been cancelled or been pre-empted.

The only side effect is that a new page is allocated one step early. In a full cache that can evict
a page needlessly, if the reply then ends. It never pre-empts.
"""

from collections.abc import Callable

import numpy as np

from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.model_runner import ModelRunner, RunnerOutput, SamplingInput
from warmturn.engine.scheduler import Batch, Scheduler
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import Chunk


class RunAhead:
    """Each step calls `claim`, submits the rest of its batch, advances, and calls `collect`.

    `input_ahead` says how a sequence samples the token after its next, or None if that depends on
    the next.
    """

    def __init__(
        self,
        runner: ModelRunner,
        cache: CacheManager,
        scheduler: Scheduler,
        input_ahead: Callable[[Sequence], SamplingInput | None],
    ):
        self._runner = runner
        self._cache = cache
        self._scheduler = scheduler
        self._input_ahead = input_ahead
        self._in_flight: dict[Sequence, tuple[int, Chunk]] = {}  # Each with its row.
        # Of the present batch:
        self._only_decodes = False
        self._done: dict[Sequence, RunnerOutput] = {}  # These have been collected already.
        self._rows: dict[Sequence, int] = {}  # The others, in the step that was last submitted.

    def claim(self, batch: Batch) -> Batch:
        """Returns the part of a batch that has yet to be submitted."""
        in_flight = self._in_flight
        self._in_flight = {}
        self._only_decodes = all(sequence.is_decoding for sequence, _ in batch)
        self._done = {}
        self._rows = {}
        rest = []
        for sequence, chunk in batch:
            row, early = in_flight.get(sequence, (0, None))
            if early and _is_same(early, chunk):
                self._rows[sequence] = row
            else:
                rest.append((sequence, chunk))
        if rest:
            if in_flight:  # It is waited for now, so that the rest can be timed.
                outputs = self._runner.collect()
                self._done = {sequence: outputs[row] for sequence, row in self._rows.items()}
            self._rows = {sequence: row for row, (sequence, _) in enumerate(rest)}
        return rest

    def collect(self, batch: Batch) -> list[RunnerOutput]:
        """Submits the next step if it can, and then returns an output for each chunk."""
        if self._only_decodes and not self._done:
            self._submit_next()
        outputs = self._runner.collect()
        return [self._done.get(s) or outputs[self._rows[s]] for s, _ in batch]

    def _submit_next(self) -> None:
        """Submits the next token of every sequence that continues, or of none, since any left out
        would cost an extra step. So would a waiting request that replaces one that is ending."""
        going_on = [each for each in self._rows if each.length + 1 < each.max_length]
        if not going_on or (self._scheduler.waiting and len(going_on) < len(self._rows)):
            return
        inputs = [given for given in map(self._input_ahead, going_on) if given]
        if len(inputs) < len(going_on) or not all(map(self._cache.allocate_ahead, going_on)):
            return
        placeholders = np.array([[-1 - self._rows[each]] for each in going_on], np.int32)
        for row, (sequence, tokens) in enumerate(zip(going_on, placeholders, strict=True)):
            assert sequence.allocation
            chunk = Chunk(tokens, sequence.computed, 1, sequence.allocation.state.page_tables, {})
            self._cache.lend_ring(sequence, chunk, verified_end=chunk.position)
            self._in_flight[sequence] = row, chunk
        self._runner.submit([chunk for _, chunk in self._in_flight.values()], inputs)


def _is_same(early: Chunk, chunk: Chunk) -> bool:
    """A sequence that has been pre-empted meanwhile has other tables."""
    return early.tables is chunk.tables and early.position == chunk.position and not chunk.snapshots
