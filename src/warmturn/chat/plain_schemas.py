"""Rewrites tools' schemas for a template that prints only types, properties and items.

Such a template, as Gemma 4's and gpt-oss's are, shows nothing of a reference or a union. This
changes only what the model reads: calls are still read and constrained by the client's schema.
"""

import json
from collections.abc import Sequence
from typing import Any

from warmturn.chat.schemas import DEFINITIONS, choices, json_type, of_type, resolve
from warmturn.dialogue import Json

# References can multiply a schema, so past these one is shown as a bare object.
_MAX_DEPTH = 24
_MAX_EXPANDED_CHARACTERS = 1 << 20  # over all the tools of a request
_MAX_NOTE_CHARACTERS = 4096
_STRUCTURE = ("properties", "items", "enum")


def plain_tools(tools: Sequence[Json]) -> list[Json]:
    rewriter = _Rewriter()
    plain = []
    for tool in tools:
        function = tool["function"]
        if root := function.get("parameters"):
            function = function | {"parameters": rewriter.plain(root, root, (), 0)}
        plain.append(tool | {"function": function})
    return plain


def with_note(schema: Json, label: str, shown: Any) -> Json:
    """Adds to the description what the template would not print."""
    note = f"{label}: {json.dumps(shown, ensure_ascii=False)}"[:_MAX_NOTE_CHARACTERS]
    return schema | {"description": f"{schema.get('description') or ''} {note}".lstrip()}


class _Rewriter:
    """Expands a schema's references and unions, up to a limit on its size."""

    def __init__(self) -> None:
        self._room_characters = _MAX_EXPANDED_CHARACTERS

    def plain(self, schema: Any, root: Json, followed: tuple[str, ...], depth: int) -> Json:
        """`followed` has the references that led here, at any of which it would go round again."""
        if not isinstance(schema, dict):
            return {}

        def inner(each: Any) -> Json:
            return self.plain(each, root, followed, depth + 1)

        own = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        if isinstance(own.get("properties"), dict):
            own["properties"] = {key: inner(each) for key, each in own["properties"].items()}
        if isinstance(own.get("items"), dict):
            own["items"] = inner(own["items"])
        if isinstance(values := own.get("additionalProperties"), dict) and values:
            own = with_note(own, "Each value", inner(own.pop("additionalProperties")))
        if members := _members(own, "prefixItems"):
            own = with_note(own, "Its items", list(map(inner, members)))
        if isinstance(reference := own.pop("$ref", None), str):
            own = _combined(self._target(reference, root, followed, depth), own)
        for member in _members(own, "allOf"):
            own = _combined(inner(member), own)
        if union := [*map(inner, _members(own, "anyOf") + _members(own, "oneOf"))]:
            own = _combined(_united(union), own)
        return _with_one_type(own)

    def _target(self, reference: str, root: Json, followed: tuple[str, ...], depth: int) -> Json:
        if reference in followed or depth > _MAX_DEPTH or self._room_characters < 0:
            return {"type": "object", "description": f"A {reference.rpartition('/')[2]}."}
        target = resolve(root, reference)
        self._room_characters -= len(json.dumps(target))
        return self.plain(target, root, (*followed, reference), depth + 1)


def _members(schema: Json, keyword: str) -> list[Any]:
    """Removes the members under that keyword from the schema, and returns them."""
    members = schema.pop(keyword, None)
    return members if isinstance(members, list) else []


def _combined(base: Json, own: Json) -> Json:
    both = base | own
    if all(isinstance(each.get("properties"), dict) for each in (base, own)):
        both["properties"] = base["properties"] | own["properties"]
    if all(isinstance(each.get("required"), list) for each in (base, own)):
        both["required"] = list(dict.fromkeys(map(str, base["required"] + own["required"])))
    if base.get("description") and own.get("description"):
        both["description"] = f"{own['description']} {base['description']}"
    return both


def _united(members: list[Json]) -> Json:
    """One schema that shows what any of them allows."""
    others = [each for each in members if each.get("type") != "null"] or members
    united: Json = {"nullable": True} if len(others) < len(members) else {}
    if len(others) == 1:
        return others[0] | united
    types = list(dict.fromkeys(str(each.get("type", "any")) for each in others))
    united["type"] = types[0] if len(types) == 1 else types
    if all(map(choices, others)):
        return united | {"enum": [value for each in others for value in choices(each)]}
    if all(isinstance(each.get("properties"), dict) for each in others):
        united["properties"] = {}
        for key in dict.fromkeys(key for each in others for key in each["properties"]):
            given = {
                json.dumps(s): s for e in others if (s := e["properties"].get(key)) is not None
            }
            united["properties"][key] = _united(list(given.values()))
        lists = [of_type(each, "required", list) for each in others]
        united["required"] = [key for key in lists[0] if all(key in each for each in lists)]
    elif any(key in each for each in others for key in _STRUCTURE):
        shown = [{k: v for k, v in each.items() if k != "description"} for each in others]
        note = f"One of {json.dumps(shown, ensure_ascii=False)}."
        united["description"] = note[:_MAX_NOTE_CHARACTERS]
    return united


def _with_one_type(schema: Json) -> Json:
    """The templates look at a schema's other keywords only if it has one type, given as text."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    types = schema.get("type") or list(dict.fromkeys(map(json_type, choices(schema))))
    if not types and (implied := {"properties", "items"} & schema.keys()):
        types = "object" if "properties" in implied else "array"
    if isinstance(types, list) and "null" in types and len(types) > 1:
        types = [each for each in types if each != "null"]
        schema["nullable"] = True
    if types:
        schema["type"] = types[0] if isinstance(types, list) and len(types) == 1 else types
    return schema
