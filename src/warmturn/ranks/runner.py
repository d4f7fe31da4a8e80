"""The kernels of all ranks as one runner. Each step is sent to the workers, and then run here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from warmturn.kernels.step import (
    PAGE_TOKENS,
    Chunk,
    Floats,
    Logits,
    PageTables,
    RowSampling,
    Samples,
)
from warmturn.ranks.processes import Workers
from warmturn.ranks.rank import Rank


class ShardedRunner:
    """A `KernelRunner`. Every rank ends a step with all of its logits and hidden states."""

    def __init__(self, rank: Rank, workers: Workers):
        self._rank = rank
        self._workers = workers

    def run(self, chunks: list[Chunk]) -> Logits:
        logits: Logits = self._step("run", chunks)
        return logits

    def flush(self, chunk: Chunk) -> None:
        self._workers.send(("flush", (_trimmed(chunk),)))
        self._rank.flush(chunk)

    def hidden(self) -> Floats:
        hidden: Floats = self._rank.kernels.hidden()
        return hidden

    def close(self) -> None:
        self._rank.kernels.close()

    def _step(self, name: str, chunks: list[Chunk], *more: object) -> Any:
        self._workers.send((name, (list(map(_trimmed, chunks)), *more)))
        with self._workers.naming_failures():
            return getattr(self._rank, name)(chunks, *more)


class AsyncShardedRunner(ShardedRunner):
    """An `AsyncRunner`, for kernels that sample on their device."""

    def __init__(self, rank: Rank, workers: Workers):
        super().__init__(rank, workers)
        self.vocab_size: int = rank.kernels.vocab_size

    def submit(self, chunks: list[Chunk], rows: Sequence[RowSampling]) -> Callable[[], Samples]:
        samples: Callable[[], Samples] = self._step("submit", chunks, rows)

        def checked() -> Samples:
            with self._workers.naming_failures():
                return samples()

        return checked

    def run_eagerly(self, chunks: list[Chunk]) -> Logits:
        logits: Logits = self._step("run_without_graphs", chunks)
        return logits

    def logits(self, output: int) -> Floats:
        row: Floats = self._rank.kernels.logits(output)
        return row


def _trimmed(chunk: Chunk) -> Chunk:
    """Its page tables have room for its longest reply, which need not be sent."""
    pages = chunk.end // PAGE_TOKENS + 1
    tables = chunk.tables
    return replace(
        chunk, tables=PageTables(tables.full[:pages], tables.window[:pages], tables.recurrent)
    )
