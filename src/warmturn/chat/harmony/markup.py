"""A message is `<|start|>`, a header, `<|message|>`, its content and a marker that ends it."""

import re

from warmturn.chat.formats import NAMED, CallFormat, Syntax, ThoughtFormat

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, CALL, RETURN = "<|constrain|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, MESSAGE, END, CONSTRAIN, CALL, RETURN)
MARKER = re.compile("|".join(map(re.escape, MARKERS)))

ASSISTANT = f"{START}assistant"  # with which a prompt ends
ANALYSIS, COMMENTARY, FINAL = (
    f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final")
)

_MARKUP = re.compile(rf"(?:<\|(?:start|channel)\|>\w*|{MARKER.pattern})+")


class _Harmony(Syntax):
    def markers(self, with_calls: bool) -> str:
        """The two that stop a reply are left out, or a grammar would allow them in any string."""
        return START + CHANNEL + MESSAGE + END + CONSTRAIN


HARMONY = _Harmony(
    CallFormat(
        " to=functions.",
        f"NAME{CHANNEL}commentary json{MESSAGE}",
        "",
        CALL,
        {
            "open_pattern": r"\A[\s\S]*?\bto=(?:functions\.)?+(?P<name>[^\s<]+)"
            rf"[\s\S]*?{re.escape(MESSAGE)}",
            "content": "json",
            "transform": NAMED,
        },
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
