"""Splits a reply, as it comes, by the headers of its messages."""

import re
from itertools import islice
from typing import Literal

from warmturn.chat.formats import CLOSERS_TRIED, new_call
from warmturn.chat.harmony.markup import (
    CHANNEL,
    HARMONY,
    MARKER,
    MARKERS,
    MESSAGE,
    START,
    without_markup,
)
from warmturn.dialogue import Form
from warmturn.request import Output

_RECIPIENT = re.compile(r"\bto=")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")


class HarmonyReader:
    """A message with a recipient is a call, one on the analysis channel is reasoning, and any
    other is text. Markers are dropped, so that what is malformed still reads as text."""

    def __init__(self, form: Form, thinking: bool | None):
        """`thinking` is as in `Prompt`: it is False only within a final message."""
        self._form = form
        self._at: Literal["opening", "header", "call", "content"]
        self._at = "content" if thinking is False else "opening"
        self._rest, self._header = "", ""  # what is not yet read, and what came before a call
        self.is_thinking = False
        self._begun: set[str] = set()  # the fields that have had text
        self._is_new = True  # nothing of this message has been written

    def read(self, output: Output) -> None:
        """Rewrites an output that has only text."""
        self._rest, output.text = self._rest + output.text, ""
        output.reasoning_tokens = len(output.token_ids) if self._field == "reasoning" else 0
        steps = {
            "opening": self._read_opening,
            "header": self._read_header,
            "call": self._read_call,
            "content": self._read_content,
        }
        while steps[self._at](output):  # each says whether there is more that can be read now
            pass
        if self._form.one_call:
            del output.calls[1:]

    @property
    def _field(self) -> str:
        return "reasoning" if self.is_thinking and self._form.reads_reasoning else "text"

    def _read_opening(self, output: Output) -> bool:
        """The prompt ends within a header, but a model may not go on with it."""
        begins = self._rest.lstrip()
        if "to=".startswith(begins) and not output.finish_reason:
            return False
        self._at = "header" if begins.startswith(("to=", "<")) else "content"
        return True

    def _read_header(self, output: Output) -> bool:
        header, whole, rest = self._rest.partition(MESSAGE)
        if not whole:
            if output.finish_reason:
                self._write(output, without_markup(header).strip())
            return False
        self._header, self._rest = header + MESSAGE, rest
        self._at = "call" if _RECIPIENT.search(header) else "content"
        self.is_thinking = self._at == "content" and bool(_ANALYSIS.search(header))
        return True

    def _read_call(self, output: Output) -> bool:
        if not output.finish_reason:
            return False
        rest, self._at = self._rest, "content"
        ends = [marker.start() for marker in islice(MARKER.finditer(rest), CLOSERS_TRIED)]
        for end in (*ends, len(rest)) if self._form.tools else ():
            if read := HARMONY.calls.read(self._header + rest[:end], self._form):
                output.calls.append(new_call(*read))
                self._rest = rest[end:].lstrip()
                return True
        self._write(output, " ".join(without_markup(self._header).split()) + " ")
        return True

    def _read_content(self, output: Output) -> bool:
        rest = self._rest
        if self._form.is_forced and not (self.is_thinking or self._is_new):
            text, self._rest = rest, ""  # a marker can only be within a string of its JSON
            self._write(output, text)
            return False
        if marker := MARKER.search(rest):
            self._write(output, rest[: marker.start()])
            if marker[0] in (START, CHANNEL):
                self._at, self._rest = "header", rest[marker.start() :]
                self.is_thinking, self._is_new = False, True
            else:
                self._rest = rest[marker.end() :]
            return True
        tail = rest[rest.rfind("<") :]
        holds = not output.finish_reason and any(each.startswith(tail) for each in MARKERS)
        self._rest = tail if holds else ""
        self._write(output, rest.removesuffix(self._rest))
        return False

    def _write(self, output: Output, text: str) -> None:
        """A blank line parts the messages that share a field."""
        if text:
            field = self._field
            gap = "\n\n" if self._is_new and field in self._begun else ""
            setattr(output, field, getattr(output, field) + gap + text)
            self._begun.add(field)
            self._is_new = False
