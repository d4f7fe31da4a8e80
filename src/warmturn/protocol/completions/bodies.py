"""The request bodies of chat and text completions, and of `/tokenize` and `/detokenize`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, StrictInt

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Call, Dialogue, Json, Message
from warmturn.errors import RequestError
from warmturn.protocol import content as contents
from warmturn.protocol.body import GenerationBody, Items, JsonObject, RequestBody
from warmturn.protocol.reasoning import TemplatedBody
from warmturn.protocol.tools import ToolChoice, ToolSpec, openai_form, read_schema, read_tools
from warmturn.protocol.unsupported import refuse_unsupported
from warmturn.request import MAX_CHOICES, MAX_LOGPROBS, Prompt, Request

# OpenCode moves a tool's images to a user message that begins so.
_TOOL_MEDIA = "Attached media from tool result"


class _Invocation(JsonObject):
    """The name and the arguments in a tool call."""

    name: str
    arguments: Json | str | None = None
    input: str | None = None  # of a custom tool


class _ToolCall(JsonObject):
    """One of an assistant message's `tool_calls`."""

    id: str | int | None = None
    function: _Invocation | None = None
    custom: _Invocation | None = None

    def read(self) -> Call:
        # Templates also take a call that is not nested.
        given = self.function or self.custom or _Invocation.of(self.model_extra, "tool_calls")
        arguments = {"input": given.input} if self.custom else contents.arguments(given.arguments)
        return Call(str(self.id or ""), given.name, arguments)


class _ChatMessage(JsonObject):
    """One of a chat's `messages`."""

    role: str
    content: contents.Content = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: Items[_ToolCall] | None = None
    tool_call_id: str | int | None = None
    function_call: _Invocation | None = None  # as calls were written before there were tools
    refusal: str | None = None
    cache_control: Any = None

    def read(self, index: int) -> Message:
        refuse_unsupported(self.model_extra, {"audio": ()}, f"messages[{index}].")
        role = "tool" if self.role == "function" else self.role
        calls = self.tool_calls or ([_ToolCall(function=c)] if (c := self.function_call) else [])
        parts = self.content if isinstance(self.content, list) else []
        from_tool = parts and (parts[0].text or "").startswith(_TOOL_MEDIA)
        reasoning = self.reasoning if isinstance(self.reasoning, str) else ""
        # To Qwen's templates, empty reasoning says that none is to be looked for in the content.
        extra = (self.model_extra or {}) | {"reasoning_content": self.reasoning_content}
        message = contents.message(
            "tool" if from_tool else role,
            self.content or self.refusal,
            f"messages[{index}]",
            reasoning=self.reasoning_content or reasoning,
            calls=tuple(call.read() for call in calls),
            call_id=str(self.tool_call_id or ""),
            origin=index,
            extra={key: value for key, value in extra.items() if value is not None},
        )
        if self.cache_control:
            message = replace(message, breakpoints=(*message.breakpoints, len(message.content)))
        return replace(message, role=role)


class ConversationBody(TemplatedBody):
    """A body with chat messages, and the fields that decide how they are rendered."""

    messages: Annotated[Items[_ChatMessage], Field(min_length=1)] | None = None
    tools: Items[ToolSpec] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def dialogue(self) -> Dialogue:
        if self.messages is None:
            raise RequestError("messages: Field required", param="messages")
        continues = bool(self.continue_final_message)
        opens = self.add_generation_prompt
        return Dialogue(
            tuple(message.read(index) for index, message in enumerate(self.messages)),
            read_tools(self.tools),
            self._variables(),
            not continues if opens is None else opens,
            continues,
        )


class _StreamOptions(JsonObject):
    """The `stream_options` field."""

    include_usage: bool | None = None


class ChoicesBody(GenerationBody):
    """The fields that chat and text completions share."""

    n: int | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class ChatBody(ChoicesBody, ConversationBody):
    """The body of `/v1/chat/completions`."""

    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    separate_reasoning: bool | None = None

    def requests(
        self, tokenizer: Tokenizer, template: ChatTemplate, context: int = sys.maxsize
    ) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        top = (self.top_logprobs or 0) if self.logprobs else None
        sampling = self._sampling(max_tokens=limit, logprobs=top)
        dialogue = self.dialogue()
        schema = read_schema(self.response_format, "response_format")
        form = openai_form(dialogue.tools, self.tool_choice, self.parallel_tool_calls, schema)
        form = replace(form, reads_reasoning=self.separate_reasoning is not False)
        return [Request(template.render(dialogue), sampling, form=form)]


class CompletionBody(ChoicesBody):
    """The body of `/v1/completions`."""

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    max_tokens: int | None = 16  # null is the room left, as in vLLM
    logprobs: int | None = None
    echo: bool | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )

    def requests(
        self, tokenizer: Tokenizer, template: ChatTemplate, context: int = sys.maxsize
    ) -> list[Request]:
        prompts = self.prompts
        sampling = self._sampling()
        scored = bool(self.echo) and self.logprobs is not None
        if len(prompts) * sampling.n > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", param="prompt")
        ids = (
            tokenizer.encode(p, self.add_special_tokens) if isinstance(p, str) else p
            for p in prompts
        )
        return [Request(Prompt(each), sampling, score_prompt=scored) for each in ids]


class TokenizeBody(ConversationBody):
    """The body of `/tokenize`."""

    prompt: str | None = None
    add_special_tokens: bool = True

    def token_ids(self, tokenizer: Tokenizer, template: ChatTemplate) -> Sequence[int]:
        if self.messages is not None and self.prompt is None:
            return template.render(self.dialogue()).token_ids
        if self.prompt is not None and self.messages is None:
            return tokenizer.encode(self.prompt, self.add_special_tokens)
        raise RequestError("give either prompt or messages", param="prompt")


class DetokenizeBody(RequestBody):
    """The body of `/detokenize`."""

    tokens: Items[StrictInt]
