"""Prefills a conversation's history in idle time, as the template will render it next."""

from collections.abc import Callable
from functools import partial

import numpy as np

from warmturn.cache.tree import Ids, common_prefix
from warmturn.chat.foresight import next_prompts
from warmturn.engine.idle import Chore
from warmturn.engine.loading import Loaded
from warmturn.engine.sequence import Sequence
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.request import Output, Request


def warming_chores(
    loaded: Loaded,
    request: Request,
    reply: Output,
    line: Ids,
    supersede: Callable[[int], None],
    done: Callable[[Ids], None],
) -> list[Chore]:
    """One for each way in which the template may rewrite `line`, the prompt with its reply. This
    runs beside the engine, and touches no state.

    `supersede` will hear past which position no next turn is expected to use the line, and `done`
    will hear each prediction.
    """
    prompt = request.prompt
    assert prompt.dialogue
    foreseen = next_prompts(loaded.template, prompt.dialogue, reply)
    lines = [np.array(each.token_ids, np.int32) for each in foreseen]
    shared = [common_prefix(ids, line) for ids in lines]
    # What comes before the generation prompt also serves a regenerate, or an edit.
    settled = len(prompt.token_ids) - prompt.generation_tokens
    used = max([settled, *shared])
    chores: dict[bytes, Chore] = {}
    for each, ids, same in zip(foreseen, lines, shared, strict=True):
        servable = len(ids) < loaded.limits.context and ids.max() < loaded.limits.vocab_size
        # If the reply comes back as it was, only the few tokens that close it are left to do.
        if not servable or same >= len(line) - 1:
            continue
        # No checkpoint is taken inside a reply, and a lower tier finds only whole pages.
        if loaded.limits.geometry.layout.has_checkpoints:
            same = min(same, settled)
        chores[ids.tobytes()] = Chore(
            Sequence.unasked(ids, request.cache_salt, each.boundaries),
            "idle_prefill_tokens",
            lambda _, ids=ids: done(ids),  # type: ignore[misc]
            least_resume=same - PAGE_TOKENS,
            prepare=partial(supersede, used),
        )
    return list(chores.values())
