"""What a tool's JSON schema says of its arguments. A client's schema may have any shape."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

from warmturn.chat.loose_json import load_loosely
from warmturn.chat.scanner import MalformedError
from warmturn.dialogue import Json

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_LONGEST_WORD = len("false")  # that is a value of its own
_STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength"}
DEFINITIONS = ("$defs", "definitions")
_MOST_SHAPES = 16
_WHOLE = "whole-schema"
_INTO_BODY = re.compile(r'"\$ref": "#(?!/(?:\$defs|definitions)/)(?=[/"])')


@dataclass(frozen=True)
class Shape:
    """One set of arguments that a tool takes."""

    properties: dict[str, Json]  # each with the definitions that it may refer to
    required: list[str]


def shapes(root: Json | None) -> list[Shape]:
    """The sets of arguments that a tool takes. There is one, unless its schema is a union."""
    top = _with_references_defined(root or {})
    followed = set()
    shared = {key: top[key] for key in DEFINITIONS if key in top}

    def of(schema: Any) -> list[Shape]:
        if not isinstance(schema, dict):
            return [Shape({}, [])]
        listed = of_type(schema, "properties", dict).items()
        own = {key: shared | (each if isinstance(each, dict) else {}) for key, each in listed}
        factors = [[Shape(own, list(map(str, of_type(schema, "required", list))))]]
        factors += map(of, of_type(schema, "allOf", list))
        if (reference := of_type(schema, "$ref", str)) and reference not in followed:
            followed.add(reference)
            factors.append(of(resolve(top, reference)))
        if union := of_type(schema, "oneOf", list) or of_type(schema, "anyOf", list):
            factors.append([shape for member in union for shape in of(member)])
        return [
            Shape(
                {key: each for part in parts for key, each in part.properties.items()},
                [key for part in parts for key in part.required],
            )
            for parts in islice(product(*factors), _MOST_SHAPES)
        ]

    return of(top)


def _with_references_defined(root: Json) -> Json:
    """An argument's schema is used apart from the rest, with only the definitions. So a reference
    to anything else, such as zod's `#/properties/from`, is led through those."""
    text, count = _INTO_BODY.subn(f'"$ref": "#/$defs/{_WHOLE}', json.dumps(root))
    if not count:
        return root
    whole: Json = json.loads(text)
    return whole | {"$defs": of_type(whole, "$defs", dict) | {_WHOLE: whole}}


class ArgumentSchemas:
    """The schema of each argument that a tool may be given."""

    def __init__(self, root: Json | None):
        self._named = {
            key: each for shape in shapes(root) for key, each in shape.properties.items()
        }
        self._others: Json = of_type(root or {}, "additionalProperties", dict)

    def of(self, key: str) -> Json:
        return self._named.get(key, self._others)

    def may_have(self, key: str) -> bool:
        return key in self._named or not self._named


def typed(text: str, schema: Json, is_forced: bool) -> Any:
    """An argument that was written as bare text. A grammar quotes strings that have rules."""
    with suppress(MalformedError):
        value = load_loosely(text)
        if isinstance(value, str):
            return value if is_forced and not is_plain_text(schema) else text
        if json_type(value) in value_types(schema):
            return value
    return text


def is_always_text(beginning: str, schema: Json, is_forced: bool) -> bool:
    """Whether `typed` leaves every text with that beginning as it is."""
    beginning = beginning.strip()
    if len(beginning) <= _LONGEST_WORD:
        return False
    if beginning[0] == '"':
        return not is_forced or is_plain_text(schema)
    kinds = {"{": "object", "[": "array"} | dict.fromkeys("-0123456789", "number")
    return kinds.get(beginning[0]) not in value_types(schema)


def is_plain_text(schema: Json) -> bool:
    """Whether any text at all will do, and nothing else but null."""
    free = not any(_STRING_RULES & each.keys() for each in _alternatives(schema))
    return free and value_types(schema) - {"null"} == {"string"}


def json_type(value: Any) -> str:
    return _TYPES[type(value)]


def choices(schema: Json) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def of_type(schema: Json, key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def value_types(schema: Json) -> set[str]:
    found = set()
    for each in _alternatives(schema):
        declared = [json_type(value) for value in choices(each)] or each.get("type")
        declared = declared or list(_TYPES.values())
        found |= set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    return {"number" if name == "integer" else name for name in found}


def _alternatives(root: Json) -> list[Json]:
    leaves = []
    stack = [root]
    followed = set()
    while stack:
        schema = stack.pop()
        if not isinstance(schema, dict):
            continue
        unions = [
            u for key in ("anyOf", "oneOf", "allOf") if isinstance(u := schema.get(key), list)
        ]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            stack.append(resolve(root, reference))
        elif unions and "type" not in schema:
            stack += unions[0]
        else:
            leaves.append(schema)
    return leaves


def resolve(root: Json, reference: str) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        key = unquote(key).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(key, {}) if isinstance(target, dict) else {}
    return target
