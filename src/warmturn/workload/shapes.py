"""Turns recorded messages and tools of any API into those of OpenAI's chat API.

That is what `bench` sends and `plan` counts. Every function here raises ValueError at bad input.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from warmturn.dialogue import SYSTEM_ROLES, Json
from warmturn.workload.conversation import Message

_MEDIA = ("image_url", "input_audio", "audio_url", "video_url", "file")  # as chat names its parts
_LEFT_OUT = "[An image or a file was left out.]"

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SPEAKERS = {  # ShareGPT's
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_FIELDS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "reasoning")
_OTHER_MEDIA = ("image", "document", "input_image", "input_file")
# Claude Code begins its system prompt with this line, which differs between requests.
# The server leaves it out.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")


def text_of(message: Message) -> str:
    """Returns the text of a message that this module has converted, without images or files."""
    if isinstance(content := message["content"] or "", str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def has_media(message: Message) -> bool:
    """Whether it has, or had, an image or a file."""
    parts = message["content"] if isinstance(message["content"], list) else []
    return any(part.get("text", _LEFT_OUT) == _LEFT_OUT for part in parts)


def from_chat(index: int, given: Any) -> list[Message]:
    """Converts an OpenAI or Anthropic message. Each Anthropic tool result becomes a message.

    It leaves out the keys that loggers add and the nulls that SDKs dump, which servers may refuse.
    """
    named = given.get("role") if isinstance(given, dict) else None
    if (role := str(named).strip().lower()) not in _ROLES:
        found = "" if named is None else f", not {named!r:.60}"
        raise ValueError(f'message {index} needs a "role", one of {", ".join(_ROLES)}{found}')
    content = given.get("content")
    if not isinstance(content, str | list) and (content, role) != (None, "assistant"):
        raise ValueError(f'message {index} needs a "content": text, or a list of parts')
    others = {key: given[key] for key in _FIELDS if given.get(key) not in (None, [])}
    if role in SYSTEM_ROLES:
        return [{"role": role, "content": _without_billing(_content(content))} | others]
    if not (isinstance(content, list) and content):
        return [{"role": role, "content": content} | others]
    if role == "assistant":
        return [_reply(content) | others]
    messages = []
    for are_results, blocks in groupby(content, lambda block: _kind(block) == "tool_result"):
        if are_results:
            messages += [_result(each.get("tool_use_id"), each.get("content")) for each in blocks]
        else:
            messages.append({"role": role, "content": _content(list(blocks))} | others)
    return messages


def from_sharegpt(index: int, given: Any) -> list[Message]:
    """Converts one item of a ShareGPT `conversations` list."""
    if not (isinstance(given, dict) and "from" in given):
        return from_chat(index, given)
    speaker = str(given["from"]).strip().lower()
    text = given.get("value")
    if (role := _SPEAKERS.get(speaker, speaker)) not in _ROLES:
        raise ValueError(f'message {index} is "from" {speaker!r:.60}, and not from human or gpt')
    if not isinstance(text, str):
        raise ValueError(f'message {index} needs a "value" that is text')
    if speaker == "function_call":
        with suppress(ValueError, KeyError, TypeError):  # it then stays text
            asked = json.loads(text)
            calls = [
                _call(None, each["name"], each["arguments"])
                for each in (asked if isinstance(asked, list) else [asked])
            ]
            return [{"role": role, "content": None, "tool_calls": calls}]
    return [{"role": role, "content": text}]


def from_items(items: Any) -> list[Message]:
    """Converts the `input` or `output` of the Responses API, and merges the items of one reply."""
    if not isinstance(items, list):
        return from_chat(0, {"role": "user", "content": items})
    messages: list[Message] = []
    for index, item in enumerate(items):
        for message in _from_item(index, item):
            if messages and _is_one_reply(last := messages[-1], message):
                calls = [*last.get("tool_calls", []), *message.get("tool_calls", [])]
                last["content"] = last["content"] or message["content"]
                last |= {"tool_calls": calls} if calls else {}
            else:
                messages.append(message)
    return messages


def tools(given: Any) -> Iterator[Json]:
    """Hosted and deferred tools are left out, as the server leaves them out of the prompt."""
    with suppress(ValueError):  # ShareGPT has them as a string
        given = json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, list) or not all(isinstance(tool, dict) for tool in given):
        raise ValueError('"tools" must be a list of objects')
    for tool in given:
        kind = tool.get("type")
        if tool.get("defer_loading"):
            continue
        if "function" in tool or "custom" in tool:
            yield {key: value for key, value in tool.items() if key != "cache_control"}
        elif kind == "namespace":
            yield from tools(tool.get("tools", []))
        elif kind in (None, "function", "custom"):
            if not isinstance(tool.get("name"), str):
                raise ValueError('each of "tools" needs a "name"')
            schema = tool.get("parameters", tool.get("input_schema"))
            fields = {"name": tool["name"], "description": tool.get("description")}
            fields |= {"parameters": schema}
            function = {key: value for key, value in fields.items() if value is not None}
            yield {"type": "function", "function": function}


def _from_item(index: int, item: Any) -> list[Message]:
    kind = str(_kind(item) or "message")
    if kind == "message":
        return from_chat(index, item)
    if kind == "reasoning":
        text = text_of({"content": _content(item.get("content") or item.get("summary"))})
        return [{"role": "assistant", "content": None, "reasoning_content": text}] if text else []
    if kind.endswith("_call"):
        arguments = item.get("arguments") or {"input": item.get("input", item.get("action"))}
        call = _call(item.get("call_id"), item.get("name") or kind, arguments)
        return [{"role": "assistant", "content": None, "tool_calls": [call]}]
    if kind.endswith("_output"):
        return [_result(item.get("call_id"), item.get("output", item.get("tools")))]
    raise ValueError(f"item {index} is of the type {kind!r:.60}, whose text the file does not hold")


def _is_one_reply(reply: Message, more: Message) -> bool:
    begins_anew = "reasoning_content" in more or (more["content"] and reply["content"])
    return bool(reply["role"] == more["role"] == "assistant" and not begins_anew)


def _reply(blocks: list[Any]) -> Message:
    parts = []
    thoughts = []
    calls = []
    for block in blocks:
        if _kind(block) == "tool_use":
            calls.append(_call(block.get("id"), block.get("name"), block.get("input") or {}))
        elif _kind(block) == "thinking":
            thoughts.append(str(block.get("thinking") or ""))
        elif _kind(block) != "redacted_thinking":
            parts.append(block)
    others = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    reply = {"role": "assistant", "content": _content(parts) or None}
    return reply | {key: value for key, value in others.items() if value}


def _call(call_id: Any, name: Any, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": text}}


def _result(call_id: Any, content: Any) -> Message:
    return {"role": "tool", "content": _content(content), "tool_call_id": call_id or ""}


def _content(given: Any) -> str | list[Json]:
    if not given or isinstance(given, str):
        return given or ""
    return [_part(each) for each in (given if isinstance(given, list) else [given])]


def _part(given: Any) -> Json:
    """A part of an unknown type counts as its JSON, so that no text is lost in silence."""
    kind = _kind(given)
    fields = given if isinstance(given, dict) else {"text": given}
    if kind in _MEDIA and kind in fields:
        return {"type": kind, kind: fields[kind]}
    source = fields.get("source")
    text = source.get("data") if _kind(source) == "text" and source else fields.get("text")
    if isinstance(text, str):
        return {"type": "text", "text": text}
    if source and _kind(source) == "content":
        return {"type": "text", "text": text_of({"content": _content(source.get("content"))})}
    if kind in (*_MEDIA, *_OTHER_MEDIA) or "image" in fields:
        return {"type": "text", "text": _LEFT_OUT}
    kept = {key: value for key, value in fields.items() if key != "cache_control"}
    return {"type": "text", "text": json.dumps(kept, ensure_ascii=False)}


def _without_billing(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return _BILLING_LINE.sub("", content)
    if billing := _BILLING_LINE.match(text := content[0].get("text", "")):
        rest = text[billing.end() :]
        return [{"type": "text", "text": rest}, *content[1:]] if rest else content[1:]
    return content


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None
