"""The Python API whose calls block."""

import gc
import os
import weakref
from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import Any, Self, overload

from warmturn.engine.engine import Engine
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.llm import arguments
from warmturn.llm.arguments import Bodies, Messages, TextOrIds
from warmturn.llm.generation import Event, Generation
from warmturn.llm.results import Completion, Delta


class LLM:
    """A loaded model and its cache. Calls from several threads are batched together.

    `options` are those of `warmturn serve`, with underscores: `LLM(model, device_cache="2GiB")`.
    The `fields` of `chat`, `complete` and `stream` are those of a request to the HTTP API.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any):
        checked = arguments.engine_options(options)
        self._engine_loop: EngineLoop | None = EngineLoop(os.fspath(model), checked)
        self._close = weakref.finalize(self, self._engine_loop.close)

    @overload
    def chat(self, messages: Messages, **fields: Any) -> Completion: ...

    @overload
    def chat(self, messages: Sequence[Messages], **fields: Any) -> list[Completion]: ...

    def chat(self, messages: Any, **fields: Any) -> Completion | list[Completion]:
        """Answers a conversation, or each of a list of them, as `/v1/chat/completions` does.

        Among the `fields` are `tools`, `tool_choice`, `response_format` and `session_id`.
        """
        return self._generate(arguments.chat_bodies(messages, fields))

    @overload
    def complete(self, prompt: TextOrIds, **fields: Any) -> Completion: ...

    @overload
    def complete(self, prompt: Sequence[TextOrIds], **fields: Any) -> list[Completion]: ...

    def complete(self, prompt: Any, **fields: Any) -> Completion | list[Completion]:
        """Continues a text or a list of token ids, or each of a list of them."""
        return self._generate(arguments.completion_bodies(prompt, fields))

    def stream(self, prompt: Messages | TextOrIds, **fields: Any) -> Generator[Delta, None, None]:
        """Yields a reply as it comes: that of `chat` for messages, and else that of `complete`.

        Closing or dropping the stream cancels its request.
        """
        return self._deltas(Generation(self._loop, arguments.stream_bodies(prompt, fields)))

    def cache_status(self) -> dict[str, Any]:
        """What `GET /cache` returns."""
        return self._loop.call(Engine.status).result()

    def reset_prefix_cache(self, *, reset_external: bool = False) -> bool:
        """Empties the device tier, or all, unless requests are running. Returns whether it did."""
        return self._loop.call(lambda engine: engine.reset_cache(reset_external)).result()

    def close(self) -> None:
        """Stops the engine, and frees the weights and the pool."""
        self._close()
        self._engine_loop = None
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _loop(self) -> EngineLoop:
        if self._engine_loop is None:
            raise RequestError("the engine has been closed", code="unavailable")
        return self._engine_loop

    def _generate(self, bodies: Bodies) -> Completion | list[Completion]:
        generation = Generation(self._loop, bodies)
        events: SimpleQueue[Event] = SimpleQueue()
        with generation.running(events.put):
            while generation.unfinished:
                generation.add(events.get())
        return generation.result()

    def _deltas(self, generation: Generation) -> Generator[Delta, None, None]:
        """This is a method so that a stream keeps its `LLM`, and so the engine, alive."""
        events: SimpleQueue[Event] = SimpleQueue()
        with generation.running(events.put):
            while generation.unfinished:
                yield generation.delta(generation.add(events.get()))
