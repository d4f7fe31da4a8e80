"""Checks at start-up that a token's logits are the same on this device however it is computed.

It runs the model's own kernels, in a pool that holds nothing yet. Only the prompt's last logits are
compared, since they depend on all the state before them.
"""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from warmturn.errors import DeviceError
from warmturn.kernels.backend import KernelBackend
from warmturn.kernels.step import (
    PAGE_TOKENS,
    AsyncRunner,
    Capacity,
    Chunk,
    Floats,
    Ints,
    KernelRunner,
    Logits,
    PageTables,
    Ring,
    RowSampling,
)
from warmturn.pool.pages import PageCopier

log = logging.getLogger(__name__)

_SUFFIX_TOKENS = 7  # The tokens that the hit computes, and that the batch's other sequence has.


def run_self_test(
    backend: KernelBackend,
    runner: KernelRunner,
    memory: PageCopier,
    blocks: int,
    capacity: Capacity,
    vocab_size: int,
) -> None:
    """Raises `DeviceError` unless every case equals a lone cold run, bit for bit."""
    # With more than half of the most rows, the cold run takes the largest graph and tiles.
    wanted = max(backend.self_test_tokens, capacity.rows // 2 + 1)
    lengths = range(1, min(wanted, capacity.context) + 1)
    length = bisect_right(lengths, blocks, key=lambda each: _blocks_for(each, capacity))
    if length <= _SUFFIX_TOKENS:
        log.warning("Self-test: not run, because --device-cache or --max-model-len is too small")
        return
    began_s = time.monotonic()
    tokens = np.random.default_rng(0).integers(vocab_size, size=length, dtype=np.int32)
    cases = _Cases(runner, memory, capacity, tokens)
    cold = cases.whole(partial(backend.run_without_graphs, runner))
    if not np.isfinite(cold).all():
        raise DeviceError("the self-test failed: the logits of a cold run are not finite")
    ways: dict[str, Callable[[], Floats]] = {
        "a graph replay": partial(cases.whole, runner.run),
        "a prefill in chunks": cases.in_chunks,
        "a hit": cases.hit,
        "a batch": cases.batch,
    }
    if capacity.rings:
        ways["a decode with a ring"] = cases.with_ring
    for name, case in ways.items():
        found = case()
        if found.tobytes() != cold.tobytes():
            raise DeviceError(
                f"the self-test failed: the logits of {name} differ from those of a lone cold run, "
                f"by up to {np.abs(found - cold).max():.3g}"
            )
    if not cases.samples_the_best():
        raise DeviceError(
            "the self-test failed: with a top_k of 1, the sampler chose another token"
        )
    log.info("Self-test: passed on %d tokens, in %.1f s", length, time.monotonic() - began_s)


def _shapes(length: int, capacity: Capacity) -> list[tuple[int, int]]:
    """Of the page tables of the prompt and of another sequence, and then of a snapshot."""
    full = capacity.full_blocks
    window = capacity.window_blocks
    state = (1, capacity.recurrent_blocks)
    pages = -(-length // PAGE_TOKENS)
    return [(pages, full), (pages, window), state, (1, full), (1, window), state, state]


def _blocks_for(length: int, capacity: Capacity) -> int:
    return sum(pages * width for pages, width in _shapes(length, capacity))


class _Cases:
    """Ways to compute one prompt. Each clears the state first, and returns the last logits."""

    def __init__(self, runner: KernelRunner, memory: PageCopier, capacity: Capacity, tokens: Ints):
        self._runner = runner
        self._memory = memory
        self._capacity = capacity
        self._tokens = tokens
        self._all_tables: list[Ints] = []
        start = 0
        for pages, width in _shapes(len(tokens), capacity):
            blocks = np.arange(start, start + pages * width, dtype=np.int32)
            self._all_tables.append(blocks.reshape(pages, width))
            start += len(blocks)
        self._tables = PageTables(*self._all_tables[:3])
        self._other_tables = PageTables(*self._all_tables[3:6])
        self._snapshot = self._all_tables[6]

    def whole(self, run: Callable[[list[Chunk]], Logits]) -> Floats:
        self._clear()
        return self._prefill(self._tokens, run=run)

    def in_chunks(self) -> Floats:
        """Each chunk is just over half of a power of two, so each takes another graph. The short
        ones come last, where attention has several spans to share out, and the last is a decode."""
        self._clear()
        length = len(self._tokens)
        sizes = [1, *((1 << power) + 1 for power in range(length.bit_length()))]
        return self._prefill(self._tokens, cuts=[length - tail for tail in accumulate(sizes)])

    def hit(self) -> Floats:
        """Resumes in the middle of a chunk of another prompt, which begins as this one does."""
        self._clear()
        position = len(self._tokens) - _SUFFIX_TOKENS
        earlier = np.concatenate([self._tokens[:position], self._tokens[:_SUFFIX_TOKENS]])
        self._prefill(earlier, snapshot_at=position)
        self._memory.copy(self._snapshot[0], self._tables.recurrent[0])
        return self._prefill(self._tokens, start=position)

    def batch(self) -> Floats:
        """Decodes the last token behind another sequence's prefill, if a step can hold two."""
        self._clear()
        position = len(self._tokens) - 1
        self._prefill(self._tokens[:position])
        chunks = [Chunk(self._tokens[position:], position, 1, self._tables, {})]
        if self._capacity.chunks > 1:
            other = self._tokens[-min(_SUFFIX_TOKENS, self._capacity.rows - 1) :]
            chunks.insert(0, Chunk(other, 0, 1, self._other_tables, {}))
        return np.array(self._runner.run(chunks).values[-1])

    def with_ring(self) -> Floats:
        """Decodes the last two tokens with the recurrent state lagging, as in running ahead."""
        self._clear()
        stored_at = len(self._tokens) - 2
        self._prefill(self._tokens[:stored_at])
        for position in (stored_at, stored_at + 1):
            token = self._tokens[position : position + 1]
            ring = Ring(0, stored_at, store_at=position)
            logits = self._runner.run([Chunk(token, position, 1, self._tables, {}, ring=ring)])
        return np.array(logits.values[-1])

    def samples_the_best(self) -> bool:
        """Whether a runner that samples on its device can find a largest logit."""
        runner = self._runner
        if not isinstance(runner, AsyncRunner):
            return True
        chunk = Chunk(self._tokens[:1], 0, 1, self._other_tables, {})
        samples = runner.submit([chunk], [RowSampling(temperature=1, top_k=1, uniform=0.5)])()
        logits = runner.logits(0)
        return samples.tokens[0] in np.flatnonzero(logits == logits.max())

    def _prefill(
        self,
        tokens: Ints,
        start: int = 0,
        cuts: Iterable[int] = (),
        snapshot_at: int = 0,
        run: Callable[[list[Chunk]], Logits] | None = None,
    ) -> Floats:
        """Computes the tokens from `start` on, in as few steps as `cuts` and the capacity allow."""
        length = len(tokens)
        edges = {*range(start, length, self._capacity.rows), *cuts, length}
        for first, end in pairwise(sorted(edge for edge in edges if edge >= start)):
            chunk = Chunk(tokens[first:end], first, 1, self._tables, {})
            if first < snapshot_at <= end and self._snapshot.size:
                chunk.snapshots[snapshot_at] = self._snapshot
            logits = (run or self._runner.run)([chunk])
        return np.array(logits.values[-1])

    def _clear(self) -> None:
        """Otherwise a case that fails to write some state would find that of the case before."""
        for table in self._all_tables:
            for page in table if table.size else ():
                self._memory.zero(page)
