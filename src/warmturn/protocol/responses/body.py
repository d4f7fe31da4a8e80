"""The request body of OpenAI's Responses API."""

import sys
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import PrivateAttr

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.chat.truncation import render_truncated
from warmturn.dialogue import Dialogue, Json
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.protocol.body import GenerationBody, Items, JsonObject
from warmturn.protocol.content import message
from warmturn.protocol.reasoning import TemplatedBody, without_old_reasoning
from warmturn.protocol.responses.items import Item, ItemHistory, extend
from warmturn.protocol.responses.store import Encoded, ResponseStore
from warmturn.protocol.tools import ToolChoice, ToolSpec, openai_form, read_schema, read_tools
from warmturn.protocol.unsupported import Unsupported, refuse_unsupported, unsupported_error
from warmturn.request import Request

_LOGPROBS = "message.output_text.logprobs"
_REPLY_SHARE = 8  # truncation leaves at most one part in so many of the context for the reply


class _TextConfig(JsonObject):
    """The `text` field, which holds the output format."""

    format: Json | None = None


class ResponsesBody(GenerationBody, TemplatedBody):
    """The body of `/v1/responses`."""

    UNSUPPORTED: ClassVar[Unsupported] = {
        **dict.fromkeys(("conversation", "prompt"), ()),
        "background": (False,),
        "multi_agent": ({"enabled": False},),
    }

    input: str | Items[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: Items[ToolSpec] | None = None
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    text: _TextConfig | None = None
    include: Items[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None

    _past: ItemHistory = PrivateAttr()
    _store: ResponseStore = PrivateAttr()
    _inputs: list[Encoded] = PrivateAttr()  # with those of the responses that it goes on from

    def recall(self, store: ResponseStore) -> None:
        """Fetches the earlier responses and items that the body refers to. Call it first of all,
        once `cache_salt` is final."""
        previous = self.previous_response_id
        earlier = store.history(self.cache_salt, previous) if previous else []
        given = self.input or []
        items = [Item(role="user", content=given)] if isinstance(given, str) else given
        limits.check(len(earlier) + len(items), limits.STORED_ITEMS, "items in all", "input")
        items = [self._resolved(item, store) for item in items]
        past = extend(ItemHistory(), [Item.of(each.decode()) for each in earlier])
        self._store = store
        self._past = extend(past, items)
        if self.store is not False:
            self._inputs = earlier + [Encoded.of(i.model_dump(exclude_unset=True)) for i in items]
        if not self._past.messages:
            raise RequestError("input has no message", param="input")
        limits.check(len(self._past.messages), limits.MESSAGES, "messages", "input")

    def _resolved(self, item: Item, store: ResponseStore) -> Item:
        return Item.of(store.item(self.cache_salt, item.id or "")) if item.is_reference else item

    def remember(self, response: Json) -> None:
        """Stores the finished response, unless the body says not to."""
        if self.store is not False:
            self._store.put(self.cache_salt, response, self._inputs)

    def dialogue(self) -> Dialogue:
        messages = self._past.messages
        if self.instructions:  # they count as message 0
            later = (replace(each, origin=each.origin + 1) for each in messages)
            messages = (message("system", self.instructions, "instructions"), *later)
        by_name = {tool.name: tool for tool in read_tools(self.tools)}
        tools = tuple(
            (by_name | {t.name: by_name.get(t.name, t) for t in self._past.tools}).values()
        )
        limits.check(len(tools), limits.TOOLS, "tools", "tools")
        if self.reasoning and self.reasoning.context == "current_turn":
            messages = without_old_reasoning(messages, 0)
        return Dialogue(messages, tools, self._variables())

    def requests(
        self, tokenizer: Tokenizer, template: ChatTemplate, context: int = sys.maxsize
    ) -> list[Request]:
        dialogue = self.dialogue()
        text = self.text or _TextConfig()
        refuse_unsupported(text.model_extra, {"verbosity": ("medium",)}, "text.")
        if _LOGPROBS in (self.include or ()):
            raise unsupported_error("include", f"of {_LOGPROBS}")
        schema = read_schema(text.format, "text.format")
        form = openai_form(dialogue.tools, self.tool_choice, self.parallel_tool_calls, schema)
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        sampling = self._sampling(max_tokens=limit)
        if self.truncation != "auto":
            return [Request(template.render(dialogue), sampling, form=form)]
        reply_tokens = min(limit or context, context // _REPLY_SHARE)
        return [
            Request(
                render_truncated(template, dialogue, context - reply_tokens), sampling, form=form
            )
        ]
