"""Reshapes a dialogue into what gpt-oss's template takes without raising or mislabelling."""

import json
from collections.abc import Iterable, Iterator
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
from warmturn.chat.plain_schemas import with_note
from warmturn.chat.schemas import of_type
from warmturn.dialogue import Call, Json, Message

# The model cannot be told not to reason, so with this it is shown as having done so already.
EMPTY_ANALYSIS = ANALYSIS + END + ASSISTANT


def fit_messages(messages: Iterable[Message]) -> Iterator[Message]:
    """The template shows one call of a message, and credits each result to the call before it.
    So every call is put just before its result. Each result must have one."""
    waiting: list[Call] = []
    reply: Message | None = None  # that made them, less what has been shown of it
    for message in messages:
        if message.role == "tool" and reply and waiting:
            call = next((each for each in waiting if each.id == message.call_id), waiting[0])
            waiting.remove(call)
            yield replace(reply, calls=(call,))
            reply = Message("assistant", origin=message.origin)
        else:
            yield from _unanswered(reply, waiting)
            waiting = []
        if message.role == "assistant":
            waiting = list(message.calls)
            message = _reply(message)
            reply = message if waiting else None
        if message is not reply:
            yield message
    yield from _unanswered(reply, waiting)


def fit_tool(tool: Json) -> Json:
    """The template adds a description, and the default of a choice, to a string."""
    function = {"description": ""} | tool["function"]
    if isinstance(given := function.get("parameters", {}).get("properties"), dict):
        properties = {key: _with_default_as_text(_with_items(each)) for key, each in given.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def without_markers(message: Message) -> Message:
    """A client may send a reply back with its channels in it, at which the template raises."""
    if message.role != "assistant":
        return message
    given = message.reasoning or message.extra.get("thinking")
    reasoning = _unmarked(given if isinstance(given, str) else "")
    return replace(message, content=_unmarked(message.content), reasoning=reasoning, extra={})


def _unanswered(reply: Message | None, calls: list[Call]) -> Iterator[Message]:
    if reply:
        for index, call in enumerate(calls):
            yield replace(reply, content="" if index else reply.content, calls=(call,))


def _reply(message: Message) -> Message:
    reasoning = message.reasoning
    text = message.content
    if not message.calls:
        extra = {"thinking": reasoning} if reasoning else {}
        return replace(message, reasoning="", extra=extra)
    # Beside a call it takes one text, as analysis. A preamble follows as the model wrote it.
    content = (END + ASSISTANT + COMMENTARY).join(filter(None, [reasoning, text]))
    return replace(message, content=content, reasoning="")


def _unmarked(text: str) -> str:
    return without_markup(text).strip() if ANALYSIS in text or FINAL in text else text


def _with_items(schema: Any) -> Any:
    """The template prints a list of all but the smallest objects as `any[]`."""
    if not _lists_objects(schema):
        return schema
    return with_note(schema, "Schema", {k: v for k, v in schema.items() if k != "description"})


def _lists_objects(schema: Any, is_item: bool = False) -> bool:
    if not isinstance(schema, dict):
        return False
    properties = of_type(schema, "properties", dict).values()
    if is_item and (properties or isinstance(schema.get("type"), list)):
        return True
    return _lists_objects(schema.get("items"), True) or any(map(_lists_objects, properties))


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
