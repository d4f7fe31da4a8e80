"""How model families write tool calls and reasoning."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from warmturn.chat.schemas import shapes, typed
from warmturn.dialogue import Call, Form, Json, Tool

NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
CLOSERS_TRIED = 8  # an argument may itself contain the closing marker


def new_call(name: str, arguments: Json) -> Call:
    return Call(f"call_{uuid.uuid4().hex[:24]}", name, arguments)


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
    after_number: str = ""  # if calls are numbered, the number and this follow the head
    section: tuple[str, str] = ("", "")  # markers around all the calls of a reply

    def head(self, name: str) -> str:
        return self.opener + self.before.replace("NAME", name)

    @property
    def start(self) -> str:
        """Of a reply's calls."""
        return self.section[0] or self.opener

    @property
    def tail(self) -> str:
        return self.after + self.closer

    @property
    def markers(self) -> str:
        return "".join([self.opener, self.closer, self.quote, self.after_number, *self.section])

    def read(self, text: str, form: Form) -> tuple[str, Json] | None:
        """The name and the arguments of a call less its closer, if it is well formed."""
        try:
            function = self._parse(text, form)
            name, bare = function["name"], function.keys() == {"name"} and self.closer
            arguments = {} if bare else function.get("arguments", function.get("parameters"))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        # A client answers an unknown name with an error. Without markers, it is only JSON.
        known = (self.closer and not form.exclusive) or any(t.name == name for t in form.tools)
        formed = name and isinstance(name, str) and isinstance(arguments, dict)
        return (name, arguments) if known and formed else None

    def _parse(self, text: str, form: Form) -> Any:
        template = {"start_anchor": self.opener, "fields": {"call": self.field}}
        return parse_response(text, template, prefix="")["call"]["function"]


class TaggedFormat(CallFormat):
    """Each argument is text between tags, and only the tool's schema says of what type."""

    _SHAPE = re.compile(r"[^>]+>\s*<function=[^\n>]+>\s*(<parameter=.*</parameter>\s*)?", re.DOTALL)

    def _parse(self, text: str, form: Form) -> Any:
        text, closed, rest = text.rpartition("</function>")
        if not closed or rest.strip() or not self._SHAPE.fullmatch(text):
            raise ValueError("a tag is not closed")
        function = super()._parse(text, form)
        tool = next((tool for tool in form.tools if tool.name == function["name"]), Tool(""))
        schemas = {k: v for each in shapes(tool.parameters) for k, v in each.properties.items()}
        for key, value in function["arguments"].items():
            if "\n<parameter=" in value and not form.is_forced:
                raise ValueError("a tag is not closed")
            if key in schemas:
                function["arguments"][key] = typed(value, schemas[key], form.is_forced)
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
        "transform": NAMED,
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
        "transform": NAMED,
    },
    between="",
    quote='<|"|>',
)
KIMI = CallFormat(
    "<|tool_call_begin|>",
    "functions.NAME:",
    "",
    "<|tool_call_end|>",
    {
        "open_pattern": r"\A<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>[^\s<]+):\d+\s*"
        r"<\|tool_call_argument_begin\|>",
        "content": "json",
        "transform": NAMED,
    },
    between="",
    after_number="<|tool_call_argument_begin|>",
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)
BARE_JSON = CallFormat(  # Llama 3
    "{",
    '"name": "NAME", "parameters": ',
    "}",
    "",
    {"content": "json", "transform": {"function": "{content}"}},
)
CALL_FORMATS = (JSON_IN_TAGS, TAGGED, GEMMA, KIMI, BARE_JSON)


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
        calls = self.calls.markers if with_calls else ""
        return calls + (self.thought.opener + self.thought.closer if self.thought else "")
