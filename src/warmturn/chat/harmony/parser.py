"""Parses a reply by the headers of its messages."""

import re

from warmturn.chat.formats import Syntax
from warmturn.chat.harmony.markup import CHANNEL, MARKER, MARKERS, MESSAGE, START, without_markup
from warmturn.chat.scanner import MalformedError, Parsing, Scanner
from warmturn.chat.writer import CallBuilder, OutputWriter

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")


class HarmonyParser:
    """Parses a gpt-oss reply. A message with a recipient is a call, one on the analysis channel is
    reasoning, and any other is text. Markers are dropped, so that what is malformed still reads as
    text."""

    def __init__(
        self, syntax: Syntax, scanner: Scanner, writer: OutputWriter, thinking: bool | None
    ):
        """`thinking` is as in `Prompt`: it is False only within a final message."""
        self._format = syntax.calls
        self._scanner = scanner
        self._writer = writer
        self._begins_in_header = thinking is not False
        self.is_thinking = False
        self._begun: set[bool] = set()  # whether reasoning, and whether text, has been written
        self._is_new = True  # nothing of this message has been written

    def parse(self) -> Parsing[None]:
        scanner = self._scanner
        if self._begins_in_header:  # the prompt ends in one, but a model may not go on with it
            space = yield from scanner.take_run()
            if (yield from scanner.peek("to=", "<")):
                yield from self._header()
            else:
                self._write(space)
        while (yield from self._content()):
            self.is_thinking = False
            self._is_new = True
            yield from self._header()

    def _header(self) -> Parsing[None]:
        pieces: list[str] = []
        yield from self._scanner.take_until((MESSAGE,), pieces.append)
        header = "".join(pieces)
        if not (yield from self._scanner.take(MESSAGE)):
            self._write(without_markup(header).strip())
        elif recipient := _RECIPIENT.search(header):
            yield from self._call(header, recipient[1])
        else:
            self.is_thinking = bool(_ANALYSIS.search(header))

    def _call(self, header: str, name: str) -> Parsing[None]:
        scanner = self._scanner
        form = self._writer.form
        start = scanner.position
        builder = CallBuilder(form, self._writer)
        try:
            builder.begin(name, has_markers=bool(form.tools))
            yield from self._format.parse(self._format, scanner, builder)
        except MalformedError:
            self._write(" ".join(without_markup(header).split()) + " ")
            self._write(MARKER.sub("", scanner.since(start)))

    def _content(self) -> Parsing[bool]:
        """Returns whether another header follows."""
        scanner = self._scanner
        while mark := (yield from scanner.take_until(MARKERS, self._write)):
            if self._writer.form.is_forced and not (self.is_thinking or self._is_new):
                yield from scanner.take_until((), self._write)  # it is in a string of the JSON
            elif mark in (START, CHANNEL):
                return True
            else:
                yield from scanner.take(mark)
        return False

    def _write(self, text: str) -> None:
        """A blank line parts two messages of reasoning, or two of text."""
        if text:
            is_reasoning = self.is_thinking and self._writer.form.reads_reasoning
            write = self._writer.reasoning if is_reasoning else self._writer.text
            write("\n\n" + text if self._is_new and is_reasoning in self._begun else text)
            self._begun.add(is_reasoning)
            self._is_new = False
