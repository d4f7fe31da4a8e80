"""A draft model or a head that has been loaded, and the greedy choice of its tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.sampler import token_set
from warmturn.kernels.step import AsyncRunner, Chunk, Floats, KernelRunner, RowSampling
from warmturn.offload.manager import OffloadManager

if TYPE_CHECKING:
    from warmturn.engine.speculation.head import Head


@dataclass(frozen=True)
class Drafter:
    """A draft model or a head, ready to run. It has its own KV cache and its own tiers."""

    cache: CacheManager
    offload: OffloadManager
    kernels: KernelRunner
    vocab_size: int  # of its embedding
    head: "Head | None" = None  # A draft model has none.
    second_kernels: KernelRunner | None = None  # They run the head's `second_program`.


class Guesses(NamedTuple):
    """What one step of a drafter gives. Both have an entry for each of its outputs."""

    best: list[int]  # The index of the largest logit.
    logits: Callable[[int], Floats]  # These are valid until the same kernels' next step.


def guess(kernels: KernelRunner, chunks: list[Chunk], limit: int) -> Guesses:
    """Runs the chunks, and chooses among each output's first `limit` logits, since a draft model's
    vocabulary may be padded further than the model's."""
    if isinstance(kernels, AsyncRunner):
        greedy = RowSampling()
        if kernels.vocab_size > limit:
            greedy.allowed = token_set(np.arange(limit, dtype=np.int32), kernels.vocab_size)
        rows = [greedy] * sum(chunk.outputs for chunk in chunks)
        return Guesses(kernels.submit(chunks, rows)().tokens.tolist(), kernels.logits)
    values, _, best = kernels.run(chunks)
    within = [
        index if index < limit else int(values[row, :limit].argmax())
        for row, index in enumerate(best.tolist())
    ]
    return Guesses(within, values.__getitem__)
