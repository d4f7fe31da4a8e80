"""How model families write tool calls and reasoning."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from warmturn.chat.schemas import is_plain_text, properties, value_types
from warmturn.dialogue import Json, Tool

_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True, eq=False)
class CallFormat:
    """A call is written as its head, its arguments and its tail."""

    opener: str
    before: str  # the arguments, with NAME for the tool's name
    after: str
    closer: str  # if there is none, a call is the whole reply
    field: Json  # of a transformers response template, for a call less its closer
    between: str = "\n"
    quote: str = ""  # a marker that stands for quotation marks

    def head(self, name: str) -> str:
        return self.opener + self.before.replace("NAME", name)

    @property
    def tail(self) -> str:
        return self.after + self.closer

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, Json] | None:
        """The name and the arguments of a call less its closer, if it is well formed."""
        try:
            function = self._parse(text, tools)
            name = function["name"]
            arguments = function.get("arguments", function.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        known = self.closer or any(tool.name == name for tool in tools)  # else it is only JSON
        formed = name and isinstance(name, str) and isinstance(arguments, dict)
        return (name, arguments) if known and formed else None

    def _parse(self, text: str, tools: Sequence[Tool], specs: list[Any] | None = None) -> Any:
        template = {"start_anchor": self.opener, "fields": {"call": self.field}}
        return parse_response(text, template, prefix="", tools=specs)["call"]["function"]


class TaggedFormat(CallFormat):
    """Each argument is text between tags, and only the tool's schema says of what type."""

    _SHAPE = re.compile(r"[^>]+>\s*<function=[^\n>]+>\s*(<parameter=.*</parameter>\s*)?", re.DOTALL)

    def _parse(self, text: str, tools: Sequence[Tool], specs: list[Any] | None = None) -> Any:
        text, closed, rest = text.rpartition("</function>")
        if not closed or rest.strip() or not self._SHAPE.fullmatch(text):
            raise ValueError("a tag is not closed")
        tool = next((tool for tool in tools if f"<function={tool.name}>" in text), Tool(""))
        schemas = properties(tool.parameters)
        types = {key: {"type": value_types(schema)} for key, schema in schemas.items()}
        function = super()._parse(text, tools, [Tool(tool.name, None, {"properties": types}).spec])
        for key, value in function["arguments"].items():
            if isinstance(value, str) and "\n<parameter=" in value:
                raise ValueError("a tag is not closed")
            if isinstance(value, str) and value[:1] == '"' and not is_plain_text(schemas.get(key)):
                with suppress(ValueError):  # a grammar has written it as JSON
                    function["arguments"][key] = json.loads(value)
        return function


JSON_IN_TAGS = CallFormat(  # Qwen2.5, Qwen3, Granite 4
    "<tool_call>",
    '\n{"name": "NAME", "arguments": ',
    "}\n",
    "</tool_call>",
    {"open": "<tool_call>", "content": "json", "transform": {"function": "{content}"}},
)
TAGGED = TaggedFormat(  # Qwen3.5
    "<tool_call>",
    "\n<function=NAME>\n",
    "</function>\n",
    "</tool_call>",
    {
        "open_pattern": r"<function=(?P<name>[^\n>]+)>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^\n>]+)>\n?(?P<value>.*?)\n?</parameter>"
            r"(?=\s*(?:<parameter=|\Z))"
        },
        "transform": _NAMED,
    },
)
GEMMA = CallFormat(  # Gemma 4
    "<|tool_call>",
    "call:NAME",
    "",
    "<tool_call|>",
    {
        "open_pattern": r"\A<\|tool_call>call:(?P<name>[^\s{]+)",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED,
    },
    between="",
    quote='<|"|>',
)
BARE_JSON = CallFormat(  # Llama 3
    "{",
    '"name": "NAME", "parameters": ',
    "}",
    "",
    {"content": "json", "transform": {"function": "{content}"}},
)
CALL_FORMATS = (JSON_IN_TAGS, TAGGED, GEMMA, BARE_JSON)


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str


THOUGHT_FORMATS = (
    ThoughtFormat("<think>", "</think>"),
    ThoughtFormat("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class Syntax:
    """The formats of one template."""

    calls: CallFormat
    thought: ThoughtFormat | None

    def markers(self, with_calls: bool) -> str:
        calls = self.calls.opener + self.calls.closer + self.calls.quote if with_calls else ""
        return calls + (self.thought.opener + self.thought.closer if self.thought else "")
