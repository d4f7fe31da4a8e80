"""The Python API for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, overload

from warmturn.engine.engine import Engine
from warmturn.llm import arguments
from warmturn.llm.arguments import Bodies, Messages, TextOrIds
from warmturn.llm.blocking import LLM
from warmturn.llm.generation import Event, Generation
from warmturn.llm.results import Completion, Delta


class AsyncLLM:
    """`LLM` with methods that are awaited. Calls from several tasks are batched together, and
    cancelling a task cancels its requests. The constructor blocks while the model loads."""

    def __init__(self, model: str | os.PathLike[str], **options: Any):
        self._llm = LLM(model, **options)

    @overload
    async def chat(self, messages: Messages, **fields: Any) -> Completion: ...

    @overload
    async def chat(self, messages: Sequence[Messages], **fields: Any) -> list[Completion]: ...

    async def chat(self, messages: Any, **fields: Any) -> Completion | list[Completion]:
        """Answers a conversation, or each of a list of them, as `LLM.chat` does."""
        return await self._generate(partial(arguments.chat_bodies, messages, fields))

    @overload
    async def complete(self, prompt: TextOrIds, **fields: Any) -> Completion: ...

    @overload
    async def complete(self, prompt: Sequence[TextOrIds], **fields: Any) -> list[Completion]: ...

    async def complete(self, prompt: Any, **fields: Any) -> Completion | list[Completion]:
        """Continues a text or a list of token ids, or each of a list of them."""
        return await self._generate(partial(arguments.completion_bodies, prompt, fields))

    async def stream(
        self, prompt: Messages | TextOrIds, **fields: Any
    ) -> AsyncGenerator[Delta, None]:
        """Yields a reply as it comes, for `async for`. Closing or dropping the stream cancels its
        request."""
        generation = await self._prepare(partial(arguments.stream_bodies, prompt, fields))
        events: asyncio.Queue[Event] = asyncio.Queue()
        with generation.running(_listener(events)):
            while generation.unfinished:
                yield generation.delta(generation.add(await events.get()))

    async def cache_status(self) -> dict[str, Any]:
        """What `GET /cache` returns."""
        return await self._llm._loop.ask(Engine.status)

    async def reset_prefix_cache(self, *, reset_external: bool = False) -> bool:
        """Empties the device tier, or all, unless requests are running. Returns whether it did."""
        return await self._llm._loop.ask(lambda engine: engine.reset_cache(reset_external))

    async def close(self) -> None:
        """Stops the engine, and frees the weights and the pool."""
        await asyncio.to_thread(self._llm.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _prepare(self, read: Callable[[], Bodies]) -> Generation:
        """Tokenising a long prompt or compiling a grammar would hold up the event loop."""
        return await asyncio.to_thread(lambda: Generation(self._llm._loop, read()))

    async def _generate(self, read: Callable[[], Bodies]) -> Completion | list[Completion]:
        generation = await self._prepare(read)
        events: asyncio.Queue[Event] = asyncio.Queue()
        with generation.running(_listener(events)):
            while generation.unfinished:
                generation.add(await events.get())
        return generation.result()


def _listener(events: asyncio.Queue[Event]) -> Callable[[Event], None]:
    """Passes events from the engine's thread to a queue of the running event loop."""
    loop = asyncio.get_running_loop()

    def put(event: Event) -> None:
        with suppress(RuntimeError):  # The event loop has closed, and nobody is listening.
            loop.call_soon_threadsafe(events.put_nowait, event)

    return put
