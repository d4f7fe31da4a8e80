"""A parser for each format of tool call. Each takes the slips that models are known to make, and
raises `MalformedError` where it would have to guess what the arguments are."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from warmturn.chat.loose_json import LooseJson, string_body
from warmturn.chat.scanner import MalformedError, Parsing, Scanner, Write, parse_whole
from warmturn.chat.schemas import ArgumentSchemas, is_always_text, typed
from warmturn.chat.writer import CallBuilder
from warmturn.dialogue import Json

if TYPE_CHECKING:
    from warmturn.chat.formats import ArgumentTags, CallFormat

_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"


def json_in_tags(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    yield from _open(written.opener, scanner)
    yield from _json_calls(written.closer, scanner, builder)


def bare_json(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    yield from _json_call(scanner, builder, has_markers=False)
    builder.end()
    end = scanner.position
    yield from scanner.take_run(" ")
    if not (yield from scanner.take_run(r";,}")):
        scanner.position = end


def gemma(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    yield from _open(written.opener, scanner)
    yield from scanner.expect("call:", ":")
    name = yield from scanner.take_run(r"^{<\n")
    has_arguments = not (yield from scanner.peek(written.closer))
    if has_arguments:
        yield from scanner.expect("{")
    builder.begin(name.strip())
    if has_arguments:
        yield from LooseJson(scanner, written.quote).members(builder.write)
    yield from scanner.take_run(r"\s}")
    yield from _close(written.closer, scanner, builder)


def kimi(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    yield from scanner.take(written.section[0])
    yield from scanner.take_run()
    yield from scanner.expect(written.opener)
    call_id = (yield from scanner.take_run("^<")).strip().removeprefix("functions.")
    yield from scanner.expect(written.after_id)
    name, _, number = call_id.rpartition(":")
    builder.begin(name if number.isdigit() else call_id)
    yield from scanner.take_run()
    if not (yield from scanner.peek(written.closer)):
        yield from json_arguments(scanner, builder.write)
    yield from scanner.take_run(r"\s}")
    yield from _close(written.closer, scanner, builder)


def deepseek(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """Takes the forms of V3 and of V3.1 alike, since V3.1 sometimes writes the earlier one."""
    yield from scanner.take(written.section[0])
    yield from scanner.take_run()
    yield from scanner.expect(written.opener)
    name = (yield from scanner.take_run("^<")).strip()
    yield from scanner.expect(*written.separators)
    if name == "function":
        name = (yield from scanner.take_run(r"^{<`\n")).strip() or name
    builder.begin(name)
    yield from scanner.take_run()
    yield from scanner.take("```json", "```")
    yield from scanner.take_run()
    if not (yield from scanner.peek(written.closer)):
        yield from json_arguments(scanner, builder.write)
    yield from scanner.take_run(r"\s}`")
    yield from _close(written.closer, scanner, builder)


def mistral(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """A name, perhaps an id, and the arguments. Nothing closes the call."""
    before_id, before_arguments = written.separators
    yield from _open(written.opener, scanner)
    name = yield from scanner.take_run(r"^\[{\n")
    if (yield from scanner.take(before_id)):
        builder.keep_id((yield from scanner.take_run(r"^\[{\n")).strip())
    yield from scanner.take(before_arguments)
    yield from scanner.take_run()
    yield from scanner.expect("{")
    builder.begin(name.strip())
    yield from LooseJson(scanner).members(builder.write)
    builder.end()


def json_list(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    yield from _list(written, scanner, builder, lambda: _listed_json_call(scanner, builder))


def pythonic(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    yield from _list(written, scanner, builder, lambda: _python_call(scanner, builder))


def keyed(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """A name, and then each argument's key and its bare value between tags. Unlike in `tagged`,
    line breaks beside the tags belong to the value."""
    tags = written.tags
    assert tags
    yield from scanner.take(written.section[0])
    yield from scanner.take_run()
    if not (yield from _open(written.opener, scanner)):
        raise MalformedError
    name = yield from scanner.take_run(r'^<>{"\n')
    if after_name := written.before.removeprefix("NAME").strip():
        yield from scanner.expect(after_name)
    yield from scanner.take_run()
    if not ((yield from scanner.peek(tags.before_key, written.closer)) or _has_stopped(scanner)):
        raise MalformedError
    schemas = ArgumentSchemas(builder.begin(name.strip()).parameters)
    separator = ""
    while (yield from scanner.take(tags.before_key)):
        key = yield from scanner.take_run(r'^<>"\n')
        for tag in re.findall(r"\S+?>", tags.before_value):
            yield from scanner.take_run()
            yield from scanner.expect(tag)
        builder.write(f'{separator}"{string_body(key.strip())}": ')
        separator = ", "
        value = _TaggedValue(schemas.of(key.strip()), builder, padding="")
        yield from _keyed_value(written, tags, scanner, value.write)
        value.end()
    if not ((yield from scanner.take(*written.ends)) or _has_stopped(scanner)):
        raise MalformedError
    builder.end()


def typed_tags(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """As `keyed`, but each argument's tag says whether its value is text or JSON."""
    tags = written.tags
    assert tags
    yield from scanner.take(written.section[0])
    yield from scanner.take_run()
    yield from scanner.expect(written.opener)
    name, _ = yield from _attributes(tags, scanner)
    yield from scanner.take_run()
    if not ((yield from scanner.peek(tags.before_key, written.closer)) or _has_stopped(scanner)):
        raise MalformedError
    schemas = ArgumentSchemas(builder.begin(name).parameters)
    separator = ""
    while (yield from scanner.take(tags.before_key)):
        key, stated = yield from _attributes(tags, scanner)
        builder.write(f'{separator}"{string_body(key)}": ')
        separator = ", "
        schema = schemas.of(key)
        # A grammar has kept the value to its schema, and has quoted a string that has rules.
        if stated in tags.types.values() and not builder.form.is_forced:
            schema = {"type": "string"} if stated == tags.types["string"] else {}
        value = _TaggedValue(schema, builder, padding="")
        yield from _keyed_value(written, tags, scanner, value.write)
        value.end()
    if not ((yield from scanner.take(*written.ends)) or _has_stopped(scanner)):
        raise MalformedError
    builder.end()


def tagged(written: CallFormat, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """Each argument is text between tags, and only the tool's schema says of what type."""
    has_markers = yield from _open(written.opener, scanner)
    if (yield from scanner.peek("{")):  # as the family's earlier models wrote calls
        yield from _json_calls(written.closer, scanner, builder)
        return
    yield from scanner.expect(written.inner[0])
    tool = builder.begin((yield from _rest_of_tag(scanner)), has_markers)
    schemas = ArgumentSchemas(tool.parameters)
    given = set[str]()
    yield from scanner.take_run()
    while (yield from scanner.take(_PARAMETER)):
        key = yield from _rest_of_tag(scanner)
        builder.write(f'{", " if given else ""}"{string_body(key)}": ')
        given.add(key)
        value = _TaggedValue(schemas.of(key), builder, padding="\n")
        yield from scanner.take("\n")
        if builder.form.is_forced:  # the grammar ends a value here, and nowhere else
            yield from scanner.take_until((f"\n{_END_PARAMETER}\n",), value.write)
            value.write((yield from scanner.expect("\n")))
            yield from scanner.expect(_END_PARAMETER)
        else:
            yield from _free_value(written, scanner, value.write, schemas, given)
        value.end()
        yield from scanner.take_run()
    if not (yield from scanner.take(written.inner[1])):
        if not (given and _has_stopped(scanner)):
            yield from scanner.expect(written.closer)
        builder.end()
        return
    yield from scanner.take_run()
    if has_markers:
        yield from _close(written.closer, scanner, builder)
    else:
        yield from scanner.take(written.closer)
        builder.end()


def json_arguments(scanner: Scanner, write: Write) -> Parsing[None]:
    """An object, a string that holds one, or null for no arguments."""
    parser = LooseJson(scanner)
    if (yield from scanner.take("{")):
        yield from parser.members(write)
        return
    value = yield from parser.load()
    if isinstance(value, str) and value.lstrip().startswith("{"):
        parse_whole(value, lambda inner: json_arguments(inner, write))
    elif value not in (None, ""):
        raise MalformedError


def _json_calls(closer: str, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """One pair of tags may hold several calls, in a list or a code block or neither."""
    yield from scanner.take("```json", "```")
    yield from scanner.take_run(r"\s\[")
    while True:
        yield from _json_call(scanner, builder, has_markers=True)
        yield from scanner.take_run(r"\s,;\]}`")
        if not (yield from scanner.peek("{")):
            break
        builder.end()
    yield from _close(closer, scanner, builder)


def _json_call(scanner: Scanner, builder: CallBuilder, has_markers: bool) -> Parsing[None]:
    """An object with a name and arguments in either order, which may be nested as in the API."""
    parser = LooseJson(scanner)
    name = None
    has_arguments = False
    depth = 1
    has_labels = False  # which, in a call without arguments, may be arguments out of their place
    yield from scanner.expect("{")
    if has_markers:  # early copies of Qwen2.5's template show the braces doubled
        yield from scanner.take("{")
    while depth:
        yield from scanner.take_run(r"\s,")
        if (yield from scanner.take("}")):
            depth -= 1
            continue
        if has_markers and has_arguments and (yield from scanner.peek("<")):
            break  # only the last brace is missing
        key = yield from parser.key()
        if key == "function" and (yield from scanner.take("{")):
            depth += 1
        elif key in ("name", "function") and name is None:
            name = yield from parser.load()
        elif key in ("arguments", "parameters") and not has_arguments:
            if name is not None:
                builder.begin(name, has_markers)
            yield from json_arguments(scanner, builder.write)
            has_arguments = True
        elif key in ("type", "id", "index"):
            has_labels |= (yield from parser.load()) != "function"
        else:
            raise MalformedError  # it may be an argument that is out of its place
    if not has_arguments and (has_labels or not has_markers):
        raise MalformedError
    if not builder.name:
        builder.begin(name, has_markers)


def _list(
    written: CallFormat, scanner: Scanner, builder: CallBuilder, call: Callable[[], Parsing[None]]
) -> Parsing[None]:
    """Parses calls that share one pair of markers. The brackets around them may be missing."""
    yield from _open(written.opener, scanner)
    yield from scanner.take_run(r"\s\[")
    while True:
        yield from call()
        builder.end()
        yield from scanner.take_run()
        has_comma = yield from scanner.take(",")
        yield from scanner.take_run()
        if not has_comma or (yield from scanner.peek("]")):
            break
    yield from scanner.take("]")
    if written.closer:
        yield from scanner.take_run()
        yield from scanner.take(written.closer)


def _listed_json_call(scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    yield from _json_call(scanner, builder, has_markers=True)
    yield from scanner.take_run("}")  # Nemotron's prompt shows the braces doubled.


def _python_call(scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """Only keyword arguments with literal values are taken. Nothing is evaluated."""
    parser = LooseJson(scanner, more_ends=")")
    name = yield from scanner.take_run(r"^\s()\[\]{<")
    yield from scanner.expect("(")
    builder.begin(name)
    separator = ""
    yield from scanner.take_run()
    while not (yield from scanner.take(")")):
        key = yield from scanner.take_run(r"^=,()\"'<\n")
        yield from scanner.expect("=")
        yield from scanner.take_run()
        builder.write(f'{separator}"{string_body(key.strip())}": ')
        separator = ", "
        yield from parser.value(builder.write)
        yield from scanner.take_run()
        if not (yield from scanner.peek(")")):
            yield from scanner.expect(",")
            yield from scanner.take_run()


def _open(opener: str, scanner: Scanner) -> Parsing[bool]:
    """Returns whether the opener was there. It may be written twice."""
    is_found = False
    while (yield from scanner.take(opener)):
        is_found = True
        yield from scanner.take_run()
    return is_found


def _has_stopped(scanner: Scanner) -> bool:
    """Whether the model itself has ended the reply here."""
    return scanner.is_exhausted and scanner.finish_reason == "stop"


def _close(closer: str, scanner: Scanner, builder: CallBuilder) -> Parsing[None]:
    """The end of the reply, or another marker, does as well as the closer."""
    if not (yield from scanner.take(closer)):
        ends = scanner.is_exhausted or (yield from scanner.peek("<"))
        if not ends or scanner.finish_reason == "length":
            raise MalformedError
    builder.end()


def _rest_of_tag(scanner: Scanner) -> Parsing[str]:
    name = yield from scanner.take_run(r"^<>\n")
    yield from scanner.expect(">")
    return name.strip()


def _attributes(tags: ArgumentTags, scanner: Scanner) -> Parsing[tuple[str, str]]:
    """Reads the rest of a tag, from within the quotes of its first attribute. Returns the value of
    that attribute, and of any second one."""
    first = yield from scanner.take_run(r'^"\n')
    yield from scanner.expect('"')
    _, _, second = (yield from scanner.take_run(r"^<>\n")).partition("=")
    yield from scanner.expect(tags.before_value.rpartition('"')[2])
    return tags.unescape(first), second.strip("\"' ")


def _free_value(
    written: CallFormat, scanner: Scanner, write: Write, schemas: ArgumentSchemas, given: set[str]
) -> Parsing[None]:
    """A value may itself hold any tag, so a tag ends it only if the call goes on from there. Its
    own closing tag may be missing."""
    end_function = written.inner[1]
    marks = (_END_PARAMETER, _PARAMETER, end_function, written.closer)
    has_own_lines = scanner.text[scanner.position - 1] == "\n"
    while True:
        mark = yield from scanner.take_until(marks, write)
        start = scanner.position
        yield from scanner.expect(mark)
        if mark == _PARAMETER:
            key = yield from scanner.take_run(r"^<>\n")
            is_quoted = has_own_lines and scanner.text[start - 1] != "\n"
            ends = key not in given and schemas.may_have(key) and not is_quoted
        elif mark == written.closer:
            yield from scanner.take_run()
            ends = _has_stopped(scanner)
        else:
            yield from scanner.take_run()
            own = (_PARAMETER, end_function) if mark == _END_PARAMETER else written.starts
            ends = bool((yield from scanner.peek(*own, written.closer))) or scanner.is_exhausted
        if ends:
            scanner.position = start + len(mark) if mark == _END_PARAMETER else start
            return
        write(scanner.since(start))


def _keyed_value(
    written: CallFormat, tags: ArgumentTags, scanner: Scanner, write: Write
) -> Parsing[None]:
    """A value may itself hold its closing tag, so that ends it only if the call goes on there."""
    closer = tags.after_value.strip()
    while True:
        yield from scanner.take_until((closer,), write)
        start = scanner.position
        yield from scanner.expect(closer)
        yield from scanner.take_run()
        if (yield from scanner.peek(tags.before_key, *written.ends)) or scanner.is_exhausted:
            return
        write(scanner.since(start))


class _TaggedValue:
    """Streams a value that can only be a string. It holds any other until its type is known."""

    def __init__(self, schema: Json, builder: CallBuilder, padding: str):
        """`padding` is no part of the value if it comes just before the closing tag."""
        self._schema = schema
        self._padding = padding
        self._builder = builder
        self._held = ""
        self._is_streaming = False

    def write(self, text: str) -> None:
        self._held += text
        is_forced = self._builder.form.is_forced
        if not self._is_streaming and is_always_text(self._held, self._schema, is_forced):
            self._is_streaming = True
            self._builder.write('"')
        if self._is_streaming:
            ready = self._held.removesuffix(self._padding)
            self._held = self._held[len(ready) :]
            self._builder.write(string_body(ready))

    def end(self) -> None:
        if self._is_streaming:
            self._builder.write('"')
        else:
            text = self._held.removesuffix(self._padding)
            value = typed(text, self._schema, self._builder.form.is_forced)
            self._builder.write(json.dumps(value, ensure_ascii=False))
