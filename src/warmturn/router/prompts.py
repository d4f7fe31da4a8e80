"""Finds the prompt in a request's body, in order to route it. The body is relayed unchanged."""

import asyncio
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from fastapi import Request

from warmturn.cache.keys import TokenKeys
from warmturn.cache.tree import Ids
from warmturn.dialogue import Dialogue, Json
from warmturn.errors import RequestError
from warmturn.model.source import tokenizer_folder
from warmturn.protocol import limits
from warmturn.protocol.body import GenerationBody
from warmturn.protocol.completions.bodies import ChatBody, CompletionBody
from warmturn.protocol.messages.body import MessagesBody
from warmturn.protocol.naming import conversation_name
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.protocol.responses.store import ResponseStore
from warmturn.request import token_array
from warmturn.router.policy import RoutingQuery
from warmturn.router.recent_bodies import EarlierPrompt, RecentBodies, message_digests
from warmturn.router.renderers import EstimatingRenderer, ExactRenderer
from warmturn.server.access import Access
from warmturn.workload import estimate

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking")
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n([^\r]{1,1000})\r\n')


@dataclass(frozen=True)
class ParsedBody:
    """A request body that has been parsed as JSON, but not yet validated or rendered."""

    kind: type[GenerationBody]
    given: Json
    digests: list[int]
    headers: Mapping[str, str]
    salt: str | None
    size_bytes: int

    @classmethod
    def of(cls, kind: type[GenerationBody], data: bytes, request: Request, access: Access) -> Self:
        """Parses a body. It refuses only one that exceeds a limit, or lacks its tenant's header."""
        given = kind.load(data)
        own = given.get("cache_salt")
        salt = access.salt(request, own if isinstance(own, str) else None)
        return cls(kind, given, message_digests(given, salt), request.headers, salt, len(data))

    @property
    def stored_id(self) -> str | None:
        """The stored response or item that it refers to."""
        return _stored_id(self.given) if self.kind is ResponsesBody else None


@dataclass
class RoutedPrompt:
    """What the router knows of a request's prompt.

    Until it is rendered, `parsed` is set, and `keys` are those of any earlier prompt that it
    continues. `keys` has no tokens if the body could not be understood.
    """

    keys: TokenKeys = field(default_factory=lambda: TokenKeys(np.empty(0, np.int32), None))
    settled: int = 0  # As in `RoutingQuery`.
    unrendered_tokens: int = 0  # An estimate of those that `keys` lacks.
    is_stream: bool = False
    stored_id: str | None = None  # A response or an item that only one replica has.
    parsed: ParsedBody | None = None
    size_bytes: int = 0  # of the body
    name: str | None = None  # The client's name for the conversation.
    body: GenerationBody | None = None
    dialogue: Dialogue | None = None
    renderer: EstimatingRenderer | ExactRenderer = field(default_factory=EstimatingRenderer)

    @property
    def length(self) -> int:
        return len(self.keys.ids) + self.unrendered_tokens

    @property
    def is_generation(self) -> bool:
        """Whether the request has a prompt, as opposed to being relayed unread."""
        return bool(self.parsed or self.body)

    @property
    def query(self) -> RoutingQuery:
        return RoutingQuery(len(self.keys.ids), self.settled, self.keys.digest)


class PromptReader:
    """Makes one model's `RoutedPrompt`s in two steps: `recognise` is quick, `render` is slow."""

    def __init__(self, access: Access, model: str | None, template: str | None, size_bytes: int):
        self._access = access
        self._template = template
        self._size_bytes = size_bytes
        self._renderer: EstimatingRenderer | ExactRenderer = EstimatingRenderer()
        if model is not None:
            self._renderer = ExactRenderer(tokenizer_folder(model), template, size_bytes)
        self._is_given = model is not None  # The tokenizer is that of `--model`.
        self._is_current = self._is_given
        self._learning = asyncio.Lock()
        self._responses = ResponseStore(size_bytes, access.tenant_of)
        self._recent = RecentBodies(size_bytes)

    @property
    def is_exact(self) -> bool:
        return isinstance(self._renderer, ExactRenderer)

    async def fetch_tokenizer(self, fetch: Callable[[], Awaitable[Json]]) -> None:
        """Takes a replica's tokenizer, unless it already has the one for the replicas' model."""
        async with self._learning:
            if not self._is_current:
                files = await fetch()
                self._renderer = await asyncio.to_thread(
                    ExactRenderer.of_replica, files, self._template, self._size_bytes
                )
                self._is_current = True
                self._is_given = False
                self._recent = RecentBodies(self._size_bytes)

    def forget_model(self) -> None:
        """Call when the replicas serve another model. `--model` then stands only until one of them
        gives its tokenizer."""
        self._is_current = False
        self._template = None
        self._recent = RecentBodies(self._size_bytes)
        if not self._is_given:
            self._renderer = EstimatingRenderer()

    def inherit_tokenizer(self, earlier: "PromptReader") -> None:
        """Uses the `--model` of the model that this one replaces, until it has its own."""
        if earlier._is_given and not self.is_exact:
            self._renderer = earlier._renderer
            self._is_given = True

    def recognise(self, parsed: ParsedBody) -> RoutedPrompt:
        """Finds the earlier prompt that a body continues, if there is one."""
        nothing = TokenKeys(np.empty(0, np.int32), parsed.salt), 0, 0
        keys, settled, known_bytes = self._recent.take(parsed.digests) or nothing
        return RoutedPrompt(
            keys,
            settled,
            max(0, parsed.size_bytes - known_bytes) // estimate.TOKEN_BYTES,
            parsed.given.get("stream") is True,
            parsed.stored_id,
            parsed,
            parsed.size_bytes,
        )

    def render(self, unrendered: RoutedPrompt) -> RoutedPrompt:
        """Applies the chat template and tokenises, unless that has been done."""
        if not (parsed := unrendered.parsed):
            return unrendered
        prompt = replace(unrendered, parsed=None, unrendered_tokens=0, renderer=self._renderer)
        for prepare in (dict, _without_media):
            with suppress(RequestError):
                body = parsed.kind.of(prepare(parsed.given))
                body.cache_salt = unrendered.keys.salt
                ids, opening = self._ids(body, prompt)
                prompt.keys = TokenKeys(ids, body.cache_salt)
                prompt.settled = max(0, len(ids) - opening)
                prompt.body = body
                prompt.name = conversation_name(body, parsed.headers)
                break
        prompt.keys.chain()
        if prompt.body and parsed.digests:
            earlier = EarlierPrompt(prompt.keys, prompt.settled, prompt.size_bytes)
            self._recent.put(parsed.digests[-1], earlier)
        return prompt

    def delete_response(self, request: Request, response_id: str) -> None:
        """Deletes the router's copy of a stored response, if it has one."""
        with suppress(RequestError):
            self._responses.delete(self._access.salt(request), response_id)

    def _ids(self, body: GenerationBody, prompt: RoutedPrompt) -> tuple[Ids, int]:
        """Returns the token ids, and how many of them are the generation prompt."""
        if isinstance(body, CompletionBody):
            given = body.prompts[0]
            if isinstance(given, str):
                return prompt.renderer.text(given, body.add_special_tokens, body.cache_salt), 1
            return token_array(given, 2**31, "prompt"), 0
        if isinstance(body, ResponsesBody):
            body.recall(self._responses)
        assert isinstance(body, ChatBody | MessagesBody | ResponsesBody)
        prompt.dialogue = body.dialogue()
        return prompt.renderer.chat(prompt.dialogue, body.cache_salt)


def model_name(given: Json) -> str | None:
    """The model that a body names. A value that is not text is left for a replica to refuse."""
    return name if isinstance(name := given.get("model"), str) else None


def model_name_in(data: bytes) -> str | None:
    """The model that the body of any other route names, in JSON or in a form."""
    if data.startswith(b"--"):
        found = _FORM_MODEL.search(data)
        return found[1].decode(errors="replace") if found else None
    with suppress(RequestError):
        return model_name(limits.parse(data))
    return None


def _stored_id(given: Json) -> str | None:
    """The response or item that a body refers to. The last item is enough, since the replica that
    made it has stored the earlier ones too."""

    def is_reference(item: Json) -> bool:
        return item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))

    items = given["input"] if isinstance(given.get("input"), list) else []
    references = (i.get("id") for i in reversed(items) if isinstance(i, dict) and is_reference(i))
    ids = given.get("previous_response_id"), next(references, None)
    return next((each for each in ids if each and isinstance(each, str)), None)


def _without_media(given: Json) -> Json:
    """Replaces each part that is not text with a digest of it."""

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
