"""How model families write tool calls and reasoning."""

from collections.abc import Callable
from dataclasses import dataclass

from warmturn.chat import call_parsers
from warmturn.chat.scanner import Parsing, Scanner
from warmturn.chat.writer import CallBuilder


@dataclass(frozen=True, eq=False)
class CallFormat:
    """How a model writes a tool call: a head, the arguments and a tail."""

    opener: str
    before: str  # the arguments, with NAME for the tool's name
    after: str
    closer: str  # if there is none, a call has no markers at all
    parse: Callable[["CallFormat", Scanner, CallBuilder], Parsing[None]]  # from one of `starts`
    between: str = "\n"
    quote: str = ""  # a marker that stands for quotation marks
    after_number: str = ""  # if calls are numbered, the number and this follow the head
    section: tuple[str, str] = ("", "")  # markers around all the calls of a reply
    inner: tuple[str, str] = ("", "")  # what begins and ends a call that lacks its markers

    def head(self, name: str) -> str:
        return self.opener + self.before.replace("NAME", name)

    @property
    def starts(self) -> tuple[str, ...]:
        """What a call may begin with."""
        return tuple(filter(None, [self.section[0], self.opener, self.inner[0]]))

    @property
    def ends(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.section[1], self.closer, self.inner[1]]))

    @property
    def tail(self) -> str:
        return self.after + self.closer

    @property
    def markers(self) -> str:
        return "".join([self.opener, self.closer, self.quote, self.after_number, *self.section])


JSON_IN_TAGS = CallFormat(  # Qwen2.5, Qwen3, Granite 4, SmolLM3
    "<tool_call>",
    '\n{"name": "NAME", "arguments": ',
    "}\n",
    "</tool_call>",
    call_parsers.json_in_tags,
)
TAGGED = CallFormat(  # Qwen3.5
    "<tool_call>",
    "\n<function=NAME>\n",
    "</function>\n",
    "</tool_call>",
    call_parsers.tagged,
    inner=("<function=", "</function>"),
)
GEMMA = CallFormat(  # Gemma 4
    "<|tool_call>", "call:NAME", "", "<tool_call|>", call_parsers.gemma, between="", quote='<|"|>'
)
KIMI = CallFormat(
    "<|tool_call_begin|>",
    "functions.NAME:",
    "",
    "<|tool_call_end|>",
    call_parsers.kimi,
    between="",
    after_number="<|tool_call_argument_begin|>",
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)
BARE_JSON = CallFormat(  # Llama 3
    "{", '"name": "NAME", "parameters": ', "}", "", call_parsers.bare_json
)
CALL_FORMATS = (JSON_IN_TAGS, TAGGED, GEMMA, KIMI, BARE_JSON)


@dataclass(frozen=True)
class ThoughtFormat:
    """The markers around a model's reasoning."""

    opener: str
    closer: str
    recurs: bool = False  # whether reasoning may begin again within the answer


THOUGHT_FORMATS = (
    ThoughtFormat("<think>", "</think>"),
    ThoughtFormat("<|channel>thought", "<channel|>", recurs=True),
)


@dataclass(frozen=True)
class Syntax:
    """How one template writes reasoning and tool calls."""

    calls: CallFormat
    thought: ThoughtFormat | None

    @property
    def reply_markers(self) -> tuple[str, ...]:
        """The markers that a reply has if its calls or reasoning were left in its text."""
        calls = self.calls
        thought = self.thought
        around = (thought.opener, thought.closer) if thought else ()
        return (*calls.starts, *calls.ends, calls.quote, calls.after_number, *around)

    def markers(self, with_calls: bool) -> str:
        calls = self.calls.markers if with_calls else ""
        return calls + (self.thought.opener + self.thought.closer if self.thought else "")
