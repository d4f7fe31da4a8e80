"""Keeps a client's text from becoming control tokens, such as `<|im_start|>`.

A template joins its own markup and the client's text into one string. So before rendering, a mark
goes after the first character of each control token in the client's text. After rendering, each
mark becomes a `BREAK`, at which the tokenizer cuts the text. The model sees the same characters,
spelled with ordinary tokens.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from warmturn.chat.tokenizer import BREAK
from warmturn.dialogue import Call, Message, well_formed

# Both are printable, so that they survive a template's `tojson` or `string`. Where the client's
# text has one of them itself, it is written as the second and a digit.
_MARK = "\u2bfe"
_LITERAL = "\u2bfd"
# A template may delete a word from within a token, as SmolLM3's does with "/think". So these are
# marked whatever follows them, and only the rendered text shows which marks are needed.
_BRACKETS = "<["


class Escaper:
    """Escapes control tokens in a client's text, so that they are tokenised as ordinary text."""

    def __init__(self, control_tokens: Collection[str], reply_markers: Iterable[str]):
        """The `reply_markers` are what a model writes itself, such as `<think>`. They keep their
        meaning in the text of an assistant's message."""
        tokens = sorted(token for token in control_tokens if len(token) > 2)
        # A template may supply a token's first or last character, as in '<' ~ key ~ '>'. A plain
        # word is left alone there, as the template may be comparing it.
        self._brackets = ""
        self._after_first = []
        for first, run in groupby(tokens, lambda token: token[0]):
            if first in _BRACKETS:
                self._brackets += first
            else:
                rest = _rest_of(list(run))
                self._after_first.append((re.compile(f"{re.escape(first)}(?={rest})"), first))
        self._at_start = re.compile(rf"\s*+(?={_rest_of(tokens)})")
        self._needed = re.compile(f"{_MARK}(?={_any_of(token[1:] for token in tokens)})")
        self._reply_markers = {self._text(marker): marker for marker in reply_markers if marker}

    def escape(self, value: Any) -> Any:
        """Escapes a text, or every string and key in a JSON value."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def escape_message(self, message: Message) -> Message:
        content = self._text(message.content)
        if message.role == "assistant" and _MARK in content:
            for escaped, marker in self._reply_markers.items():
                content = content.replace(escaped, marker)
        return replace(
            message,
            role=self._text(message.role),
            content=content,
            reasoning=self._text(message.reasoning),
            calls=tuple(Call(*self.escape([c.id, c.name, c.arguments])) for c in message.calls),
            call_id=self.escape(message.call_id),
            extra=self.escape(message.extra),
        )

    def unescape(self, text: str) -> str:
        """Gives what `Tokenizer.encode_prompt` takes."""
        text = self._needed.sub(BREAK, text).replace(_MARK, "")
        return text.replace(_LITERAL + "1", _MARK).replace(_LITERAL + "0", _LITERAL)

    def _text(self, text: str) -> str:
        if not text.isascii():
            text = well_formed(text).replace(_LITERAL, _LITERAL + "0")
            text = text.replace(_MARK, _LITERAL + "1")
        for bracket in self._brackets:
            text = text.replace(bracket, bracket + _MARK)
        for pattern, first in self._after_first:
            text = pattern.sub(first.replace("\\", r"\\") + _MARK, text)
        start = self._at_start.match(text)
        return text[: start.end()] + _MARK + text[start.end() :] if start else text


def _rest_of(tokens: list[str]) -> str:
    """Matches a token less its first character, and at the end of the text less its last too."""
    cores = (token[1:-1] for token in tokens if not token[1:-1].isalpha())
    return rf"{_any_of(token[1:] for token in tokens)}|{_any_of(cores)}\s*+\Z"


def _any_of(words: Iterable[str]) -> str:
    """As a prefix tree, since a vocabulary can have thousands of reserved tokens."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in run) if first else ""
        for first, run in groupby(sorted(words), lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches or ['(?!)'])})"
