"""What a tool's JSON schema says of its arguments. A client's schema may have any shape."""

from typing import Any

from warmturn.dialogue import Json

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength"}
_DEFINITIONS = ("$defs", "definitions")


def properties(schema: Json | None) -> dict[str, Json]:
    """Each argument's schema, with the definitions that it may refer to."""
    listed = (schema or {}).get("properties")
    if not schema or not isinstance(listed, dict):
        return {}
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    return {key: shared | (own if isinstance(own, dict) else {}) for key, own in listed.items()}


def value_types(schema: Json) -> list[str]:
    """Numbers come before booleans, which `1` would pass for."""
    found = set()
    for each in _alternatives(schema):
        declared = each.get("type")
        if declared is None and (values := choices(each)):
            declared = [_TYPES.get(type(value), "object") for value in values]
        declared = declared or ["object", "array"]
        found |= set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    return sorted(found, key=lambda name: (name == "boolean", name))


def is_plain_text(schema: Json | None) -> bool:
    """Whether any text at all will do, and nothing else but null."""
    if schema is None:
        return True
    free = not any(_STRING_RULES & each.keys() for each in _alternatives(schema))
    return free and set(value_types(schema)) - {"null"} == {"string"}


def choices(schema: Json) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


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
