"""Reshapes a dialogue into what gpt-oss's template takes without raising or mislabelling."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from warmturn.chat.harmony.markup import (
    ANALYSIS,
    ASSISTANT,
    COMMENTARY,
    END,
    FINAL,
    without_markup,
)
from warmturn.dialogue import Call, Json, Message

_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def fit_messages(messages: Iterable[Message]) -> Iterator[Message]:
    """The template shows one call of a message, and credits each result to the call before it.
    So every call is put just before its result."""
    waiting: list[Call] = []
    reply: Message | None = None  # that made them, less what has been shown of it
    for message in messages:
        if message.role == "tool" and reply and waiting:
            call = next((each for each in waiting if each.id == message.call_id), waiting[0])
            waiting.remove(call)
            yield replace(reply, calls=(call,))
            reply = Message("assistant", origin=message.origin)
        elif message.role == "tool" and not reply:
            content = f"<tool_response>\n{message.content}\n</tool_response>"
            message = Message("user", content, origin=message.origin)
        else:
            yield from _unanswered(reply, waiting)
            waiting = []
        if message.role == "assistant":
            message, waiting = _reply(message), list(message.calls)
            reply = message if waiting else None
        if message is not reply:
            yield message
    yield from _unanswered(reply, waiting)


def fit_tool(tool: Json) -> Json:
    """The template adds a description, and the default of a choice, to a string."""
    function = {"description": ""} | tool["function"]
    if isinstance(given := function.get("parameters", {}).get("properties"), dict):
        properties = {key: _with_default_as_text(schema) for key, schema in given.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def fit_effort(variables: Mapping[str, Any]) -> tuple[Json, str]:
    """The variables, and what follows the generation prompt. The model knows three efforts and
    cannot be told not to reason, so it is shown as having done so already."""
    is_off = variables.get("enable_thinking") is False
    implied = "none" if is_off else variables.get("output_effort")
    effort = variables.get("reasoning_effort") or implied
    level = {"reasoning_effort": _NEAREST_EFFORT.get(str(effort), effort)} if effort else {}
    return {**variables, **level}, ANALYSIS + END + ASSISTANT if is_off else ""


def _unanswered(reply: Message | None, calls: list[Call]) -> Iterator[Message]:
    if reply:
        for index, call in enumerate(calls):
            yield replace(reply, content="" if index else reply.content, calls=(call,))


def _reply(message: Message) -> Message:
    given = message.reasoning or message.extra.get("thinking")
    reasoning, text = _unmarked(given if isinstance(given, str) else ""), _unmarked(message.content)
    if not message.calls:
        extra = {"thinking": reasoning} if reasoning else {}
        return replace(message, content=text, reasoning="", extra=extra)
    # Beside a call it takes one text, as analysis. A preamble follows as the model wrote it.
    content = (END + ASSISTANT + COMMENTARY).join(filter(None, [reasoning, text]))
    return replace(message, content=content, reasoning="", extra={})


def _unmarked(text: str) -> str:
    return without_markup(text).strip() if ANALYSIS in text or FINAL in text else text


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
