"""The runtime without HTTP."""

import gc
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

from warmturn.engine.engine import Engine
from warmturn.engine.loop import EngineLoop
from warmturn.engine.options import EngineOptions
from warmturn.errors import RequestError
from warmturn.protocol.completions.bodies import ConversationBody
from warmturn.request import Output, Prompt, Request, Sampling


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The result of `LLM.chat` or `LLM.complete`."""

    text: str
    token_ids: list[int]
    logprobs: list[float]  # of each token in `token_ids`
    finish_reason: str
    prompt_token_ids: list[int]
    cached_tokens: int
    cache_report: dict[str, Any]


class LLM:
    """A loaded model and its cache. Calls from several threads are batched together.

    `options` are those of `warmturn serve`, with underscores: `LLM(model, device_cache="2GiB")`.
    The `sampling` options of `chat` and `complete` are those of the HTTP API.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any):
        self._open: EngineLoop | None = EngineLoop(os.fspath(model), EngineOptions(**options))
        self._close = weakref.finalize(self, self._open.close)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> Completion:
        given = {"messages": messages, "chat_template_kwargs": chat_template_kwargs}
        prompt = self._loop.loaded.template.render(ConversationBody.of(given).dialogue())
        return self._generate(prompt, cache_salt, sampling)

    def complete(
        self, prompt: str | Sequence[int], *, cache_salt: str | None = None, **sampling: Any
    ) -> Completion:
        """Continues a text, or a list of token ids."""
        ids = self._loop.loaded.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return self._generate(Prompt(ids), cache_salt, sampling)

    def cache_status(self) -> dict[str, Any]:
        """What `GET /cache` returns."""
        return self._loop.call(Engine.status).result()

    def reset_prefix_cache(self, *, reset_external: bool = False) -> bool:
        """Empties the device tier, or all, unless requests are running. Returns whether it did."""
        return self._loop.call(lambda engine: engine.reset_cache(reset_external)).result()

    def close(self) -> None:
        """Stops the engine, and frees the weights and the pool."""
        self._close()
        self._open = None
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _loop(self) -> EngineLoop:
        if self._open is None:
            raise RequestError("the engine has been closed", code="unavailable")
        return self._open

    def _generate(self, prompt: Prompt, salt: str | None, sampling: dict[str, Any]) -> Completion:
        for name in sampling.keys() & {"n", "logprobs"}:
            raise RequestError(f"{name} is an option of the HTTP API only", param=name)
        events: SimpleQueue[Output | RequestError] = SimpleQueue()
        request = Request(prompt, Sampling.of(logprobs=0, **sampling), salt)
        loop = self._loop
        job = loop.submit(loop.loaded.limits.accept(request), events.put)
        whole = Output(0)
        try:
            while not (whole.finish_reason and whole.report):
                event = events.get()
                if isinstance(event, RequestError):
                    raise event
                whole.extend(event)
        finally:
            loop.cancel(job)  # for an interrupt
        return Completion(
            text=whole.text,
            token_ids=whole.token_ids,
            logprobs=[score.logprob for score in whole.scores],
            finish_reason=whole.finish_reason,
            prompt_token_ids=job.accepted.prompt.tolist(),
            cached_tokens=whole.report.cached_tokens,
            cache_report=whole.report.to_json(),
        )
