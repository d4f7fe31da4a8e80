"""Splits a reply, as it comes, into reasoning, text and tool calls."""

import re
from functools import cache
from itertools import islice

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    load_response_template,
)

from warmturn.chat.formats import CLOSERS_TRIED, Syntax, ThoughtFormat, new_call
from warmturn.chat.harmony.markup import HARMONY
from warmturn.chat.harmony.reader import HarmonyReader
from warmturn.dialogue import Call, Form, Json
from warmturn.request import Output


@cache
def _regions(syntax: Syntax, thought: ThoughtFormat | None, with_calls: bool) -> ResponseTemplate:
    fields: Json = {"text": {}}
    if thought:
        opening = rf"\A\s*{re.escape(thought.opener)}"
        fields["reasoning"] = {"open_pattern": opening, "close": thought.closer}
    if with_calls:  # from the first call to the end of the reply
        start, anywhere = syntax.calls.start, bool(syntax.calls.closer)
        fields["calls"] = {"open": start} if anywhere else {"open_pattern": rf"\A\{start}"}
    return load_response_template({"start_anchor": "\0", "fields": fields})


class Reader:
    """Drops nothing but the markers of what it reads, and the white space beside them."""

    def __init__(self, syntax: Syntax, form: Form, thinking: bool | None):
        """`thinking` is as in `Prompt`."""
        self._format, self._form = syntax.calls, form
        thought = None if thinking is False or not form.reads_reasoning else syntax.thought
        prefix = thought.opener if thought and thinking else ""
        self._parser = ResponseParser(_regions(syntax, thought, bool(form.tools)), prefix)
        self.is_thinking = bool(prefix)
        self._space = ""  # held back, as a marker may follow
        self._after_marker = False
        self._calls = ""

    def read(self, output: Output) -> None:
        """Rewrites an output that has only text."""
        text, output.text = output.text, ""
        output.reasoning_tokens = len(output.token_ids) if self.is_thinking else 0
        events = self._parser.feed(text)
        if output.finish_reason:
            events += self._parser.finalize()[1]
        for event in events:
            region, kind = event["field"], event["type"]
            if region == "calls":
                self._calls += (
                    self._format.start if kind == "region_open" else event.get("text", "")
                )
            elif region == "reasoning" and kind == "region_chunk":
                output.reasoning += self._trim(event["text"], holds=True)
            elif region == "reasoning":
                self.is_thinking, self._space, self._after_marker = kind == "region_open", "", True
            elif kind == "region_chunk":
                output.text += self._trim(event["text"], holds=bool(self._form.tools))
        if output.finish_reason:
            self._read_calls(output)

    def _trim(self, text: str, holds: bool) -> str:
        text = text.lstrip("\n") if self._after_marker else self._space + text
        self._after_marker &= not text
        kept = text.rstrip() if holds else text
        self._space = text[len(kept) :]
        return kept

    def _read_calls(self, output: Output) -> None:
        """What is malformed or cut off stays text."""
        text, rest, opener = self._space, self._calls, self._format.opener
        while rest:
            if found := rest.startswith(opener) and self._first_call(rest):
                output.calls.append(found[0])
                text, rest = text.rstrip(), rest[found[1] :]
            else:
                end = rest.find(opener, 1) if self._format.closer else -1
                text, rest = (text + rest, "") if end < 0 else (text + rest[:end], rest[end:])
        for marker in self._format.section if output.calls else ():
            text = text.replace(marker, "")
        output.text += text.rstrip() if output.calls else text
        if self._form.one_call:
            del output.calls[1:]

    def _first_call(self, text: str) -> tuple[Call, int] | None:
        """The call that the text begins with, and where it ends."""
        closers = re.finditer(re.escape(self._format.closer) or r"\Z", text)
        for closer in islice(closers, CLOSERS_TRIED):
            if read := self._format.read(text[: closer.start()], self._form):
                return new_call(*read), closer.end()
        return None


def reader_for(syntax: Syntax, form: Form, thinking: bool | None) -> Reader | HarmonyReader:
    return HarmonyReader(form, thinking) if syntax is HARMONY else Reader(syntax, form, thinking)
