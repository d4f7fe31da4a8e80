"""Reads one record of messages: a conversation, or the body of a request with what was logged."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

from xxhash import xxh3_128_intdigest

from warmturn.dialogue import SYSTEM_ROLES, Json
from warmturn.workload import shapes, timestamps
from warmturn.workload.conversation import Message
from warmturn.workload.jsonfile import Record

MOST_MESSAGES = 10_000  # as in a request to the server
MOST_CHARACTERS = 64 << 20  # of text in a record, or about 16 million tokens

_T = TypeVar("_T")

_WRAPPERS = ("request", "body", "params", "request_body", "requestBody")  # that hold a body
_RESPONSES = ("response", "response_body", "responseBody")
_OPTIONS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "stream", "temperature")
_ROUTES = ("url", "path", "endpoint")
_UNCACHED_ROUTES = ("/embeddings", "/moderations", "/count_tokens", "/models", "/health")


@dataclass(frozen=True, slots=True)
class Transcript:
    """The messages of one record. Equal messages are one object, across all records."""

    source: Record  # without its value
    messages: list[Message]  # in the shape of OpenAI's chat API
    ends: list[int]  # of prompts: where a user or a tool is answered, or is waiting
    tools: tuple[Json, ...]
    times_s: dict[int, float]  # of the messages that have one, by index
    sent_s: float | None
    answered_s: float | None
    reply: Message | None  # from a logged response
    salt: str | None
    model: str | None
    is_request: bool | None  # None if only the other records can tell
    has_options: bool  # such as `max_tokens`, which a request has and a conversation seldom does


def is_transcript(value: Any) -> bool:
    """Whether the value has one of the shapes that `TranscriptReader` reads."""
    if not isinstance(value, dict):
        return isinstance(value, list)
    body = _layers(value)[-1]
    has_prompt = ("input" in body or "prompt" in body) and ("model" in body or body is not value)
    return "messages" in body or "conversations" in body or has_prompt or _is_uncached(value)


def _is_uncached(record: Json) -> bool:
    """Whether a logged request is for a route that uses no KV cache. It may have no body."""
    routes = (str(layer.get(name)) for layer in _layers(record) for name in _ROUTES)
    return any(route.partition("?")[0].endswith(_UNCACHED_ROUTES) for route in routes)


class TranscriptReader:
    """Reads the records of one trace. A log repeats each history, which is kept only once."""

    def __init__(self) -> None:
        self._known: dict[int, Any] = {}
        self._histories: dict[str, list[Message]] = {}  # by the id of a response
        self.media_messages = 0  # distinct ones that have an image or a file

    def read(self, record: Record) -> Transcript | None:
        """Returns None for a valid record that asks a model for no reply."""
        with record.blamed():
            if not is_transcript(record.value):
                raise ValueError(
                    'expected a list of messages, or an object with one under "messages"'
                )
            outer = record.value if isinstance(record.value, dict) else {"messages": record.value}
            if _is_uncached(outer):
                return None
            return self._transcript(replace(record, value=None), _layers(outer))

    def _transcript(self, source: Record, layers: list[Json]) -> Transcript | None:
        outer = layers[0]
        body = layers[-1]
        is_sharegpt = "conversations" in body and "messages" not in body
        system, history, times_s = self._messages(body)
        messages = system + history
        if not (ends := _prompt_ends(messages)):
            if is_sharegpt:  # the published sets have many such
                return None
            raise ValueError("no user or tool message to answer")
        response = _nested(outer, _RESPONSES) or {}
        response = _nested(response, ("body",)) or response
        reply = next(map(self._kept_message, _replies(response)), None)
        if isinstance(response.get("id"), str) and "output" in response:
            self._histories[response["id"]] = [*history, reply] if reply else history
        is_request = body is not outer or bool(response) or "messages" not in body
        is_request &= not is_sharegpt
        tools = tuple(shapes.tools(body.get("tools") or body.get("functions") or []))
        sent_s = next((each for each in map(timestamps.start_s, layers) if each is not None), None)
        salt, model = (body.get(name) for name in ("cache_salt", "model"))
        return Transcript(
            source,
            messages,
            ends,
            tuple(self._kept(tools, tools)[0]),
            {len(system) + index: time_s for index, time_s in times_s.items()},
            sent_s,
            timestamps.end_s(outer),
            reply,
            salt if isinstance(salt, str) else None,
            model if isinstance(model, str) else None,
            is_request if is_request or is_sharegpt else None,
            any(name in body for name in _OPTIONS) or (sent_s is not None and "model" in body),
        )

    def _messages(self, body: Json) -> tuple[list[Message], list[Message], dict[int, float]]:
        """Any system prompt that is given apart, the other messages, and the times of those."""
        times_s: dict[int, float] = {}
        history: list[Message] = []
        earlier: list[Message] = []
        if "messages" in body:
            history, times_s = _listed(body, "messages", shapes.from_chat)
        elif "conversations" in body:
            history, times_s = _listed(body, "conversations", shapes.from_sharegpt)
        else:
            earlier = self._earlier(body.get("previous_response_id"))
            given = body.get("input", body.get("prompt"))
            if "input" not in body and not isinstance(given, str):
                raise ValueError('"prompt" must be one text')
            _check_count(len(earlier) + (len(given) if isinstance(given, list) else 1))
            history = shapes.from_items(given)
        told = body.get("system") or body.get("instructions")
        system = shapes.from_chat(0, {"role": "system", "content": told}) if told else []
        size = sum(len(shapes.text_of(each)) for each in system + history)
        if size > MOST_CHARACTERS:
            raise ValueError(
                f"it has {size:,} characters of text; the limit is {MOST_CHARACTERS:,}"
            )
        kept = list(map(self._kept_message, history))
        return list(map(self._kept_message, system)), earlier + kept, times_s

    def _earlier(self, response_id: Any) -> list[Message]:
        if response_id and str(response_id) not in self._histories:
            raise ValueError(
                f"its history is in the response {response_id!r:.60}, "
                'which no earlier line has under "response"'
            )
        return self._histories[str(response_id)] if response_id else []

    def _kept_message(self, message: Message) -> Message:
        """Returns the one shared copy of this message. Text is compared without regard to its
        parts, because clients switch between a string and a list of parts to move a cache
        breakpoint."""
        has_media = shapes.has_media(message)
        key = message if has_media else message | {"content": shapes.text_of(message)}
        kept, is_new = self._kept(message, key)
        self.media_messages += has_media and is_new
        return kept

    def _kept(self, value: _T, key: Any) -> tuple[_T, bool]:
        """The first value that had this key, and whether that is this one."""
        digest = xxh3_128_intdigest(json.dumps(key).encode())
        if is_new := digest not in self._known:
            # Half of a surrogate pair becomes U+FFFD, as it does in the server.
            text = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
            self._known[digest] = json.loads(text.decode("utf-16", "replace"))
        return self._known[digest], is_new


def _layers(outer: Json) -> list[Json]:
    """Whatever a logger or a batch file has wrapped around a request's body, and then the body."""
    if "messages" in outer or "conversations" in outer:
        return [outer]
    inner = _nested(outer, _WRAPPERS)
    return [outer, *_layers(inner)] if inner else [outer]


def _nested(holder: Json, names: tuple[str, ...]) -> Json | None:
    """The object under the first of these names. A proxy may have logged it as a string."""
    for name in names:
        value = holder.get(name)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                continue
        if isinstance(value, dict):
            return value
    return None


def _listed(
    body: Json, name: str, convert: Callable[[int, Any], list[Message]]
) -> tuple[list[Message], dict[int, float]]:
    if not isinstance(body[name], list):
        raise ValueError(f'"{name}" must be a list')
    _check_count(len(body[name]))
    messages: list[Message] = []
    times_s: dict[int, float] = {}
    for index, given in enumerate(body[name]):
        start = len(messages)
        messages += convert(index, given)
        if (time_s := timestamps.start_s(given)) is not None:
            times_s |= dict.fromkeys(range(start, len(messages)), time_s)
    return messages, times_s


def _check_count(messages: int) -> None:
    if messages > MOST_MESSAGES:
        raise ValueError(f"it has {messages:,} messages; the limit is {MOST_MESSAGES:,}")


def _replies(response: Json) -> list[Message]:
    """Returns the reply in a response of any of the three APIs. An error has none."""
    choices = response.get("choices")
    first = choices[0] if isinstance(choices, list) and choices else None
    if isinstance(first, dict) and isinstance(first.get("message"), dict):
        return shapes.from_chat(0, first["message"] | {"role": "assistant"})
    if isinstance(response.get("output"), list):
        return shapes.from_items(response["output"])
    return shapes.from_chat(0, response) if response.get("role") == "assistant" else []


def _prompt_ends(messages: list[Message]) -> list[int]:
    roles = [*(message["role"] for message in messages), "assistant"]
    first = next(index for index, role in enumerate(roles) if role not in SYSTEM_ROLES)
    return [
        end
        for end, (last, following) in enumerate(pairwise(roles), 1)
        if following == "assistant" and last != "assistant" and end > first
    ]
