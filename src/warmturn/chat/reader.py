"""Splits a reply, as it comes, into reasoning, text and tool calls."""

from warmturn.chat.formats import Syntax
from warmturn.chat.harmony.markup import HARMONY
from warmturn.chat.harmony.parser import HarmonyParser
from warmturn.chat.reply_parser import ReplyParser
from warmturn.chat.scanner import Scanner
from warmturn.chat.text import StopStrings
from warmturn.chat.writer import OutputWriter
from warmturn.dialogue import Form
from warmturn.request import Output


class Reader:
    """Feeds one choice's text to the parser for its template's syntax."""

    def __init__(self, syntax: Syntax, form: Form, thinking: bool | None, stops: StopStrings):
        """`thinking` is as in `Prompt`."""
        self._scanner = Scanner()
        self._writer = OutputWriter(form, stops)
        kind = HarmonyParser if syntax is HARMONY else ReplyParser
        self._parser = kind(syntax, self._scanner, self._writer, thinking)
        self._parsing = self._parser.parse()

    @property
    def is_thinking(self) -> bool:
        return self._parser.is_thinking

    def read(self, output: Output) -> None:
        """Rewrites an output that has only text."""
        if self.is_thinking and self._writer.form.reads_reasoning:
            output.reasoning_tokens = len(output.token_ids)
        self._scanner.text += output.text
        self._scanner.finish_reason = output.finish_reason
        output.text = ""
        self._writer.output = output
        next(self._parsing, None)
        if output.finish_reason or self._writer.stops.found:
            self._writer.finish()
