"""Parses a reply that is reasoning between markers, followed by text and tool calls."""

from contextlib import suppress

from warmturn.chat.formats import Syntax
from warmturn.chat.scanner import MalformedError, Parsing, Scanner, Write
from warmturn.chat.writer import CallBuilder, OutputWriter
from warmturn.dialogue import Call


class ReplyParser:
    """Splits a reply into reasoning, text and tool calls. It drops only their markers and the white
    space beside those. A call that is malformed or cut off stays text."""

    def __init__(
        self, syntax: Syntax, scanner: Scanner, writer: OutputWriter, thinking: bool | None
    ):
        self._scanner = scanner
        self._writer = writer
        self._form = writer.form
        self._format = syntax.calls
        self._thought = syntax.thought if self._form.reads_reasoning else None
        self._frame = syntax.frame
        self._call_starts = syntax.calls.starts if self._form.tools else ()
        self.is_thinking = bool(self._thought and thinking)
        self._text = _Trimmer(writer.text, holds=bool(self._form.tools))
        self._made_in_reasoning: list[Call] = []
        self._drafted_in_reasoning: list[Call] = []
        self._has_unread_markup = False  # the text has an opener, so a closer there is not stray

    def parse(self) -> Parsing[None]:
        space = yield from self._scanner.take_run()
        if self._thought and (yield from self._scanner.take(self._thought.opener)):
            yield from self._reasoning()
        elif self.is_thinking:
            yield from self._reasoning(space.lstrip("\n"))
        else:
            self._text.write(space)
        yield from self._answer()
        is_empty = not (self._writer.calls or self._writer.has_text)
        if is_empty and self._scanner.finish_reason == "stop":
            for call in self._drafted_in_reasoning:
                self._writer.whole_call(call)
        if not self._writer.calls:
            self._text.flush()

    def _reasoning(self, beginning: str = "") -> Parsing[None]:
        """Parses the reasoning. Tool calls at its very end are sent to the client. A call that is
        followed by more reasoning is a draft, which is sent only if the reply has no text and no
        other call."""
        assert self._thought
        scanner = self._scanner
        closer = self._thought.closer
        reasoning = _Trimmer(self._writer.reasoning, holds=True)
        reasoning.write(beginning)
        starts = () if self._form.is_forced else self._call_starts
        self.is_thinking = True
        yield from scanner.take_run(r"\n")
        while (yield from scanner.take_until((closer, *starts), self._uncut(reasoning))) in starts:
            start = scanner.position
            builder = CallBuilder(self._form)
            is_well_formed = False
            with suppress(MalformedError):
                while (yield from scanner.peek(*starts)):
                    yield from self._format.parse(self._format, scanner, builder)
                    yield from scanner.take_run()
                    while (yield from scanner.take(*self._format.ends)):
                        yield from scanner.take_run()
                is_well_formed = True
            if is_well_formed and ((yield from scanner.peek(closer)) or scanner.is_exhausted):
                self._made_in_reasoning += builder.calls
                for call in builder.calls:
                    self._writer.whole_call(call)
            elif (closed_at := scanner.text.find(closer, start, scanner.position)) < 0:
                self._drafted_in_reasoning = builder.calls or self._drafted_in_reasoning
                reasoning.write(scanner.since(start))
            else:  # what looked like a call ran on past the end of the reasoning
                scanner.position = closed_at
                reasoning.write(scanner.since(start))
        yield from scanner.take(closer)
        self.is_thinking = False
        yield from scanner.take_run(r"\n")

    def _answer(self) -> Parsing[None]:
        scanner = self._scanner
        thought = self._thought
        marks = (*self._call_starts, *(self._format.ends if self._call_starts else ()))
        marks += (thought.opener, thought.closer) if thought else ()
        framing = self._frame.markers if self._frame else ()
        if self._form.is_forced and not self._form.must_call and self._form.reads_reasoning:
            while (yield from scanner.take(*framing)):
                pass
            # In an answer that follows a schema, a marker can only be part of a string.
            if (yield from scanner.peek(*self._call_starts)):
                yield from self._call()
            marks = marks if self._writer.calls else ()
        while mark := (yield from scanner.take_until((*marks, *framing), self._uncut(self._text))):
            if mark in self._call_starts:
                yield from self._call()
                continue
            yield from scanner.take(mark)
            if mark in framing:
                continue
            if not (thought and mark == thought.opener):
                yield from self._closer(mark)
            elif thought.recurs:
                yield from self._reasoning()
            else:
                self._has_unread_markup = True
                self._text.write(mark)

    def _uncut(self, trimmer: "_Trimmer") -> Write:
        """Writes to the trimmer, but drops a frame's marker that the reply's end has cut short."""
        frame = self._frame
        if not frame:
            return trimmer.write
        scanner = self._scanner
        return lambda text: trimmer.write(
            frame.unfinished.sub("", text) if scanner.is_exhausted else text
        )

    def _call(self) -> Parsing[None]:
        """A model may repeat a call that it made while reasoning, so then none is streamed."""
        start = self._scanner.position
        earlier = self._made_in_reasoning
        builder = CallBuilder(self._form, None if earlier else self._writer)
        try:
            yield from self._format.parse(self._format, self._scanner, builder)
        except MalformedError:
            self._has_unread_markup = True
            self._text.write(self._scanner.since(start))
        else:
            self._has_unread_markup = False
            self._text.drop_space()
            if not self._writer.has_text:
                yield from self._scanner.take_run()
        for call in builder.calls if earlier else ():
            if all((call.name, call.arguments) != (e.name, e.arguments) for e in earlier):
                self._writer.whole_call(call)

    def _closer(self, mark: str) -> Parsing[None]:
        """Handles a closing tag that has no opening tag. It is dropped, unless it looks like
        content, as in the middle of a line or in a code block."""
        scanner = self._scanner
        before = scanner.text[max(0, scanner.position - len(mark) - 1)]
        is_apart = before in "\n>" or not self._writer.has_text
        is_apart = is_apart or bool((yield from scanner.peek("\n"))) or scanner.is_exhausted
        if self._has_unread_markup or not is_apart or _is_content(mark, self._text.so_far):
            self._text.write(mark)
            return
        self._text.drop_space()
        if not self._writer.has_text:
            yield from scanner.take_run(r"\n")


def _is_content(closer: str, before: str) -> bool:
    """Whether it is in a code block, or closes an element in the text: `<function id=1>`."""
    opener = closer.replace("/", "").removesuffix(">")
    return before.count("```") % 2 == 1 or before.count(opener) > before.count(closer)


class _Trimmer:
    """Passes text on. If it `holds`, it keeps back trailing white space, as a marker may follow."""

    def __init__(self, write: Write, holds: bool):
        self._write = write
        self._holds = holds
        self._space = ""
        self.so_far = ""

    def write(self, text: str) -> None:
        self.so_far += text
        text = self._space + text
        kept = text.rstrip() if self._holds else text
        self._space = text[len(kept) :]
        self._write(kept)

    def drop_space(self) -> None:
        self._space = ""

    def flush(self) -> None:
        self._write(self._space)
