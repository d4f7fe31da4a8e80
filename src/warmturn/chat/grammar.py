"""Writes the form that a reply must have as a grammar, in llguidance's dialect of Lark."""

import json
import re

from llguidance import regex_to_lark

from warmturn.chat.formats import ArgumentTags, CallFormat, Syntax
from warmturn.chat.harmony.markup import ANALYSIS, ASSISTANT, END, FINAL, HARMONY, call_headers
from warmturn.chat.schemas import Shape, choices, is_plain_text, shapes, value_types
from warmturn.dialogue import Form, Json, Tool

# The spacing of templates' `tojson`, so that a call is rendered again as it was written.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def grammar(form: Form, syntax: Syntax, thinking: bool | None) -> str:
    """The grammar that forces a reply into its form. `thinking` is as in `Prompt`."""
    if syntax is HARMONY:
        return _harmony(form, is_in_final=thinking is False)
    answers = ["calls"] if form.tools else []
    rules = _calls(form, syntax.calls) if form.tools else []
    if form.schema is not None and not form.must_call:
        answers.append("text")
        rules.append(f"text: {_json(form.schema, strict=True)}")
    after_thought = r"/\n{1,3}/?"
    if frame := syntax.frame:  # Without reasoning, the prompt has opened the text.
        after_thought = _literal(frame.opener)
        closer, ending = _literal(frame.closer), _literal(frame.ending)
        framed = {"calls": f"{closer} calls {ending}", "text": f"text {closer} {ending}"}
        answers = [framed[each] for each in answers]
    start = f"({' | '.join(answers)})"
    if syntax.thought and thinking is not False:
        rules.append(_up_to("thought", syntax.thought.closer))
        thought = f"thought {after_thought}"
        start = (
            f"{thought} {start}"
            if thinking
            else (f"({_literal(syntax.thought.opener)} {thought})? {start}")
        )
    if syntax.calls.lead and form.must_call and not thinking:
        start = f"{_literal(syntax.calls.lead)}? {start}"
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
    several = not (written.is_bare or form.one_call)
    before, after = written.around
    # The gap is a lexeme of its own, as the lexer cannot tell it from the one between calls.
    gap = written.section_gap
    ending = f"{_literal(gap)} {_literal(after.removeprefix(gap))}"
    call_id = f"/{written.id_pattern}/ {_literal(written.after_id)}" if written.id_pattern else ""
    more = f"({_literal(written.between)} call)*" if several else ""
    rules = [
        f"calls: {_literal(before)} call {more} {ending}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(form.tools))),
    ]
    if written.tags:
        rules.append(_up_to("plain", written.tags.after_value))
    for index, tool in enumerate(form.tools):
        if written.tags:
            choice = [_tagged(each, written.tags, tool.strict) for each in shapes(tool.parameters)]
        elif written.is_pythonic:
            choice = []
            for number, shape in enumerate(shapes(tool.parameters)):
                rules += _keywords(f"keywords_{index}_{number}", shape, tool.strict)
                choice.append(f"keywords_{index}_{number}_from_0")
        else:
            choice = [_object(tool)]
        head = written.head(tool.name)
        # A bare call begins as an answer in JSON does, so the lexer must cut both alike.
        pieces = re.findall(r'"[^"]*"|[:,] |.', head) if written.is_bare else [head]
        opening = " ".join(map(_literal, pieces))
        arguments = " | ".join(choice)
        rules.append(f"call_{index}: {opening} {call_id} ({arguments}) {_literal(written.tail)}")
    return rules


def _object(tool: Tool) -> str:
    """A weak model invents arguments without end, so it gets only those that are named."""
    schema: Json = {"type": "object", **(tool.parameters or {"properties": {}})}
    named = {key for shape in shapes(schema) for key in (*shape.properties, *shape.required)}
    if isinstance(schema.get("properties"), dict) and named <= schema["properties"].keys():
        schema = {"additionalProperties": False} | schema
    return _json(schema, tool.strict)


def _tagged(shape: Shape, tags: ArgumentTags, strict: bool) -> str:
    arguments = []
    for key in dict.fromkeys([*shape.properties, *shape.required]):
        schema = shape.properties.get(key, {"type": "string"})
        values = choices(schema)
        if is_plain_text(schema):
            value = "plain"
        elif values and all(isinstance(each, str) and each[:1] != '"' for each in values):
            value = f"({' | '.join(_literal(each + tags.after_value) for each in values)})"
        else:
            value = f"{_json(schema, strict)} {_literal(tags.after_value)}"
        words = {tags.types[each] for each in value_types(schema) & tags.types.keys()}
        opening = " | ".join(
            _literal(tags.before_key + tags.escape(key) + tags.before_value.replace("TYPE", word))
            for word in sorted(words or set(tags.types.values()) or [""])
        )
        arguments.append(f"(({opening}) {value})" + ("" if key in shape.required else "?"))
    return " ".join(arguments) or _literal(tags.if_none)


def _keywords(name: str, shape: Shape, strict: bool) -> list[str]:
    """The rules for Python's keyword arguments. `from_N` is the list from its Nth argument on, and
    `after_N` is the same once a comma is needed before each."""
    keys = list(dict.fromkeys([*shape.properties, *shape.required]))
    rules = [f'{name}_from_{len(keys)}: ""', f'{name}_after_{len(keys)}: ""']
    for at, key in enumerate(keys):
        schema = shape.properties.get(key, {"type": "string"})
        is_flag = schema.get("type") == "boolean" and not choices(schema)
        value = '("True" | "False")' if is_flag else _json(schema, strict)
        rules.append(f"{name}_at_{at}: {_literal(key + '=')} {value} {name}_after_{at + 1}")
        for place, comma in (("from", ""), ("after", '", "')):
            without = "" if key in shape.required else f" | {name}_{place}_{at + 1}"
            rules.append(f"{name}_{place}_{at}: {comma} {name}_at_{at}{without}")
    return rules


def _json(schema: Json, strict: bool) -> str:
    """Unless it is strict, keywords that llguidance cannot enforce are passed over."""
    options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _up_to(name: str, end: str) -> str:
    escaped = regex_to_lark(re.sub(r"[|\[\]]", r"\\\g<0>", end))
    return f"{name}[lazy]: /(?s:.*){escaped}/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
