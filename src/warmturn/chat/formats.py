"""How model families write tool calls and reasoning."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from warmturn.chat import call_parsers
from warmturn.chat.scanner import Parsing, Scanner
from warmturn.chat.writer import SHORT_ID, CallBuilder
from warmturn.dialogue import Call


@dataclass(frozen=True)
class ArgumentTags:
    """The tags around each argument, in a format whose values are bare text."""

    before_key: str
    before_value: str
    after_value: str
    # If the tags state each value's type, this maps JSON's types to the format's words for them.
    # The word takes the place of TYPE in `before_value`.
    types: Mapping[str, str] = field(default_factory=dict)
    if_none: str = ""  # what is written instead of arguments, if a call has none
    is_escaped: bool = False  # a key has `&amp;` and `&quot;`, as an attribute does in XML

    def escape(self, key: str) -> str:
        return key.replace("&", "&amp;").replace('"', "&quot;") if self.is_escaped else key

    def unescape(self, key: str) -> str:
        return key.replace("&quot;", '"').replace("&amp;", "&") if self.is_escaped else key


@dataclass(frozen=True, eq=False)
class CallFormat:
    """How a model writes a tool call: a head, the arguments and a tail. The arguments are a JSON
    object, unless the format has `tags` or `is_pythonic`."""

    opener: str
    before: str  # the arguments, with NAME for the tool's name
    after: str
    closer: str
    parse: Callable[["CallFormat", Scanner, CallBuilder], Parsing[None]]  # from one of `starts`
    between: str = "\n"
    quote: str = ""  # a marker that stands for quotation marks
    id_pattern: str = ""  # if calls have ids, one that matches this follows the head
    after_id: str = ""
    section: tuple[str, str] = ("", "")  # markers around all the calls of a reply
    section_gap: str = ""  # between those and the calls
    brackets: tuple[str, str] | None = None  # of a list of calls, with one opener and one closer
    inner: tuple[str, str] = ("", "")  # what begins and ends a call that lacks its markers
    separators: tuple[str, ...] = ()  # markers within a call, which may be special tokens
    tags: ArgumentTags | None = None
    is_pythonic: bool = False  # its arguments are written as `key=value, key=value`
    is_bare: bool = False  # a call has no markers at all, and is the whole reply
    lead: str = ""  # white space with which the model begins a reply
    # A template that cannot render calls has this format if its source has all of these.
    cues: tuple[str, ...] = ()

    def head(self, name: str) -> str:
        """What comes before the arguments of each call."""
        return ("" if self.brackets else self.opener) + self.before.replace("NAME", name)

    @property
    def tail(self) -> str:
        return self.after + ("" if self.brackets else self.closer)

    @property
    def around(self) -> tuple[str, str]:
        """What comes before a reply's first call, and after its last."""
        if self.brackets:
            return self.opener + self.brackets[0], self.brackets[1] + self.closer
        return self.section[0] + self.section_gap, self.section_gap + self.section[1]

    @property
    def starts(self) -> tuple[str, ...]:
        """What a call may begin with."""
        return tuple(filter(None, [self.section[0], self.opener, self.inner[0]]))

    @property
    def ends(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.section[1], self.closer, self.inner[1]]))

    @property
    def markers(self) -> str:
        within = [self.quote, self.after_id, *self.separators]
        return "".join([self.opener, self.closer, *within, *self.section])

    def write(self, calls: Sequence[Call]) -> str:
        """Writes calls as the model would, for a template that cannot. It writes no tags or ids."""
        written = [self.head(call.name) + self._arguments(call) + self.tail for call in calls]
        return self.between.join(written).join(self.around)

    def _arguments(self, call: Call) -> str:
        if not self.is_pythonic:
            return call.arguments_text
        return ", ".join(f"{key}={_in_python(value)}" for key, value in call.arguments.items())


def _in_python(value: object) -> str:
    is_word = value is None or isinstance(value, bool)
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)


JSON_IN_TAGS = CallFormat(  # Qwen2.5, Qwen3, Granite 4, SmolLM3
    "<tool_call>",
    '\n{"name": "NAME", "arguments": ',
    "}\n",
    "</tool_call>",
    call_parsers.json_in_tags,
)
TAGGED = CallFormat(  # Qwen3.5, Qwen3-Coder, Nemotron 3, Step
    "<tool_call>",
    "\n<function=NAME>\n",
    "</function>\n",
    "</tool_call>",
    call_parsers.tagged,
    inner=("<function=", "</function>"),
    tags=ArgumentTags("<parameter=", ">\n", "\n</parameter>\n"),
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
    id_pattern="[0-9]{1,5}",
    after_id="<|tool_call_argument_begin|>",
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)
BARE_JSON = CallFormat(  # Llama 3
    "{", '"name": "NAME", "parameters": ', "}", "", call_parsers.bare_json, is_bare=True
)
GLM_4_5 = CallFormat(
    "<tool_call>",
    "NAME\n",
    "",
    "</tool_call>",
    call_parsers.keyed,
    separators=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    tags=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    lead="\n",
)
GLM_4_7 = replace(
    GLM_4_5,
    before="NAME",
    between="",
    tags=ArgumentTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    lead="",
)
MINIMAX = CallFormat(
    '<invoke name="',
    'NAME">\n',
    "",
    "</invoke>",
    call_parsers.keyed,
    section=("<minimax:tool_call>", "</minimax:tool_call>"),
    section_gap="\n",
    tags=ArgumentTags('<parameter name="', '">', "</parameter>\n"),
)


def _deepseek(words: str) -> str:
    """DeepSeek spells its markers with characters that only look like `|` and `_`."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}" + words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") + f"{bar}>"


DEEPSEEK_V3_1 = CallFormat(
    _deepseek("tool call begin"),
    "NAME" + _deepseek("tool sep"),
    "",
    _deepseek("tool call end"),
    call_parsers.deepseek,
    between="",
    section=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
    separators=(_deepseek("tool sep"),),
    cues=(_deepseek("tool sep"),),
)
DEEPSEEK_V3 = replace(  # and R1
    DEEPSEEK_V3_1,
    before="function" + _deepseek("tool sep") + "NAME\n```json\n",
    after="\n```",
    between="\n",
    cues=(_deepseek("tool sep"), "```json"),
)
_JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")


def _dsml(section: str, gap: str = "") -> CallFormat:
    """DeepSeek's markup since V3.2, in which one special token begins the name of each tag."""
    mark = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}" + gap
    return CallFormat(
        f'<{mark}invoke name="',
        'NAME">\n',
        "",
        f"</{mark}invoke>",
        call_parsers.typed_tags,
        section=(f"<{mark}{section}>", f"</{mark}{section}>"),
        section_gap="\n",
        separators=(f"<{mark}parameter", f"</{mark}parameter>"),
        tags=ArgumentTags(
            f'<{mark}parameter name="',
            '" string="TYPE">',
            f"</{mark}parameter>\n",
            types=dict.fromkeys(_JSON_TYPES, "false") | {"string": "true"},
            if_none="\n",
        ),
        lead="\n\n",
    )


DEEPSEEK_V3_2 = _dsml("function_calls")
DEEPSEEK_V4 = _dsml("tool_calls")
DEEPSEEK_V4_1 = _dsml("calls", gap=" ")


def _element(name: str) -> tuple[str, str]:
    """Kimi K3's opening and closing tags."""
    return f"<|open|>{name}<|sep|>", f"<|close|>{name}<|sep|>"


KIMI_K3 = CallFormat(
    '<|open|>call tool="',
    'NAME" index="',
    "",
    _element("call")[1],
    call_parsers.typed_tags,
    between="",
    id_pattern="[0-9]{1,5}",
    after_id='"<|sep|>',
    section=_element("tools"),
    separators=("<|open|>argument", _element("argument")[1]),
    tags=ArgumentTags(
        '<|open|>argument key="',
        '" type="TYPE"<|sep|>',
        _element("argument")[1],
        types={name: name for name in _JSON_TYPES},
        is_escaped=True,
    ),
)
MISTRAL = CallFormat(  # Ministral 3, Devstral, Mistral Medium 3.5
    "[TOOL_CALLS]",
    "NAME[ARGS]",
    "",
    "",
    call_parsers.mistral,
    between="",
    separators=("[CALL_ID]", "[ARGS]"),
)
MISTRAL_WITH_IDS = replace(  # Mistral Small 3.2
    MISTRAL, before="NAME[CALL_ID]", id_pattern=SHORT_ID.pattern, after_id="[ARGS]"
)
MISTRAL_LIST = CallFormat(  # Mistral Nemo
    "[TOOL_CALLS]",
    '{"name": "NAME", "arguments": ',
    "}",
    "",
    call_parsers.json_list,
    between=", ",
    brackets=("[", "]"),
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, brackets=(" [", "]"))  # Mistral 7B v0.3, Mixtral 8x22B
NEMOTRON_LIST = replace(MISTRAL_LIST, opener="<TOOLCALL>", closer="</TOOLCALL>")  # Nemotron Nano 2
GRANITE_LIST = replace(MISTRAL_LIST, opener="<|tool_call|>", cues=("<|tool_call|>", "JSON list"))
PYTHONIC = CallFormat(  # LFM2
    "<|tool_call_start|>",
    "NAME(",
    ")",
    "<|tool_call_end|>",
    call_parsers.pythonic,
    between=", ",
    brackets=("[", "]"),
    is_pythonic=True,
    cues=("List of tools: ", "<|im_start|>"),
)
# The first that fits a template is taken.
CALL_FORMATS = (
    *(JSON_IN_TAGS, TAGGED, GEMMA, KIMI, BARE_JSON, GLM_4_5, GLM_4_7, MINIMAX),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1, MISTRAL, MISTRAL_WITH_IDS, MISTRAL_LIST, MISTRAL_SPACED_LIST),
    *(NEMOTRON_LIST, GRANITE_LIST, PYTHONIC, DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V4_1, KIMI_K3),
)


@dataclass(frozen=True)
class ThoughtFormat:
    """The markers around a model's reasoning."""

    opener: str
    closer: str
    recurs: bool = False  # whether reasoning may begin again within the answer
    gap: str = "\n"  # that the model writes beside the markers


THOUGHT_FORMATS = (
    ThoughtFormat("<think>", "</think>"),
    ThoughtFormat("<|channel>thought", "<channel|>", recurs=True),
    ThoughtFormat("[THINK]", "[/THINK]", gap=""),
    ThoughtFormat(*_element("think"), gap=""),
)


@dataclass(frozen=True)
class Frame:
    """Markers that every reply has. Its text is between the `opener` and the `closer`. Any calls
    come next, and then the `ending`."""

    opener: str
    closer: str
    ending: str
    unfinished: re.Pattern[str]  # matches a marker of several tokens that was cut off

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.ending


FRAMES = (
    Frame(*_element("response"), _element("message")[1], re.compile(r"<\|(open|close)\|>\w*\Z")),
)


@dataclass(frozen=True)
class Syntax:
    """How one template writes reasoning and tool calls."""

    calls: CallFormat
    thought: ThoughtFormat | None
    frame: Frame | None = None

    @property
    def reply_markers(self) -> tuple[str, ...]:
        """The markers that a reply has if its calls or reasoning were left in its text."""
        calls = self.calls
        thought = self.thought
        around = (thought.opener, thought.closer) if thought else ()
        within = (calls.quote, calls.after_id, *calls.separators)
        return (*calls.starts, *calls.ends, *within, *around)

    def markers(self, with_calls: bool) -> str:
        calls = self.calls.markers if with_calls else ""
        thought = self.thought.opener + self.thought.closer if self.thought else ""
        return calls + thought + "".join(self.frame.markers if self.frame else ())
