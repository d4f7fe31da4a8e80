"""Prefills a conversation's history in idle time, as the template will render it next."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from warmturn.cache.tree import Ids, common_prefix
from warmturn.chat.next_prompts import next_prompts
from warmturn.dialogue import Dialogue
from warmturn.engine.background import PLANS_BYTES, Chore
from warmturn.engine.footprint import footprint_bytes
from warmturn.engine.sequence import Sequence
from warmturn.engine.startup import LoadedModel
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.request import Output, Request


@dataclass(frozen=True)
class LastTurn:
    """What is kept of a request and its reply until there is idle time."""

    dialogue: Dialogue
    salt: str | None
    settled: int  # the prompt's tokens before its generation prompt
    reply: Output
    line: Ids  # the prompt with the reply

    @classmethod
    def of(cls, request: Request, reply: Output, line: Ids) -> Self:
        prompt = request.prompt
        assert prompt.dialogue
        said = Output(0, reply.text, reasoning=reply.reasoning, calls=reply.calls)
        settled = len(prompt.token_ids) - prompt.generation_tokens
        return cls(prompt.dialogue, request.cache_salt, settled, said, line)

    def size_bytes(self, dialogue_bytes: int) -> int:
        rest = self.salt, self.reply.text, self.reply.reasoning, self.reply.calls
        return dialogue_bytes + self.line.nbytes + footprint_bytes(rest, PLANS_BYTES)


def warming_chores(
    loaded: LoadedModel,
    turn: LastTurn,
    supersede: Callable[[int], None],
    done: Callable[[Ids], None],
) -> list[Chore]:
    """One for each way in which the template may rewrite the turn's line. This runs beside the
    engine, and touches no state.

    `supersede` will hear past which position no next turn is expected to use the line, and `done`
    will hear each prediction.
    """
    line, settled = turn.line, turn.settled
    foreseen = next_prompts(loaded.template, turn.dialogue, turn.reply)
    lines = [np.array(each.token_ids, np.int32) for each in foreseen]
    shared = [common_prefix(ids, line) for ids in lines]
    # What comes before the generation prompt also serves a regenerate, or an edit.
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
            Sequence.unasked(ids, turn.salt, each.boundaries),
            "idle_prefill_tokens",
            lambda _, ids=ids: done(ids),  # type: ignore[misc]
            least_resume=same - PAGE_TOKENS,
            prepare=partial(supersede, used),
        )
    return list(chores.values())
