"""What a tool's JSON schema says of its arguments. A client's schema may have any shape."""

import json
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from warmturn.dialogue import Json

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_AS_TEMPLATES_PRINT = {"True": "true", "False": "false", "None": "null"}
_STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength"}
_DEFINITIONS = ("$defs", "definitions")
_MOST_SHAPES = 16


@dataclass(frozen=True)
class Shape:
    properties: dict[str, Json]  # each with the definitions that it may refer to
    required: list[str]


def shapes(root: Json | None) -> list[Shape]:
    """The sets of arguments that a tool takes. There is one, unless its schema is a union."""
    top, followed = root or {}, set()
    shared = {key: top[key] for key in _DEFINITIONS if key in top}

    def of(schema: Any) -> list[Shape]:
        if not isinstance(schema, dict):
            return [Shape({}, [])]
        listed = _of_type(schema, "properties", dict).items()
        own = {key: shared | (each if isinstance(each, dict) else {}) for key, each in listed}
        factors = [[Shape(own, list(map(str, _of_type(schema, "required", list))))]]
        factors += map(of, _of_type(schema, "allOf", list))
        if (reference := _of_type(schema, "$ref", str)) and reference not in followed:
            followed.add(reference)
            factors.append(of(_resolve(top, reference)))
        if union := _of_type(schema, "oneOf", list) or _of_type(schema, "anyOf", list):
            factors.append([shape for member in union for shape in of(member)])
        return [
            Shape(
                {key: each for part in parts for key, each in part.properties.items()},
                [key for part in parts for key in part.required],
            )
            for parts in islice(product(*factors), _MOST_SHAPES)
        ]

    return of(top)


def typed(text: str, schema: Json, is_forced: bool) -> Any:
    """An argument that was written as bare text. A grammar quotes strings that have rules."""
    try:
        value = json.loads(_AS_TEMPLATES_PRINT.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str):
        return value if is_forced and not is_plain_text(schema) else text
    return value if _TYPES[type(value)] in _value_types(schema) else text


def is_plain_text(schema: Json) -> bool:
    """Whether any text at all will do, and nothing else but null."""
    free = not any(_STRING_RULES & each.keys() for each in _alternatives(schema))
    return free and _value_types(schema) - {"null"} == {"string"}


def choices(schema: Json) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _of_type(schema: Json, key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _value_types(schema: Json) -> set[str]:
    found = set()
    for each in _alternatives(schema):
        declared = [_TYPES[type(value)] for value in choices(each)] or each.get("type")
        declared = declared or ["object", "array"]
        found |= set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    return {"number" if name == "integer" else name for name in found}


def _alternatives(root: Json) -> list[Json]:
    leaves, stack, followed = [], [root], set()
    while stack:
        schema = stack.pop()
        if not isinstance(schema, dict):
            continue
        unions = [
            u for key in ("anyOf", "oneOf", "allOf") if isinstance(u := schema.get(key), list)
        ]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            stack.append(_resolve(root, reference))
        elif unions and "type" not in schema:
            stack += unions[0]
        else:
            leaves.append(schema)
    return leaves


def _resolve(root: Json, reference: str) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key, {}) if isinstance(target, dict) else {}
    return target
