"""A message is `<|start|>`, a header, `<|message|>`, its content and a marker that ends it."""

import re

from warmturn.chat.call_parsers import json_arguments
from warmturn.chat.formats import CallFormat, Syntax, ThoughtFormat
from warmturn.chat.scanner import MalformedError, Parsing, Scanner
from warmturn.chat.writer import CallBuilder

START = "<|start|>"
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CONSTRAIN = "<|constrain|>"
CALL = "<|call|>"
RETURN = "<|return|>"
MARKERS = (START, CHANNEL, MESSAGE, END, CONSTRAIN, CALL, RETURN)
MARKER = re.compile("|".join(map(re.escape, MARKERS)))

ASSISTANT = f"{START}assistant"  # with which a prompt ends
ANALYSIS, COMMENTARY, FINAL = (
    f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final")
)

EFFORTS = ("low", "medium", "high")  # the template prints any, but the model knows only these

_MARKUP = re.compile(rf"(?:<\|(?:start|channel)\|>\w*|{MARKER.pattern})+")


class _Harmony(Syntax):
    """The syntax of gpt-oss."""

    @property
    def reply_markers(self) -> tuple[str, ...]:
        """Returns no markers. Clients are never sent any, and they would begin other roles'
        messages."""
        return ()

    def markers(self, with_calls: bool) -> str:
        """The two that stop a reply are left out, or a grammar would allow them in any string."""
        return START + CHANNEL + MESSAGE + END + CONSTRAIN


def _parse_arguments(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """Parses the content of a message whose header has named the tool."""
    yield from scanner.take_run()
    yield from json_arguments(scanner, builder.write)
    yield from scanner.take_run(r"\s}")
    if not ((yield from scanner.peek(*MARKERS)) or scanner.is_exhausted):
        raise MalformedError
    builder.end()


HARMONY = _Harmony(
    CallFormat(
        " to=functions.", f"NAME{CHANNEL}commentary json{MESSAGE}", "", CALL, _parse_arguments
    ),
    ThoughtFormat(ANALYSIS, END),
)


def call_headers(name: str) -> tuple[str, ...]:
    """The template names the tool before the channel, and the model mostly after it."""
    after = f"{CHANNEL}commentary to=functions.{name}"
    kinds = (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json")
    return HARMONY.calls.head(name), *(after + kind + MESSAGE for kind in kinds)


def without_markup(text: str) -> str:
    """A space stands for the markers, and the roles and channels that they introduce."""
    return _MARKUP.sub(" ", text)
