"""Turns JSON as models write it into strict JSON, piece by piece.

Beyond JSON it takes raw line breaks and unknown escapes in strings, keys without quotes, trailing
commas, and Python's single and triple quotes, `True`, `False` and `None`. It never guesses where an
unclosed string or bracket should end. Its output is spelled as `json.dumps` would spell it.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmturn.chat.scanner import MalformedError, Parsing, Scanner, Write, parse_whole
from warmturn.dialogue import well_formed

_MAX_DEPTH = 48  # so that a request can bring the call back, within the limit on a body's depth
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {c: c for c in "\"'\\/"}
_QUOTES = ('"""', "'''", '"', "'")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_CODE_UNIT = re.compile("[0-9a-fA-F]{4}")


def string_body(text: str) -> str:
    """Escapes a text as it would stand between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def load_loosely(text: str) -> Any:
    """The value of a complete text. Raises `MalformedError` if it has none."""
    pieces: list[str] = []
    parse_whole(text, lambda scanner: LooseJson(scanner).value(pieces.append))
    return json.loads("".join(pieces))


@dataclass
class LooseJson:
    """A streaming parser of one JSON value, which forgives the mistakes that models make."""

    scanner: Scanner
    raw_quote: str = ""  # Gemma's, between which nothing is escaped. A string may also have none.
    more_ends: str = ""  # Further characters that end a number or a word.

    def value(self, write: Write, depth: int = 0) -> Parsing[None]:
        if depth > _MAX_DEPTH:
            raise MalformedError
        if (yield from self.scanner.take("{")):
            write("{")
            yield from self.members(write, depth + 1)
            write("}")
        elif (yield from self.scanner.take("[")):
            write("[")
            yield from self._listed("]", write, lambda: self.value(write, depth + 1))
            write("]")
        elif quote := (yield from self.scanner.take(self.raw_quote, *_QUOTES)):
            write('"')
            yield from self._string(quote, lambda text: write(string_body(text)))
            write('"')
        else:
            word = yield from self.scanner.take_run(r"^,{}\[\]<\n" + re.escape(self.more_ends))
            write(self._literal(word.strip()))

    def members(self, write: Write, depth: int = 0) -> Parsing[None]:
        """Parses the rest of an object after its opening brace, and writes it without either
        brace."""

        def member() -> Parsing[None]:
            key = yield from self.key()
            write(f'"{string_body(key)}": ')
            yield from self.value(write, depth)

        yield from self._listed("}", write, member)

    def key(self) -> Parsing[str]:
        """Parses a key, and the colon after it."""
        pieces: list[str] = []
        if quote := (yield from self.scanner.take(self.raw_quote, '"', "'")):
            yield from self._string(quote, pieces.append)
        elif bare := (yield from self.scanner.take_run(r"^:,{}<\"\n")).strip():
            pieces += [bare, (yield from self._rest_of_key())]
        else:
            raise MalformedError
        yield from self.scanner.take_run()
        yield from self.scanner.expect(":")
        yield from self.scanner.take_run()
        return "".join(pieces)

    def load(self) -> Parsing[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def _rest_of_key(self) -> Parsing[str]:
        """A key such as `xml:lang` holds a colon, which shows if a raw string follows it."""
        scanner = self.scanner
        start = self.scanner.position
        if self.raw_quote:
            rest = yield from scanner.take_run(r"\w:.\-")
            if rest.endswith(":") and (yield from scanner.peek(self.raw_quote)):
                scanner.position -= 1
                return rest[:-1]
        scanner.position = start
        return ""

    def _listed(self, end: str, write: Write, item: Callable[[], Parsing[None]]) -> Parsing[None]:
        separator = ""
        yield from self.scanner.take_run()
        while not (yield from self.scanner.take(end)):
            write(separator)
            separator = ", "
            yield from item()
            yield from self.scanner.take_run()
            if (yield from self.scanner.expect(",", end)) == end:
                return
            yield from self.scanner.take_run()

    def _string(self, quote: str, write: Write) -> Parsing[None]:
        ends = (quote,) if quote == self.raw_quote else (quote, "\\")
        while True:
            yield from self.scanner.take_until(ends, write)
            if (yield from self.scanner.peek("\\u")):
                write((yield from self._code_units()))
            elif (yield from self.scanner.expect(*ends)) == quote:
                return
            else:  # before anything else, as in a regular expression, a backslash is itself
                write(_ESCAPES.get((yield from self.scanner.take(*_ESCAPES)), "\\"))

    def _code_units(self) -> Parsing[str]:
        """A run of `\\uXXXX`, in which two may make one character."""
        scanner = self.scanner
        text = ""
        while (not text or "\ud800" <= text[-1] < "\udc00") and (yield from scanner.take("\\u")):
            while len(scanner.text) < scanner.position + 4 and not scanner.finish_reason:
                yield
            digits = _CODE_UNIT.match(scanner.text, scanner.position)
            text += chr(int(digits[0], 16)) if digits else "\\u"
            scanner.position += 4 if digits else 0
        return well_formed(text)

    def _literal(self, word: str) -> str:
        try:
            value = json.loads(_PYTHON_WORDS.get(word, word))
        except ValueError:
            if not (word and self.raw_quote):
                raise MalformedError from None
            value = word
        if isinstance(value, float) and not math.isfinite(value):
            raise MalformedError
        return json.dumps(value, ensure_ascii=False)
