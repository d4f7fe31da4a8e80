"""Messages and tools, whichever API brought them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

Json = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")


def well_formed(text: str) -> str:
    """With U+FFFD for each lone half of a surrogate pair, as text that was cut short can have."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


@dataclass(frozen=True)
class Tool:
    """A tool that the model may call, whichever API defined it."""

    name: str  # as the model sees it, with any namespace
    description: str | None = None
    parameters: Json | None = None  # a JSON schema
    kind: Literal["function", "custom", "search"] = "function"
    namespace: str | None = None
    strict: bool = False
    deferred: bool = False  # the model learns of it from a tool's result, and not from the list
    breakpoint: bool = False

    @property
    def spec(self) -> Json:
        """In the shape that chat templates take."""
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


@dataclass(frozen=True)
class Call:
    """A tool call, with its arguments parsed."""

    id: str
    name: str
    arguments: Json

    @property
    def arguments_text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Message:
    """One message of a conversation, whichever API it came from."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # that it is the result of
    origin: int = 0  # its number among the client's own messages
    breakpoints: tuple[int, ...] = ()  # offsets in the content at which to take a checkpoint
    extra: Mapping[str, Any] = field(default_factory=dict)  # passed to the template
    part_starts: tuple[int, ...] = ()  # offsets in the content of each part after the first

    @property
    def parts(self) -> list[str]:
        """The text of each of its content parts, with any line break that follows it."""
        return [self.content[a:b] for a, b in pairwise([0, *self.part_starts, len(self.content)])]


@dataclass(frozen=True)
class Dialogue:
    """All that decides a prompt's text."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def listed_tools(self) -> list[Json]:
        return [tool.spec for tool in self.tools if not tool.deferred]


@dataclass(frozen=True)
class Form:
    """What a reply may consist of."""

    tools: tuple[Tool, ...] = ()  # that it may call
    must_call: bool = False
    one_call: bool = False
    schema: Json | None = None  # of its text
    exclusive: bool = False  # a call of any other tool is only text
    reads_reasoning: bool = True  # else that stays in the text

    @property
    def is_forced(self) -> bool:
        return self.must_call or self.schema is not None
