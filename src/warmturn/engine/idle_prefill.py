"""Prefills a conversation's history in idle time, as the chat template will render it next.

Many templates rewrite the last turn, for example by dropping its reasoning. The next prompt then
departs from what is cached, and would have to compute the rewritten part while its client waits.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np

from warmturn.cache.tree import Ids, common_prefix
from warmturn.chat.next_prompts import next_prompts
from warmturn.chat.template import ChatTemplate
from warmturn.dialogue import Dialogue
from warmturn.engine.background import BackgroundQueue, BackgroundTask
from warmturn.engine.conversations import ConversationTracker
from warmturn.engine.footprint import LAST_TURNS_BYTES, footprint_bytes
from warmturn.engine.limits import Limits
from warmturn.engine.sequence import Priority, Sequence
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.observe.conversations import Tip
from warmturn.offload.lookup import ResumePlan
from warmturn.request import Output, Request

log = logging.getLogger(__name__)

_MOST_TURNS = 64


@dataclass(frozen=True)
class LastTurn:
    """What is kept of a request and its reply until there is idle time."""

    dialogue: Dialogue
    salt: str | None
    settled: int  # The prompt's tokens before its generation prompt.
    reply: Output
    history: Ids  # The prompt followed by the reply.
    size_bytes: int

    @classmethod
    def of(cls, request: Request, reply: Output, history: Ids, dialogue_bytes: int) -> Self:
        prompt = request.prompt
        salt = request.cache_salt
        assert prompt.dialogue
        said = Output(0, reply.text, reasoning=reply.reasoning, calls=reply.calls)
        settled = len(prompt.token_ids) - prompt.generation_tokens
        rest_bytes = footprint_bytes(
            (salt, said.text, said.reasoning, said.calls), LAST_TURNS_BYTES
        )
        size_bytes = dialogue_bytes + history.nbytes + rest_bytes
        return cls(prompt.dialogue, salt, settled, said, history, size_bytes)


class IdlePrefiller:
    """Keeps recent turns, and in idle time queues the prefills for one of them after another.

    The next prompts are rendered on another thread. `wake` is called when `poll` has work again.
    """

    def __init__(
        self,
        queue: BackgroundQueue,
        conversations: ConversationTracker,
        template: ChatTemplate,
        limits: Limits,
        wake: Callable[[], object],
    ):
        self._queue = queue
        self._conversations = conversations
        self._template = template
        self._limits = limits
        self._wake = wake
        self._turns: dict[Tip, LastTurn] = {}  # Oldest first.
        self._renderer = ThreadPoolExecutor(1, "warmturn next prompts")
        # Of the oldest turn: first the rendering of its next prompts, and then their tasks.
        self._rendering: Future[list[BackgroundTask]] | None = None
        self._tasks: dict[Sequence, BackgroundTask] = {}

    def __len__(self) -> int:
        return len(self._turns)

    def add(self, tip: Tip, turn: LastTurn, now_s: float) -> None:
        """Keeps a turn that has just ended. If there are too many, the oldest are dropped."""
        if turn.size_bytes > LAST_TURNS_BYTES:
            return
        turns = self._turns
        turns[tip] = turn
        while (
            len(turns) > _MOST_TURNS or sum(t.size_bytes for t in turns.values()) > LAST_TURNS_BYTES
        ):
            self.cancel(next(iter(turns)), now_s)

    def cancel(self, tip: Tip, now_s: float) -> None:
        if tip is next(iter(self._turns), None):
            self._rendering = None
            while self._tasks:
                self._queue.cancel(self._tasks.popitem()[1], now_s)
        self._turns.pop(tip, None)

    def clear(self, now_s: float) -> None:
        for tip in list(self._turns):
            self.cancel(tip, now_s)

    def poll(self) -> None:
        """Moves the oldest turn on. Call it only while there are no requests."""
        while self._turns and not self._tasks:
            tip, turn = next(iter(self._turns.items()))
            if self._rendering is None:
                self._rendering = self._renderer.submit(self._make_tasks, tip, turn)
                self._rendering.add_done_callback(lambda _: self._wake())
            if not self._rendering.done():
                return
            rendering = self._rendering
            self._rendering = None
            if error := rendering.exception():  # It touched no state, so this costs only time.
                log.error("Idle work could not be planned", exc_info=error)
            for task in [] if error else rendering.result():
                self._tasks[task.sequence] = task
                self._queue.add(task)
            if not self._tasks:
                del self._turns[tip]

    def close(self) -> None:
        self._renderer.shutdown()

    def _make_tasks(self, tip: Tip, turn: LastTurn) -> list[BackgroundTask]:
        """Makes one for each way in which the template may rewrite the turn. It runs on the other
        thread, and touches no state."""
        prompts = next_prompts(self._template, turn.dialogue, turn.reply)
        all_ids = [np.array(each.token_ids, np.int32) for each in prompts]
        shared = [common_prefix(ids, turn.history) for ids in all_ids]
        # What comes before the generation prompt is also needed by a regenerate, or an edit.
        still_needed = max([turn.settled, *shared])
        tasks: dict[bytes, BackgroundTask] = {}
        for prompt, ids, same in zip(prompts, all_ids, shared, strict=True):
            can_serve = len(ids) < self._limits.context and ids.max() < self._limits.vocab_size
            # If the reply comes back as it was, only the few tokens that close it are left to do.
            if not can_serve or same >= len(turn.history) - 1:
                continue
            # No checkpoint is taken inside a reply, and a lower tier finds only whole pages.
            if self._limits.geometry.layout.has_checkpoints:
                same = min(same, turn.settled)
            sequence = Sequence.background(Priority.IDLE_PREFILL, ids, turn.salt, prompt.boundaries)
            tasks[ids.tobytes()] = self._task(tip, sequence, same - PAGE_TOKENS, still_needed)
        return list(tasks.values())

    def _task(
        self, tip: Tip, sequence: Sequence, least_resume: int, still_needed: int
    ) -> BackgroundTask:
        def accepts(plan: ResumePlan, now_s: float) -> bool:
            """It redoes only what the template rewrote, and never a history that was evicted."""
            if plan.position >= least_resume:
                self._conversations.supersede(tip, still_needed, now_s)
            return plan.position >= least_resume

        def on_end(is_complete: bool, _: object) -> None:
            self._conversations.add_prediction(tip, sequence.tokens)
            del self._tasks[sequence]
            if not self._tasks:
                del self._turns[tip]
                self._wake()

        return BackgroundTask(sequence, on_end, accepts, good_resume=least_resume)
