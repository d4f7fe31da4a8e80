"""Passes over what a grammar cannot enforce in the schema of a tool that is not strict."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher

from warmturn.chat.schemas import DEFINITIONS
from warmturn.dialogue import Form, Json, Tool
from warmturn.errors import RequestError

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", *DEFINITIONS)
_VALUES = ("enum", "const", "default", "examples", "required")
_STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf"}
_STRUCTURE |= {"additionalProperties"}
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")


def enforceable(form: Form, error_of: Callable[[Form], str | None]) -> Form:
    """Returns the form with each non-strict tool's schema loosened until it compiles. Call it after
    the form has failed to compile. Raises `RequestError`, naming the tool, if a strict tool does
    not compile."""
    tools = []
    for tool in form.tools:
        error = None
        for candidate in _ever_looser(tool):
            if not (error := error_of(Form((candidate,), must_call=True))):
                tools.append(candidate)
                break
        if error:
            message = f"the schema of the tool {tool.name!r} cannot be followed: {error}"
            raise RequestError(message, param="tools")
    return replace(form, tools=tuple(tools))


def _ever_looser(tool: Tool) -> Iterator[Tool]:
    yield tool
    if not tool.strict:
        yield replace(tool, parameters=_pruned(tool.parameters, _is_no_bad_pattern))
        yield replace(tool, parameters=_pruned(tool.parameters, _is_structure))
        yield replace(tool, parameters={"type": "object"})


def _pruned(schema: Any, keeps: Callable[[str, Any], bool]) -> Any:
    """Returns the schema with only the keywords that `keeps` accepts, at every depth."""
    if isinstance(schema, list):
        return [_pruned(each, keeps) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for key, value in schema.items():
        if not keeps(key, value):
            continue
        if key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _pruned(each, keeps) for name, each in value.items()}
        else:
            kept[key] = value if key in _VALUES else _pruned(value, keeps)
    return kept


def _is_structure(key: str, value: Any) -> bool:
    """A type that JSON lacks, such as Python's `int`, is passed over too."""
    if key != "type":
        return key in _STRUCTURE
    return all(each in _TYPES for each in (value if isinstance(value, list) else [value]))


def _is_no_bad_pattern(key: str, value: Any) -> bool:
    """llguidance's regular expressions have no look-around and no back-references."""
    if key != "pattern":
        return key != "patternProperties"
    alone = LLMatcher.grammar_from_json_schema(json.dumps({"type": "string", "pattern": value}))
    return not LLMatcher.validate_grammar(alone)
