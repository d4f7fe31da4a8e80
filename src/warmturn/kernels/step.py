"""What the kernels are given for one step, and what they give back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32  # as in csrc/step.h
NO_ANCHOR = 2**31 - 1  # It is past every position.
MOST_ALTERNATIVES = 20  # No row lists more of its likeliest tokens.

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Ring:
    """Lets the stored recurrent state lag. The ring has what the tokens since did to it, by their
    positions, so to take a token back is only to start the next chunk earlier."""

    number: int
    stored_at: int  # the position of the stored state, at most the chunk's
    store_at: int  # that it is to be brought to, at most the chunk's end


@dataclass(frozen=True)
class Capacity:
    """The most that a runner is asked for."""

    rows: int
    outputs: int
    rings: int = 0
    ring_slots: int = 1
    context: int = 0  # The most tokens in a sequence.
    window: int = 0
    full_blocks: int = 0  # This and the next two are the blocks in one page of each class.
    window_blocks: int = 0
    recurrent_blocks: int = 0

    @property
    def chunks(self) -> int:
        """The most chunks in a step: at most one for each sequence, and each needs a row."""
        return min(self.rows, self.outputs)


@dataclass(frozen=True)
class PageTables:
    """The pool's blocks that hold one sequence's state. The tables are filled in as it grows."""

    full: Ints  # [page, block]
    window: Ints  # [page, block]
    recurrent: Ints  # [1, block]

    @cached_property
    def for_c(self) -> tuple[int, ...]:
        """The address of each table, and then the blocks in a page of full and of window KV."""
        addresses = (table.ctypes.data for table in (self.full, self.window, self.recurrent))
        return (*addresses, self.full.shape[1], self.window.shape[1])


class Logits(NamedTuple):
    """What a step gives for each of its outputs. It is valid until the next step."""

    values: Floats  # [output, vocabulary]
    log_totals: Floats  # The log of each row's sum of exponentials.
    best: Ints  # The index of each row's largest value, and the first of equal ones.


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, and where its state is."""

    tokens: Ints
    position: int  # of the first token
    outputs: int  # how many of the last tokens need logits
    tables: PageTables
    snapshots: dict[int, Ints]  # blocks that get the recurrent state as it is at a position
    replays: bool = False  # its full KV is in the pool already, and must be left as it is
    ring: Ring | None = None
    given: Floats | None = None  # a row for each token, if the program takes any
    writes_window: bool = True  # If not, its window KV is in the pool too.
    # In a head's draft, the position of the first token that the model has not computed. The
    # chunk's tokens are at or after it, and their sliding windows all begin where that one's does.
    anchor: int = NO_ANCHOR

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def stored(self) -> tuple[int, int]:
        """The positions of the stored recurrent state, before and after."""
        return (self.ring.stored_at, self.ring.store_at) if self.ring else (self.position, self.end)


class LogitDeltas(NamedTuple):
    """Amounts to add to the logits of some tokens, each of which is listed once."""

    token_ids: Ints
    amounts: Floats


@dataclass(slots=True)
class RowSampling:
    """How a device is to choose a token from one row of logits. The fields apply in this order.

    A set of tokens has one bit for each token of the vocabulary, with the lowest bit first.
    """

    alternatives: int = 0  # How many of the likeliest tokens to list, before penalties and masks.
    target: int = -1  # If this is a token, it is scored, and none is chosen.
    repeated: Bytes | None = None  # The set that the repetition penalty applies to.
    repetition_penalty: float = 1.0
    penalties: LogitDeltas | None = None
    biases: LogitDeltas | None = None
    allowed: Bytes | None = None
    temperature: float = 0.0  # At 0 the first of the largest logits wins.
    top_k: int = 0  # 0, or less than the vocabulary.
    top_p: float = 1.0
    min_p: float = 0.0
    # A random number in [0, 1). The CDF is in order of token id, or of probability with `top_k`.
    uniform: float = 0.0


class Samples(NamedTuple):
    """What a device has chosen for each of a step's outputs."""

    tokens: Ints  # Each is in the vocabulary, whatever the logits were.
    logprobs: Floats
    log_totals: Floats  # If one is not finite, the rest of its row means nothing.
    alternative_ids: Ints  # [output, rank], as far as each row asked
    alternative_logprobs: Floats


class KernelRunner(Protocol):
    """Runs one model's forward pass on one back end's kernels."""

    def run(self, chunks: list[Chunk]) -> Logits:
        """Computes the chunks' tokens, and writes their state to the pool."""

    def flush(self, chunk: Chunk) -> None:
        """Runs a chunk that has a ring and no tokens. What `run` returned stays valid."""

    def hidden(self) -> Floats:
        """The program's `hidden` in the last run. It is valid until the next."""

    def close(self) -> None: ...


@runtime_checkable
class KvWriter(Protocol):
    """A runner that can compute KV alone, which CacheBlend needs."""

    most_chunks: int  # In one call. It may be less than the rows of a step.

    def write_kv(self, chunks: list[Chunk], layers: int) -> None:
        """Runs the program only until that many layers have stored their KV, and waits for it.

        The chunks have no outputs. They may be of one sequence, in order of position, and each then
        sees what those before it have stored. A step that has been submitted keeps its samples.
        """


@runtime_checkable
class AsyncRunner(KernelRunner, Protocol):
    """A runner that samples on its device, and does not make the host wait for a step.

    Its device does steps, flushes and copies of the pool's pages in the order of their calls.
    """

    vocab_size: int

    def submit(self, chunks: list[Chunk], rows: Sequence[RowSampling]) -> Callable[[], Samples]:
        """Queues a step, and reads its arguments no more. `rows` has an entry for each output.

        A negative token id, -1 - i, means the token that the previous step sampled for its output
        i. Call the returned function to wait for the samples, before two more steps are submitted.
        """

    def logits(self, output: int) -> Floats:
        """Waits for the last step, and returns a copy of one of its rows."""
