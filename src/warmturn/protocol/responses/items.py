"""Converts the input items of the Responses API to messages."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmturn.dialogue import Call, Json, Message, Tool
from warmturn.protocol.body import Items, JsonObject
from warmturn.protocol.content import Content, Part, arguments, message
from warmturn.protocol.tools import ToolSpec, qualified, read_tools
from warmturn.protocol.unsupported import unsupported_error

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp_")


@dataclass(frozen=True)
class ItemHistory:
    """The messages and tools in a list of items. As at OpenAI, `instructions` are not included."""

    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()  # Those that items have added.


class Item(JsonObject):
    """One input or output item, of any type."""

    id: str | None = None
    type: str | None = None
    role: str | None = None
    content: Content = None
    summary: Items[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Json | str | None = None
    input: str | None = None
    output: Content = None
    tools: Items[ToolSpec] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


def extend(past: ItemHistory, items: Sequence[Item]) -> ItemHistory:
    messages = list(past.messages)
    tools = list(past.tools)
    first = messages[-1].origin + 1 if messages else 0
    for index, item in enumerate(items):
        brought = read_tools(item.tools)
        if item.type == "tool_search_output":
            tools += [replace(tool, deferred=True) for tool in brought]
        elif item.type == "additional_tools":
            tools += brought
        if read := _read(item, f"input[{index}]", brought):
            if messages and _continues(messages[-1], read):
                messages.append(_joined(messages.pop(), read))
            else:
                messages.append(replace(read, origin=first + index))
    return ItemHistory(tuple(messages), tuple(tools))


def _read(item: Item, where: str, tools: Sequence[Tool]) -> Message | None:
    match item.type or "message":
        case "message" if item.role:
            return message(item.role, item.content, where)
        case "reasoning":
            parts = item.content or item.summary or []
            text = parts if isinstance(parts, str) else "\n".join(p.text or "" for p in parts)
            return Message("assistant", reasoning=text) if text else None
        case "function_call" | "custom_tool_call" | "tool_search_call" as kind:
            custom = kind == "custom_tool_call"
            given = {"input": item.input or ""} if custom else arguments(item.arguments)
            name = "tool_search" if kind == "tool_search_call" else item.name or ""
            call = Call(item.call_id or "", qualified(name, item.namespace), given)
            return Message("assistant", calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            return message("tool", item.output, where, call_id=item.call_id)
        case "tool_search_output":
            found = "\n".join(json.dumps(tool.spec, ensure_ascii=False) for tool in tools)
            return Message("tool", found, call_id=item.call_id)
        case kind if kind == "additional_tools" or kind.startswith(_HOSTED):
            return None
    raise unsupported_error("input", f"item of type {item.type!r} and role {item.role!r}")


def _continues(reply: Message, more: Message) -> bool:
    """Whether `more` belongs to the same reply. One reply is several items: its reasoning, its text
    and each of its calls."""
    begins_anew = not reply.calls and (more.reasoning or (more.content and reply.content))
    return reply.role == more.role == "assistant" and not begins_anew


def _joined(reply: Message, more: Message) -> Message:
    content = reply.content + more.content
    reasoning = reply.reasoning + more.reasoning
    return replace(reply, content=content, reasoning=reasoning, calls=reply.calls + more.calls)
