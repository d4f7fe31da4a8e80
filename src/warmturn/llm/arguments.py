"""Reads a call's arguments as the bodies of HTTP requests, so that both mean the same."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, NamedTuple

from pydantic import BaseModel

from warmturn.engine.options import EngineOptions
from warmturn.errors import RequestError, SetupError
from warmturn.protocol.completions.bodies import ChatBody, ChoicesBody, CompletionBody

Messages = Sequence[Mapping[str, Any]]
TextOrIds = str | Sequence[int]

_NAMES = ("session_id", "prompt_cache_key")
_LOGPROBS = "every result has the `logprobs` of its own tokens"
_STREAM = "call `stream` instead"
_IDS = "every result has `token_ids`"
_HTTP_ONLY = {
    "model": "this object has one model",
    "n": "give a list that repeats the prompt",
    "echo": "a result has the `prompt_token_ids`",
    "logprobs": _LOGPROBS,
    "top_logprobs": _LOGPROBS,
    "stream": _STREAM,
    "stream_options": _STREAM,
    "return_token_ids": _IDS,
    "return_tokens_as_token_ids": _IDS,
}


class Bodies(NamedTuple):
    """A body for each prompt of a call."""

    each: list[ChoicesBody]
    is_list: bool  # whether the call gave a list of prompts, and so gets a list


def engine_options(given: Mapping[str, Any]) -> EngineOptions:
    """Checks the keywords of `LLM(...)`."""
    known = [field.name for field in fields(EngineOptions)]
    for name in given:
        if name not in known:
            raise SetupError(f"{name} is not an option of a model{_suggestion(name, known)}")
    return EngineOptions(**given)


def chat_bodies(messages: Any, options: Mapping[str, Any]) -> Bodies:
    """Reads one conversation, or a list of them."""
    given = _fields(ChatBody, "messages", options)
    shape = given.get("response_format")
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        given["response_format"] = {"type": "json_schema", "schema": shape.model_json_schema()}
    is_list = isinstance(_first(messages), list | tuple)
    prompts = [{"messages": each} for each in (messages if is_list else [messages])]
    return Bodies(_bodies(ChatBody, prompts, given), is_list)


def completion_bodies(prompt: Any, options: Mapping[str, Any]) -> Bodies:
    """Reads one text or sequence of token ids, or a list of them."""
    given = {"max_tokens": None} | _fields(CompletionBody, "prompt", options)
    prompt = _plain(prompt)
    is_list = isinstance(_first(prompt), str | list)
    prompts = [{"prompt": each} for each in (prompt if is_list else [prompt])]
    if any(isinstance(_first(each["prompt"]), str | list) for each in prompts):
        raise RequestError("each prompt must be a text or a list of token ids", param="prompt")
    return Bodies(_bodies(CompletionBody, prompts, given), is_list)


def stream_bodies(prompt: Any, options: Mapping[str, Any]) -> Bodies:
    """Reads one conversation, text or sequence of token ids."""
    read = chat_bodies if isinstance(_first(prompt), Mapping) else completion_bodies
    if isinstance(_first(prompt), str | list | tuple) or (bodies := read(prompt, options)).is_list:
        raise RequestError("a stream takes one prompt, and not a list of them", param="prompt")
    return bodies


def _fields(kind: type[ChoicesBody], prompt: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses an unknown keyword, which HTTP would ignore. None leaves a field at its default."""
    known = {*kind.model_fields, *_NAMES} - {prompt, *_HTTP_ONLY}
    for name in options:
        if name in known:
            continue
        if name in _HTTP_ONLY:
            message = f"{name} is an option of the HTTP API only; {_HTTP_ONLY[name]}"
        elif name in ChatBody.model_fields:
            message = f"{name} is an option of a chat, and this prompt is not a list of messages"
        else:
            message = f"{name} is not an option of this call{_suggestion(name, known)}"
        raise RequestError(message, code="unsupported_parameter", param=name)
    return {name: value for name, value in options.items() if value is not None}


def _bodies(
    kind: type[ChoicesBody], prompts: list[dict[str, Any]], given: dict[str, Any]
) -> list[ChoicesBody]:
    names = given.get("session_id")
    if not isinstance(names, list | tuple):
        names = [names] * len(prompts)
    if len(names) != len(prompts):
        message = f"session_id lists {len(names)} names, and needs {len(prompts)}: one a prompt"
        raise RequestError(message, param="session_id")
    return [
        kind.of(given | prompt | {"session_id": name})
        for prompt, name in zip(prompts, names, strict=True)
    ]


def _first(items: Any) -> Any:
    return (
        items[0] if isinstance(items, Sequence) and items and not isinstance(items, str) else None
    )


def _plain(prompt: Any) -> Any:
    """Turns arrays, tensors, tuples and ranges into lists of Python's own numbers."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes):
        return [each if type(each) is int else _plain(each) for each in prompt]
    return prompt


def _suggestion(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]}?" if close else ""
