"""Writes the form that a reply must have as a grammar, in llguidance's dialect of Lark."""

import json
import re

from llguidance import regex_to_lark

from warmturn.chat.formats import TAGGED, CallFormat, Syntax
from warmturn.chat.harmony.markup import ANALYSIS, ASSISTANT, END, FINAL, HARMONY, call_headers
from warmturn.chat.schemas import Shape, choices, is_plain_text, shapes
from warmturn.dialogue import Form, Json, Tool

# The spacing of templates' `tojson`, so that a call is rendered again as it was written.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_END_OF_VALUE = "\n</parameter>\n"


def grammar(form: Form, syntax: Syntax, thinking: bool | None) -> str:
    """The grammar that forces a reply into its form. `thinking` is as in `Prompt`."""
    if syntax is HARMONY:
        return _harmony(form, is_in_final=thinking is False)
    answers = ["calls"] if form.tools else []
    rules = _calls(form, syntax.calls) if form.tools else []
    if form.schema is not None and not form.must_call:
        answers.append("text")
        rules.append(f"text: {_json(form.schema, strict=True)}")
    start = f"({' | '.join(answers)})"
    if syntax.thought and thinking is not False:
        rules.append(_up_to("thought", syntax.thought.closer))
        thought = r"thought /\n{1,2}/?"
        start = (
            f"{thought} {start}"
            if thinking
            else (f"({_literal(syntax.thought.opener)} {thought})? {start}")
        )
    return "\n".join([f"start: {start}", *rules])


def _harmony(form: Form, is_in_final: bool) -> str:
    """One call at most, as a call ends the reply."""
    answers = []
    for tool in form.tools:
        headers = " | ".join(map(_literal, call_headers(tool.name)))
        anew = _literal(END + ASSISTANT) if is_in_final else ""
        answers.append(f"{anew} ({headers}) {_object(tool)}")
    if form.schema is not None and not form.must_call:
        header = "" if is_in_final else _literal(FINAL)
        answers.append(f"{header} {_json(form.schema, strict=True)}")
    thought = "" if is_in_final else f"({_literal(ANALYSIS)} THOUGHT {_literal(ASSISTANT)})?"
    return "\n".join(
        [
            f"start: {thought} ({' | '.join(answers)})",
            r"THOUGHT: /([^<]|<+[^<|])*<*/ " + _literal(END),  # with no other marker in it
        ]
    )


def _calls(form: Form, written: CallFormat) -> list[str]:
    several = written.closer and not form.one_call
    before, after = (_literal(marker) if marker else "" for marker in written.section)
    number = f"/[0-9]{{1,5}}/ {_literal(written.after_number)}" if written.after_number else ""
    more = f"({_literal(written.between)} call)*" if several else ""
    rules = [
        f"calls: {before} call {more} {after}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(form.tools))),
        _up_to("plain", _END_OF_VALUE),
    ]
    for index, tool in enumerate(form.tools):
        if written is TAGGED:
            arguments = " | ".join(_tagged(each, tool.strict) for each in shapes(tool.parameters))
        else:
            arguments = _object(tool)
        head = written.head(tool.name)
        # A bare call begins as an answer in JSON does, so the lexer must cut both alike.
        pieces = [head] if written.closer else re.findall(r'"[^"]*"|[:,] |.', head)
        opening = " ".join(map(_literal, pieces))
        rules.append(f"call_{index}: {opening} {number} ({arguments}) {_literal(written.tail)}")
    return rules


def _object(tool: Tool) -> str:
    """A weak model invents arguments without end, so it gets only those that are named."""
    schema: Json = {"type": "object", **(tool.parameters or {"properties": {}})}
    named = {key for shape in shapes(schema) for key in (*shape.properties, *shape.required)}
    if isinstance(schema.get("properties"), dict) and named <= schema["properties"].keys():
        schema = {"additionalProperties": False} | schema
    return _json(schema, tool.strict)


def _tagged(shape: Shape, strict: bool) -> str:
    tags = []
    for key in dict.fromkeys([*shape.properties, *shape.required]):
        schema = shape.properties.get(key, {"type": "string"})
        values = choices(schema)
        if is_plain_text(schema):
            value = "plain"
        elif values and all(isinstance(each, str) and each[:1] != '"' for each in values):
            value = f"({' | '.join(_literal(each + _END_OF_VALUE) for each in values)})"
        else:
            value = f"{_json(schema, strict)} {_literal(_END_OF_VALUE)}"
        opening = _literal(f"<parameter={key}>\n")
        tags.append(f"({opening} {value})" + ("" if key in shape.required else "?"))
    return " ".join(tags) or '""'


def _json(schema: Json, strict: bool) -> str:
    """Unless it is strict, keywords that llguidance cannot enforce are passed over."""
    options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _up_to(name: str, end: str) -> str:
    escaped = regex_to_lark(end.replace("|", r"\|"))
    return f"{name}[lazy]: /(?s:.*){escaped}/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
