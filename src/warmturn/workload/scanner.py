"""Takes JSON values from a stream of text one at a time, and refuses one that is too large."""

import json
import re
from contextlib import suppress
from typing import Any, TextIO

import msgspec

from warmturn.errors import SetupError

# The limits on one value. A conversation in WEKA's traces has up to 4 million characters.
MOST_CHARACTERS = 128 << 20
MOST_BRACKETS = 4_000_000  # an empty list takes 30 times the memory of its text

_CHUNK_CHARACTERS = 8 << 20
# Files joined end to end have a byte-order mark in the middle, and a crash may leave zeros.
_BLANKS = " \t\r\n\ufeff\0"
_BLANK_RUN = re.compile(f"[{_BLANKS}]*")
_END_OF_LINE = re.compile(r"[ \t\r]*\n")
_UNFINISHED_WORD = re.compile(r"[\w.+\-\\]{0,12}")
_DECODER = json.JSONDecoder()


class TruncatedError(SetupError):
    """The error for text that ends inside a value. The scanner has moved past that text."""


class JsonScanner:
    """A reader of JSON values from a stream. It holds the next value and little more."""

    def __init__(self, text: TextIO, name: str):
        self._text = text
        self._name = name
        self._held = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Moves past white space, and returns the character that follows, or "" at the end."""
        blanks = 0
        while True:
            end = self._past_blanks(self._at)
            blanks += end - self._at
            self._move_to(end)
            if blanks > MOST_CHARACTERS:
                raise self._error(self.line, f"over {MOST_CHARACTERS:,} characters of white space")
            if end < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def starts_with(self, text: str) -> bool:
        while len(self._held) - self._at < len(text) and self._read_more():
            pass
        return self._held.startswith(text, self._at)

    def is_at_end_of_line(self) -> bool:
        return self.starts_with("\n") or bool(_END_OF_LINE.match(self._held, self._at))

    def first_item(self) -> Any:
        """Returns the first item of the next array without moving, or None if it is not valid."""
        while self._past_blanks(self._at + 1) == len(self._held) and self._read_more():
            pass
        with suppress(ValueError, RecursionError):
            return self._decode(self._past_blanks(self._at + 1) - self._at)[0]
        return None

    def take_mark(self, allowed: str) -> str:
        """Takes one character of punctuation."""
        if not (mark := self.peek()) or mark not in allowed:
            expected = " or ".join(map(repr, allowed))
            raise self._error(self.line, f"not valid JSON (Expecting {expected})")
        self._move_to(self._at + 1)
        return mark

    def take_value(self) -> Any:
        """Takes a value, over as many lines as it has."""
        # It may be a whole file, which msgspec reads faster.
        if self.peek() == "{" and not self._at:
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                value = msgspec.json.decode(self._held)
                self._move_to(self._held.rindex("}") + 1)
                return value
        try:
            value, end = self._decode(0)
        except (ValueError, RecursionError) as error:
            raise self._invalid(error, self._at, len(self._held)) from None
        self._check_encoding(end)
        self._move_to(end)
        return value

    def take_line(self) -> Any:
        """Takes a value that fills the rest of its line."""
        while (end := self._held.find("\n", self._at)) < 0 and self._read_more():
            pass
        end = len(self._held) if end < 0 else end
        source = self._held[self._at : end].rstrip(_BLANKS)
        try:
            value = _parse(source)
        except (ValueError, RecursionError) as error:
            raise self._invalid(error, 0, end) from None
        self._check_encoding(end)
        self._move_to(end)
        return value

    def _decode(self, offset: int) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._held, self._at + offset)
            except json.JSONDecodeError as error:
                if not (_ends_early(error) and self._read_more()):
                    raise
            # Scanning for its end builds nothing, and so is far quicker than parsing again.
            while _is_truncated(self._held[self._at + offset :]) and self._read_more():
                pass

    def _read_more(self) -> bool:
        """Doubles what is held of the next value. False at the end of the text."""
        size = len(self._held) - self._at
        if size > MOST_CHARACTERS:
            limit = f"{MOST_CHARACTERS:,} characters"
            raise self._error(self.line, f"the value is too large; the limit is {limit}")
        if sum(self._held.count(bracket, self._at) for bracket in "[{") > MOST_BRACKETS:
            limit = f"{MOST_BRACKETS:,} objects and lists"
            raise self._error(self.line, f"the value is too large; the limit is {limit}")
        more = self._text.read(min(max(size, _CHUNK_CHARACTERS), MOST_CHARACTERS + 1 - size))
        if more:
            self._held = self._held[self._at :] + more
            self._at = 0
        return bool(more)

    def _past_blanks(self, at: int) -> int:
        run = _BLANK_RUN.match(self._held, at)
        assert run
        return run.end()

    def _move_to(self, at: int) -> None:
        self.line += self._held.count("\n", self._at, at)
        self._at = at

    def _check_encoding(self, end: int) -> None:
        if self._held.isascii():
            return
        try:
            self._held[self._at : end].encode()
        except UnicodeEncodeError as error:
            line = self.line + self._held.count("\n", self._at, self._at + error.start)
            raise self._error(line, "not UTF-8; save the file in that encoding") from None

    def _invalid(self, error: Exception, start: int, end: int) -> SetupError:
        """The value begins at `start` of the text that was parsed, and at most runs to `end`."""
        if not isinstance(error, json.JSONDecodeError):
            return self._error(self.line, str(error))
        line = self.line + error.doc.count("\n", start, error.pos)
        within = f", in the value that starts on line {self.line}" if line > self.line else ""
        problem = f"not valid JSON ({error.msg}, column {error.colno}){within}"
        if not (_ends_early(error) and error.doc.startswith(("{", "["), start)):
            return self._error(line, problem)
        self._move_to(end)
        return TruncatedError(f"{self._name}, line {line}: {problem}")

    def _error(self, line: int, problem: str) -> SetupError:
        return SetupError(f"{self._name}, line {line}: {problem}")


def _parse(source: str) -> Any:
    # msgspec is faster, but json finds a fault's place, and takes the NaN that Python writes.
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(source)
    return _DECODER.decode(source)


def _ends_early(error: json.JSONDecodeError) -> bool:
    """Whether the text was valid up to its end, which came in the middle of the value."""
    if error.msg.startswith("Unterminated string"):
        return True
    return error.msg != "Extra data" and bool(_UNFINISHED_WORD.fullmatch(error.doc, error.pos))


def _is_truncated(source: str) -> bool:
    try:
        msgspec.json.decode(source, type=msgspec.Raw)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return "truncated" in str(error)
    return False
