"""The ops at which ranks exchange values. `collectives.py` runs them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from warmturn.kernels.ops import Exchange


@dataclass(frozen=True, eq=False)
class Gather(Exchange):
    """Gives all ranks some columns of x. For each rank, `runs` lists those that it sends."""

    runs: tuple[tuple[range, ...], ...]

    @cached_property
    def width(self) -> int:
        """The columns in each rank's message, which are padded to the widest."""
        return max(sum(map(len, runs)) for runs in self.runs)

    @cached_property
    def places(self) -> list[list[tuple[slice, slice]]]:
        """Each run's columns in x, and in a message that has its rank's runs end to end."""
        return [
            [
                (slice(run.start, run.stop), slice(end - len(run), end))
                for run, end in zip(runs, accumulate(map(len, runs)), strict=True)
            ]
            for runs in self.runs
        ]

    @cached_property
    def even_places(self) -> list[tuple[slice, slice]]:
        """If ranks have equal runs side by side, as is usual: the columns of each such row of runs,
        and their place in every message. One copy then unpacks all ranks' runs."""
        first = self.runs[0]
        for rank, runs in enumerate(self.runs):
            if list(runs) != [
                range(r.start + rank * len(r), r.stop + rank * len(r)) for r in first
            ]:
                return []
        return [
            (slice(run.start, run.start + len(self.runs) * len(run)), place)
            for run, (_, place) in zip(first, self.places[0], strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Merge(Exchange):
    """Gives all ranks each row of x from the rank that has it. The others have zeros there."""


@dataclass(frozen=True, eq=False)
class Broadcast(Exchange):
    """Begins to send one layer's KV, for all the sequences of the step, from its owner.

    It has `size_bytes` of each page, which on this rank begin `offset` bytes in. That is None if
    this rank does not read it. `window` is 0 for full KV.
    """

    owner: int
    window: int
    offset: int | None
    size_bytes: int


@dataclass(frozen=True, eq=False)
class Receive(Exchange):
    """Waits for a broadcast, and puts what has come in this rank's pages."""

    broadcast: Broadcast
