"""Tools and output formats, as all APIs describe them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from warmturn.dialogue import Form, Json, Tool
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.protocol.body import Items, JsonObject
from warmturn.protocol.unsupported import unsupported_error

_NAME = re.compile(r"[\w.:/-]{1,256}")
# The client runs these, so they cannot be skipped, but only their makers' models know them.
_BUILT_IN: tuple[str, ...] = ("bash_", "text_editor_", "memory_", "computer", "browser_")
_BUILT_IN += ("local_shell", "shell", "apply_patch")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ToolSpec(JsonObject):
    """A tool's definition in any API. OpenAI's chat API nests under `function` or `custom` what the
    others have at the top."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    input_schema: Json | None = None  # Anthropic's name for them
    input_examples: list[Any] | None = None
    strict: bool | None = None
    format: Json | None = None
    function: "ToolSpec | None" = None
    custom: "ToolSpec | None" = None
    tools: Items["ToolSpec"] | None = None  # of a namespace
    execution: str | None = None
    defer_loading: bool | None = None
    cache_control: Any = None


def read_tools(specs: Sequence[ToolSpec] | None) -> tuple[Tool, ...]:
    """Converts the definitions, and skips hosted tools. If one of those was to find deferred tools,
    no tool is deferred."""
    specs = specs or []
    hosted_search = any(
        (spec.type or "").startswith("tool_search") and spec.execution != "client" for spec in specs
    )
    tools = tuple(_flatten(specs, None, defers=not hosted_search))
    limits.check(len(tools), limits.TOOLS, "tools", "tools")
    return tools


def qualified(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def form(
    tools: Sequence[Tool],
    mode: str,
    names: Sequence[str] | None,
    parallel: bool | None,
    schema: Json | None,
) -> Form:
    """Makes the `Form` that a reply must have. `mode` is auto, none or required. `names`, if given,
    are the only tools to choose from."""
    if mode not in ("auto", "none", "required"):
        raise unsupported_error("tool_choice", repr(mode))
    if names is not None:
        for name in set(names) - {tool.name for tool in tools}:
            message = f"tool_choice names {name!r}, which is not among the tools"
            raise RequestError(message, param="tool_choice")
        tools = [tool for tool in tools if tool.name in names]
    if mode == "required" and not tools:
        raise RequestError(
            "tool_choice demands a call, but there are no tools", param="tool_choice"
        )
    callable_tools = () if mode == "none" else tuple(tools)
    return Form(callable_tools, mode == "required", parallel is False, schema, names is not None)


class ToolChoice(JsonObject):
    """OpenAI's `tool_choice` object, in its nested shape or its flat one."""

    type: str | None = None
    name: str | None = None
    namespace: str | None = None
    function: "ToolChoice | None" = None
    custom: "ToolChoice | None" = None
    allowed_tools: "ToolChoice | None" = None
    mode: str = "auto"
    tools: Items["ToolChoice"] | None = None

    @property
    def named(self) -> str | None:
        inner = self.function or self.custom or self
        return inner.name and qualified(inner.name, inner.namespace)


def openai_form(
    tools: Sequence[Tool],
    choice: str | ToolChoice | None,
    parallel: bool | None,
    schema: Json | None,
) -> Form:
    if not isinstance(choice, ToolChoice):
        return form(tools, choice or "auto", None, parallel, schema)
    if choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        names = [each.named for each in allowed.tools or [] if each.named]
        return form(tools, allowed.mode, names, parallel, schema)
    if not choice.named:
        raise unsupported_error("tool_choice", f"of type {choice.type!r} without a name")
    return form(tools, "required", [choice.named], False, schema)


def read_schema(given: Json | None, param: str) -> Json | None:
    """The JSON schema that an output format asks for, or None for plain text."""
    kind = (given or {}).get("type", "text")
    if not given or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise unsupported_error(param, f"of type {kind!r}")
    holder = given.get("json_schema", given)
    if not (isinstance(holder, dict) and isinstance(holder.get("schema"), dict)):
        raise RequestError(f"{param} of type json_schema needs a schema object", param=param)
    return limits.check_schema(holder["schema"], param)


def _flatten(specs: Iterable[ToolSpec], namespace: str | None, defers: bool) -> Iterator[Tool]:
    for spec in specs:
        if spec.type == "namespace":
            yield from _flatten(spec.tools or [], _name(spec.name, namespace), defers)
        elif spec.type == "tool_search" and spec.execution == "client":
            yield Tool("tool_search", spec.description, _parameters(spec), "search")
        elif spec.type and spec.type.startswith(_BUILT_IN):
            raise unsupported_error("tools", f"of type {spec.type!r}, which has no schema,")
        elif spec.type in (None, "function", "custom"):
            inner = spec.function or spec.custom or spec
            free = spec.type == "custom" and inner.input_schema is None
            yield Tool(
                _name(inner.name, namespace),
                _with_grammar(inner) if free else _with_examples(inner),
                _FREE_TEXT if free else _parameters(inner),
                "custom" if free else "function",
                namespace,
                strict=bool(inner.strict),
                deferred=defers and bool(spec.defer_loading),
                breakpoint=bool(spec.cache_control or inner.cache_control),
            )


def _name(name: str | None, namespace: str | None) -> str:
    if not (name and _NAME.fullmatch(name)):
        message = (
            f"each of tools needs a name of letters, digits and _.:/-, not {(name or '')[:99]!r}"
        )
        raise RequestError(message, param="tools")
    return qualified(name, namespace)


def _parameters(spec: ToolSpec) -> Json | None:
    given = spec.input_schema if spec.parameters is None else spec.parameters
    return limits.check_schema(given, "tools")


def _with_examples(spec: ToolSpec) -> str | None:
    examples = (json.dumps(each, ensure_ascii=False) for each in spec.input_examples or [])
    lines = [spec.description, *(f"Example arguments: {each}" for each in examples)]
    return "\n".join(filter(None, lines)) if spec.input_examples else spec.description


def _with_grammar(spec: ToolSpec) -> str | None:
    grammar = (spec.format or {}).get("grammar", spec.format)
    if not (isinstance(grammar, dict) and grammar.get("definition")):
        return spec.description
    told = f"The input follows this {grammar.get('syntax')} grammar:\n{grammar['definition']}"
    return f"{spec.description}\n{told}" if spec.description else told
