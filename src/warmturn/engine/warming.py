"""Prefills a conversation's history in idle time, as the template will render it next."""

from collections.abc import Callable

import numpy as np

from warmturn.cache.tree import Ids, common_prefix
from warmturn.chat.foresight import next_prompts
from warmturn.engine.idle import Chore
from warmturn.engine.loading import Loaded
from warmturn.engine.sequence import Sequence
from warmturn.request import Output, Request


def warming_chores(
    loaded: Loaded, request: Request, reply: Output, line: Ids, done: Callable[[Ids], None]
) -> list[Chore]:
    """`line` is the prompt with its reply. This runs beside the engine, and touches no state."""
    assert request.prompt.dialogue
    chores: dict[bytes, Chore] = {}
    for prompt in next_prompts(loaded.template, request.prompt.dialogue, reply):
        ids = np.array(prompt.token_ids, np.int32)
        servable = len(ids) < loaded.limits.context and ids.max() < loaded.limits.vocab_size
        # If the reply comes back as it was, only the few tokens that close it are left to do.
        if servable and common_prefix(ids, line) < len(line) - 1:
            sequence = Sequence.unasked(ids, request.cache_salt, prompt.boundaries)
            chores[ids.tobytes()] = Chore(
                sequence,
                "idle_prefill_tokens",
                lambda _, ids=ids: done(ids),  # type: ignore[misc]
            )
    return list(chores.values())
