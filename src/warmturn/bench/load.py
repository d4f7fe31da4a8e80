"""Plays conversations against the server: the timed part of a run."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from warmturn.bench.client import Client, CompletedTurn
from warmturn.bench.stream import TurnError
from warmturn.workload.conversation import ConversationScript, Message


class LoadGenerator:
    """Plays conversations. A failed turn ends its conversation, whose next prompt needs the
    reply."""

    def __init__(
        self, client: Client, pause_scale: float, on_turn: Callable[["LoadGenerator"], None]
    ):
        self._client = client
        self._pause_scale = pause_scale
        self._on_turn = on_turn
        self.completed: list[CompletedTurn] = []
        self.errors: Counter[str] = Counter()

    async def run(self, conversations: Sequence[ConversationScript], concurrency: int) -> None:
        waiting = iter(conversations)
        lanes = min(concurrency, len(conversations))
        await asyncio.gather(*(self._lane(waiting) for _ in range(lanes)))

    async def _lane(self, waiting: Iterator[ConversationScript]) -> None:
        for conversation in waiting:
            await self._play(conversation, [])

    async def _play(self, conversation: ConversationScript, history: list[Message]) -> None:
        # Not from the seed: a server must not take a second run for an edit of the first.
        conversation_id = uuid.uuid4().hex
        for turn in conversation.turns:
            await asyncio.gather(*(self._play(fork, history) for fork in turn.forks))
            await asyncio.sleep(turn.pause_s * self._pause_scale)
            messages = turn.prompt(history)
            request = {"messages": messages, "tools": turn.tools or None}
            try:
                reply = await self._client.chat(request, conversation_id)
                self.completed.append(CompletedTurn(request, reply, first=not history))
            except TurnError as error:
                self.errors[str(error)] += 1
                return
            finally:
                self._on_turn(self)
            history = [*messages, reply.message()]
