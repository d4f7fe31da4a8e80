"""Reads a body for its prompt. The replica gets the bytes as they came, come what may."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from fastapi import Request

from warmturn.cache.keys import TokenKeys
from warmturn.cache.tree import Ids
from warmturn.dialogue import Dialogue, Json
from warmturn.errors import RequestError
from warmturn.model.source import Source
from warmturn.protocol.body import GenerationBody
from warmturn.protocol.completions.bodies import ChatBody, CompletionBody
from warmturn.protocol.messages.body import MessagesBody
from warmturn.protocol.naming import conversation_name
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.protocol.responses.store import ResponseStore
from warmturn.request import token_array
from warmturn.router import recent_bodies
from warmturn.router.policy import RoutingQuery
from warmturn.router.renderers import EstimatingRenderer, ExactRenderer
from warmturn.server.access import Access
from warmturn.workload import estimate

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking")


@dataclass(frozen=True)
class ParsedBody:
    """A body that has only been parsed."""

    kind: type[GenerationBody]
    given: Json
    digests: list[int]
    headers: Mapping[str, str]


@dataclass
class RoutedPrompt:
    """Its line is empty if nothing could be made of it. While it has a glance, its line is that of
    any earlier body that it goes on from."""

    line: TokenKeys = field(default_factory=lambda: TokenKeys(np.empty(0, np.int32), None))
    settled: int = 0
    unread_tokens: int = 0  # by estimate
    is_stream: bool = False
    stored_id: str | None = None  # of a response or an item, which only one replica has
    glance: ParsedBody | None = None
    size_bytes: int = 0  # of the body
    name: str | None = None
    body: GenerationBody | None = None
    dialogue: Dialogue | None = None
    renderer: EstimatingRenderer | ExactRenderer = field(default_factory=EstimatingRenderer)

    @property
    def length(self) -> int:
        return len(self.line.ids) + self.unread_tokens

    @property
    def ask(self) -> RoutingQuery:
        return RoutingQuery(len(self.line.ids), self.settled, self.line.digest)


class PromptReader:
    def __init__(self, access: Access, model: str | None, template: str | None, size_bytes: int):
        self._access, self._template, self._size_bytes = access, template, size_bytes
        self._renderer: EstimatingRenderer | ExactRenderer = EstimatingRenderer()
        if model is not None:
            self._renderer = ExactRenderer(Source(model).folder, template, size_bytes)
        self._is_given = self._is_current = model is not None
        self._learning = asyncio.Lock()
        self.responses = ResponseStore(size_bytes, access.tenant_of)
        self._sequels = recent_bodies.RecentBodies(size_bytes)

    @property
    def is_exact(self) -> bool:
        return isinstance(self._renderer, ExactRenderer)

    async def learn(self, fetch: Callable[[], Awaitable[Json]]) -> None:
        """Takes a replica's tokenizer, unless it has that of the replicas' model."""
        async with self._learning:
            if not self._is_current:
                given = await fetch(), self._template, self._size_bytes
                self._renderer = await asyncio.to_thread(ExactRenderer.of_replica, *given)
                self._is_current, self._is_given = True, False
                self._sequels = recent_bodies.RecentBodies(self._size_bytes)

    def forget_model(self) -> None:
        """The replicas serve another. `--model` stands only until one of them gives its own."""
        self._is_current, self._template = False, None
        self._sequels = recent_bodies.RecentBodies(self._size_bytes)
        if not self._is_given:
            self._renderer = EstimatingRenderer()

    def glance(self, kind: type[GenerationBody], data: bytes, request: Request) -> RoutedPrompt:
        """It refuses only what is beyond the limits, or is no tenant's."""
        given = kind.load(data)
        own = given.get("cache_salt")
        salt = self._access.salt(request, own if isinstance(own, str) else None)
        glance = ParsedBody(kind, given, recent_bodies.digests(given, salt), request.headers)
        earlier = self._sequels.take(glance.digests)
        line, settled, known_bytes = earlier or (TokenKeys(np.empty(0, np.int32), salt), 0, 0)
        return RoutedPrompt(
            line,
            settled,
            max(0, len(data) - known_bytes) // estimate.TOKEN_BYTES,
            given.get("stream") is True,
            _stored_id(given) if kind is ResponsesBody else None,
            glance,
            len(data),
        )

    def read(self, glanced: RoutedPrompt) -> RoutedPrompt:
        if not (glance := glanced.glance):
            return glanced
        reading = replace(glanced, glance=None, unread_tokens=0, renderer=self._renderer)
        for prepare in (dict, _without_media):
            with suppress(RequestError):
                body = glance.kind.of(prepare(glance.given))
                body.cache_salt = glanced.line.salt
                ids, opening = self._ids(body, reading)
                reading.line, reading.settled = (
                    TokenKeys(ids, body.cache_salt),
                    max(0, len(ids) - opening),
                )
                reading.body, reading.name = body, conversation_name(body, glance.headers)
                break
        reading.line.chain()
        for digest in glance.digests[-1:] if reading.body else ():
            self._sequels.put(
                digest,
                recent_bodies.EarlierPrompt(reading.line, reading.settled, reading.size_bytes),
            )
        return reading

    def _ids(self, body: GenerationBody, reading: RoutedPrompt) -> tuple[Ids, int]:
        if isinstance(body, CompletionBody):
            prompt = body.prompts[0]
            if isinstance(prompt, str):
                return reading.renderer.text(prompt, body.add_special_tokens, body.cache_salt), 1
            return token_array(prompt, 2**31, "prompt"), 0
        if isinstance(body, ResponsesBody):
            body.recall(self.responses)
        assert isinstance(body, ChatBody | MessagesBody | ResponsesBody)
        reading.dialogue = body.dialogue()
        return reading.renderer.chat(reading.dialogue, body.cache_salt)


def _stored_id(given: Json) -> str | None:
    """The replica that made the last item referred to has stored the earlier ones with it."""

    def is_reference(item: Json) -> bool:
        return item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))

    items = given["input"] if isinstance(given.get("input"), list) else []
    references = (i.get("id") for i in reversed(items) if isinstance(i, dict) and is_reference(i))
    ids = given.get("previous_response_id"), next(references, None)
    return next((each for each in ids if each and isinstance(each, str)), None)


def _without_media(given: Json) -> Json:
    """Each part that is not text becomes a word that stands for it."""

    def part(each: Any) -> Any:
        kind = each.get("type") if isinstance(each, dict) else "text"
        if kind in _TEXT_PARTS or "tool" in str(kind):
            return each
        digest = hashlib.sha256(json.dumps(each).encode()).hexdigest()[:16]
        return {"type": "text", "text": f"[{digest}]"}

    def message(each: Any) -> Any:
        has_parts = isinstance(each, dict) and isinstance(each.get("content"), list)
        return each | {"content": list(map(part, each["content"]))} if has_parts else each

    lists = [name for name in ("messages", "input") if isinstance(given.get(name), list)]
    return given | {name: list(map(message, given[name])) for name in lists}
