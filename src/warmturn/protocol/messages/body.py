"""The request body of Anthropic's Messages API."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Call, Dialogue, Json, Message, Tool
from warmturn.errors import RequestError
from warmturn.protocol.body import GenerationBody, Items, JsonObject
from warmturn.protocol.content import Content, Part, message
from warmturn.protocol.reasoning import TemplatedBody, without_old_reasoning
from warmturn.protocol.tools import ToolSpec, form, read_schema, read_tools
from warmturn.protocol.unsupported import Unsupported, refuse_unsupported, unsupported_error
from warmturn.request import Request

THREAD_UNSUPPORTED = "thread_unsupported_request"  # at which clients send the whole history

_MODES = {"any": "required", "tool": "required"}
_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "server_tool_use", "mcp_tool_use")


class _ContentBlock(Part):
    """One block of a message's content, of any type."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    status: str | None = None


class _ToolResult(JsonObject):
    """The content of a `tool_result` block."""

    content: Content = None


class _OutputConfig(JsonObject):
    """The `output_config` of a body or of a message."""

    format: Json | None = None
    effort: str | None = None


class _AnthropicMessage(JsonObject):
    """One of the body's `messages`."""

    role: str
    content: str | Items[_ContentBlock] = ""
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: _OutputConfig | None = None


class _AnthropicToolChoice(JsonObject):
    """The `tool_choice` field."""

    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thread(JsonObject):
    """The `thread` field, which asks the server to hold the conversation."""

    type: str


class _KeptThinking(JsonObject):
    """How many turns keep their thinking after an edit."""

    type: str
    value: Annotated[int, Field(ge=1)] = 1


class _ContextEdit(JsonObject):
    """One of the edits in `context_management`."""

    type: str
    keep: Literal["all"] | _KeptThinking = _KeptThinking(type="thinking_turns")


class _ContextManagement(JsonObject):
    """The `context_management` field."""

    edits: Items[_ContextEdit] = Field(default_factory=list)


class MessagesBody(GenerationBody, TemplatedBody):
    """The body of `/v1/messages`."""

    UNSUPPORTED: ClassVar[Unsupported] = {
        "mcp_servers": ([],),
        "compaction": (),
        "container": (),
        "resumption": ({"type": "disabled"},),
    }

    messages: Annotated[Items[_AnthropicMessage], Field(min_length=1)]
    system: Content = None
    tools: Items[ToolSpec] | None = None
    tool_choice: _AnthropicToolChoice | None = None
    stop_sequences: Items[str] | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None
    thread: _Thread | None = None
    context_management: _ContextManagement | None = None

    def requests(
        self, tokenizer: Tokenizer, template: ChatTemplate, context: int = sys.maxsize
    ) -> list[Request]:
        dialogue = self.dialogue()
        choice = self.tool_choice or _AnthropicToolChoice()
        config = self.output_config or _OutputConfig()
        refuse_unsupported(config.model_extra, {"task_budget": ()}, "output_config.")
        given = config.format or self.output_format
        named = choice.type == "tool"
        reply_form = form(
            dialogue.tools,
            _MODES.get(choice.type, choice.type),
            [choice.name] if named else None,
            not (named or choice.disable_parallel_tool_use),
            read_schema(given, "output_config"),
        )
        sampling = self._sampling(stop=self.stop_sequences or self.stop)
        return [Request(template.render(dialogue), sampling, form=reply_form)]

    def dialogue(self) -> Dialogue:
        """Converts the body to a `Dialogue`, in which `system` counts as message 0."""
        if self.thread and self.thread.type != "create":
            text = "thread: no conversation is held here, so send the whole history"
            raise RequestError(text, code=THREAD_UNSUPPORTED, param="thread")
        tools = read_tools(self.tools)
        system = message("system", self.system, "system")
        messages = [system] if system.content else []
        first = len(messages)
        for index, each in self._shown():
            read = _read(each, f"messages[{index}]", tools)
            messages += [replace(one, origin=first + index) for one in read]
        if not messages:
            raise RequestError("messages: none has any content", param="messages")
        last = messages[-1]
        continues = last.role == "assistant" and bool(last.content.strip()) and not last.calls
        configs = [self.output_config, *(each.output_config for each in self.messages)]
        effort = next((each.effort for each in reversed(configs) if each and each.effort), None)
        variables = self._variables(effort, thinks_unasked=False)
        return Dialogue(self._edited(tuple(messages)), tools, variables, not continues, continues)

    def _shown(self) -> Iterator[tuple[int, _AnthropicMessage]]:
        """Yields the messages, except those that have been cleared or that only set the effort."""
        last_user = max(
            (i for i, each in enumerate(self.messages) if each.role == "user"), default=0
        )
        for index, each in enumerate(self.messages):
            is_cleared = each.clear_at == "next_user_message" and index < last_user
            if not (is_cleared or (each.role == "system" and not each.content)):
                yield index, each

    def _edited(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        for edit in self.context_management.edits if self.context_management else ():
            if not edit.type.startswith("clear_thinking"):
                raise unsupported_error("context_management", f"edit of type {edit.type[:99]!r}")
            if isinstance(edit.keep, _KeptThinking) and edit.keep.type != "all":
                messages = without_old_reasoning(messages, edit.keep.value)
        return messages


def _read(given: _AnthropicMessage, where: str, tools: tuple[Tool, ...]) -> Iterator[Message]:
    if isinstance(given.content, str) or not given.content:
        yield message(given.role, given.content, where)
    elif given.role == "assistant":
        yield _reply(given.content, where)
    else:
        for are_results, run in groupby(given.content, lambda block: block.type == "tool_result"):
            if are_results:
                yield from (_result(block, where, tools) for block in run)
            else:
                yield message(given.role, list(run), where)


def _reply(blocks: list[_ContentBlock], where: str) -> Message:
    """Converts an assistant's blocks. Hosted tools' calls and results are skipped, as the tools
    are."""
    texts = [b for b in blocks if b.type not in _NOT_TEXT and not b.type.endswith("_tool_result")]
    reasoning = "\n".join(block.thinking for block in blocks if block.type == "thinking")
    calls = tuple(Call(b.id, b.name, b.input or {}) for b in blocks if b.type == "tool_use")
    reply = message("assistant", texts, where, reasoning=reasoning, calls=calls)
    return _ending_in_breakpoint(reply) if blocks[-1].cache_control else reply


def _result(block: _ContentBlock, where: str, tools: tuple[Tool, ...]) -> Message:
    content = _ToolResult.of({"content": block.content}, "messages").content
    parts = [Part(type="text", text=content)] if isinstance(content, str) else content or []
    parts = [_found(part, tools) if part.type == "tool_reference" else part for part in parts]
    if block.is_error or block.status == "failed":
        parts.insert(0, Part(type="text", text="The tool failed."))
    result = message("tool", parts, where, call_id=block.tool_use_id)
    return _ending_in_breakpoint(result) if block.cache_control else result


def _found(reference: Part, tools: tuple[Tool, ...]) -> Part:
    """Describes a deferred tool where it was found, so that the prompt's list of tools is
    unchanged."""
    name = (reference.model_extra or {}).get("tool_name")
    spec = next((tool.spec for tool in tools if tool.name == name), {"name": name})
    return Part(type="text", text=json.dumps(spec, ensure_ascii=False))


def _ending_in_breakpoint(read: Message) -> Message:
    return replace(read, breakpoints=tuple(sorted({*read.breakpoints, len(read.content)})))
