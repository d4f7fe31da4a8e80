"""Reads a text that is still being generated.

A parser is a generator that yields whenever it needs more text. It is written like a parser of a
whole text, with `yield from` before each step, and resumes where it stopped when more text arrives.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

from warmturn.request import FinishReason

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]  # a step of a parser, whose result is a T
Write = Callable[[str], object]


class MalformedError(Exception):
    """The text is not what the parser expected."""


class Scanner:
    """The text so far, and how much of it has been read."""

    def __init__(self, text: str = "", finish_reason: FinishReason | None = None):
        self.text = text
        self.position = 0
        self.finish_reason = finish_reason  # None while more text may come

    @property
    def is_exhausted(self) -> bool:
        return bool(self.finish_reason) and self.position == len(self.text)

    def since(self, position: int) -> str:
        return self.text[position : self.position]

    def peek(self, *options: str) -> Parsing[str]:
        """The first of the options that comes next, or an empty string."""
        for option in filter(None, options):
            while not self.text.startswith(option, self.position):
                ahead = self.text[self.position : self.position + len(option)]
                if self.finish_reason or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Parsing[str]:
        """Like `peek`, but moves past what it finds."""
        found = yield from self.peek(*options)
        self.position += len(found)
        return found

    def expect(self, *options: str) -> Parsing[str]:
        if not (found := (yield from self.take(*options))):
            raise MalformedError
        return found

    def take_run(self, characters: str = r"\s") -> Parsing[str]:
        """Takes as many as there are of a regular expression's character class."""
        start = self.position
        run = re.compile(f"[{characters}]*")
        while True:
            match = run.match(self.text, self.position)
            assert match
            self.position = match.end()
            if self.position < len(self.text) or self.finish_reason:
                return self.since(start)
            yield

    def take_until(self, marks: tuple[str, ...], write: Write) -> Parsing[str]:
        """Writes the text as it comes, up to one of the marks, and returns that mark without
        taking it. It returns an empty string if the text ends first."""
        while True:
            match = _finder(marks, bool(self.finish_reason)).search(self.text, self.position)
            assert match
            start = self.position
            self.position = match.start()
            if self.position > start:
                write(self.since(start))
            if match["mark"] or self.finish_reason:
                return match["mark"] or ""
            yield


def parse_whole(text: str, parser: Callable[[Scanner], Parsing[None]]) -> None:
    """Runs a parser on a complete text, all of which it must take."""
    scanner = Scanner(text.strip(), "stop")
    next(parser(scanner), None)
    if not scanner.is_exhausted:
        raise MalformedError


@cache
def _finder(marks: tuple[str, ...], is_complete: bool) -> re.Pattern[str]:
    """Matches a mark, or else the end of the text with whatever there may begin a mark."""
    beginnings = [] if is_complete else [mark[:n] for mark in marks for n in range(1, len(mark))]
    whole, partial = ("|".join(map(re.escape, each)) for each in (marks, beginnings))
    return re.compile(rf"(?P<mark>{whole or '(?!)'})|(?:{partial})?\Z")
