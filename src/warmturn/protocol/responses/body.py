"""The request."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PrivateAttr

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Dialogue, Json
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.protocol.body import Generate, Items, Shape, Unsupported
from warmturn.protocol.completions.bodies import effort_variables
from warmturn.protocol.content import message
from warmturn.protocol.responses.items import Item, extend
from warmturn.protocol.responses.store import Encoded, Past, ResponseStore
from warmturn.protocol.tools import ToolChoice, ToolSpec, openai_form, read_schema, read_tools
from warmturn.request import Request


class _Reasoning(Shape):
    effort: str | None = None


class _Text(Shape):
    format: Json | None = None


class Responses(Generate):
    UNSUPPORTED: ClassVar[Unsupported] = {
        **dict.fromkeys(("conversation", "prompt"), ()),
        "background": (False,),
        "top_logprobs": (0,),
        "n": (1,),
    }

    input: str | Items[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: Items[ToolSpec] | None = None
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    chat_template_kwargs: Json | None = None

    _past: Past = PrivateAttr()
    _store: ResponseStore = PrivateAttr()
    _inputs: list[Encoded] = PrivateAttr()  # with those of the responses that it goes on from

    def recall(self, store: ResponseStore) -> None:
        """Call before anything else, once the salt is settled."""
        previous = self.previous_response_id
        earlier = store.history(self.cache_salt, previous) if previous else []
        given = self.input or []
        items = [Item(role="user", content=given)] if isinstance(given, str) else given
        limits.check(len(earlier) + len(items), limits.STORED_ITEMS, "items in all", "input")
        past = extend(Past(), [Item.of(each.decode()) for each in earlier])
        self._store, self._past = store, extend(past, items)
        if self.store is not False:
            self._inputs = earlier + [Encoded.of(i.model_dump(exclude_unset=True)) for i in items]
        if not self._past.messages:
            raise RequestError("input has no message", param="input")
        limits.check(len(self._past.messages), limits.MESSAGES, "messages", "input")

    def remember(self, response: Json) -> None:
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
        variables = effort_variables(self.reasoning.effort if self.reasoning else None)
        return Dialogue(messages, tools, variables | (self.chat_template_kwargs or {}))

    def requests(self, tokenizer: Tokenizer, template: ChatTemplate) -> list[Request]:
        dialogue = self.dialogue()
        schema = read_schema(self.text.format if self.text else None, "text.format")
        form = openai_form(dialogue.tools, self.tool_choice, self.parallel_tool_calls, schema)
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        sampling = self._sampling(max_tokens=limit)
        return [Request(template.render(dialogue), sampling, form=form)]
