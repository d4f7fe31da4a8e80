"""The three classes of state, and how much of each a model has."""

import math
from dataclasses import dataclass
from enum import StrEnum

# The bytes for each token that a block of parts aims at. Much smaller blocks make page tables long.
_GOOD_TOKEN_BYTES = 2048


class StateClass(StrEnum):
    """The kinds of state that layers keep: full-attention KV, sliding-window KV, and recurrent
    state."""

    FULL = "full"
    WINDOW = "window"
    RECURRENT = "recurrent"


@dataclass(frozen=True)
class Heads:
    """The size of a KV head in each class. A latent is keys that are also the values.

    The pages of a model with sparse attention hold parts instead of heads. Each part has a width,
    which is its number of values for each token.
    """

    full_dim: int = 0
    window_dim: int = 0
    is_latent: bool = False
    full_parts: tuple[int, ...] = ()
    window_parts: tuple[int, ...] = ()

    def parts(self, state_class: StateClass) -> tuple[int, ...]:
        return self.full_parts if state_class is StateClass.FULL else self.window_parts


@dataclass(frozen=True)
class Layout:
    """How many bytes of each class of state a model has.

    The prefix cache counts in ids. An id is one token in the server, and a block of tokens in some
    traces.
    """

    full_bytes_per_token: int
    window_bytes_per_token: int = 0
    window: int | None = None  # in tokens, counting the one that attends
    recurrent_bytes: int = 0
    tokens_per_id: int = 1

    @property
    def has_checkpoints(self) -> bool:
        """Whether a request needs more than full KV to resume."""
        return bool(self.window or self.recurrent_bytes)

    @property
    def checkpoint_bytes(self) -> int:
        return self.recurrent_bytes + self.window_bytes_per_token * (self.window or 0)

    def resume_bytes(self, held_tokens: int, tokens: int) -> int:
        """What a cache that has the full KV of so many tokens needs in order to resume later."""
        return self.full_bytes_per_token * (tokens - held_tokens) + self.checkpoint_bytes

    def tail_start(self, position: int) -> int:
        """The first id whose window KV is needed to resume at `position`."""
        return max(0, position + (1 - (self.window or 1)) // self.tokens_per_id)

    def size_bytes(self, state_class: StateClass, ids: int) -> int:
        if state_class is StateClass.RECURRENT:
            return self.recurrent_bytes
        full = state_class is StateClass.FULL
        per_token = self.full_bytes_per_token if full else self.window_bytes_per_token
        return per_token * self.tokens_per_id * ids


def block_bytes_per_token(layout: Layout) -> int:
    """The size of a pool block, for each token, in a model whose pages hold parts.

    It divides a page of full KV exactly, since most pages are of that class. A page of window KV
    may leave some of its last block empty, so the size that wastes least of that is chosen.
    """
    window_bytes = layout.window_bytes_per_token
    page_bytes = layout.full_bytes_per_token or window_bytes
    least = min(_GOOD_TOKEN_BYTES // 4, page_bytes)
    factors = [each for each in range(1, math.isqrt(page_bytes) + 1) if page_bytes % each == 0]
    sizes = [size for each in factors for size in (each, page_bytes // each) if size >= least]
    return min(sizes, key=lambda size: (-window_bytes % size, abs(size - _GOOD_TOKEN_BYTES), size))
