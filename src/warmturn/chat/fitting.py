"""Reshapes messages for a template, such that a longer history begins as a shorter one did."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, takewhile

from warmturn.chat.formats import CALL_FORMATS, JSON_IN_TAGS, THOUGHT_FORMATS, Syntax
from warmturn.chat.harmony.fitting import fit_messages, fit_tool
from warmturn.chat.harmony.markup import CHANNEL, HARMONY
from warmturn.dialogue import SYSTEM_ROLES, Call, Dialogue, Json, Message, Tool
from warmturn.errors import RequestError

_TOOLS = """You can call these tools:
<tools>
{}
</tools>

Write each call like this, and its result will come in the next message:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""
_NUMBERED_ID = "functions.{}:{}"


@dataclass(frozen=True)
class Traits:
    """What a template can do by itself."""

    syntax: Syntax
    tools: bool
    several_calls: bool  # in one message
    numbers_calls: bool  # in each message from 0, whatever their ids
    developer: bool
    later_system: bool
    any_order: bool  # else the user and the assistant must alternate


def probe(source: str, render: Callable[[Sequence[Message], list[Json]], str]) -> Traits:
    def shown(*messages: Message, tools: Sequence[Tool] = ()) -> str:
        try:
            return render(messages, [tool.spec for tool in tools])
        except RequestError:
            return ""

    user, reply = Message("user", "#1"), Message("assistant", "#2")
    call = Call(_NUMBERED_ID.format("probe", 0), "probe", {})
    tool = Tool("probe", "#3", {"type": "object", "properties": {}})
    result = Message("tool", "#4", call_id=call.id)
    one = shown(user, Message("assistant", calls=(call,)), result, tools=[tool])
    two = shown(user, Message("assistant", calls=(call, call)), result, result, tools=[tool])
    own = [each for each in CALL_FORMATS if each.head("probe") in one and "#3" in one]
    thought = next((each for each in THOUGHT_FORMATS if each.closer in source), None)
    is_harmony = "to=functions.probe" in one and CHANNEL in one
    return Traits(
        HARMONY if is_harmony else Syntax(own[0] if own else JSON_IN_TAGS, thought),
        tools=is_harmony or bool(own),
        several_calls=not is_harmony and (not own or two.count(own[0].head("probe")) > 1),
        numbers_calls=_NUMBERED_ID.format("probe", 1) in two,
        developer="developer" in source,
        later_system="#5" in shown(user, reply, Message("system", "#5"), user).partition("#2")[2],
        any_order=bool(shown(user, user)),
    )


def fit(dialogue: Dialogue, traits: Traits) -> tuple[list[Message], list[Json]]:
    """The messages and the tools to give the template."""
    messages, tools = list(dialogue.messages), dialogue.listed_tools
    if not traits.developer:
        messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    head = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
    rest = messages[len(head) :]
    if not traits.later_system:
        rest = _without_system(rest)
    if traits.syntax is HARMONY:
        rest, tools = list(fit_messages(rest)), list(map(fit_tool, tools))
    elif not traits.tools:
        rest = list(_without_tools(rest))
        if tools:
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            head, tools = [*head, Message("system", _TOOLS.format(listing))], []
    elif traits.syntax.calls.after_number:
        rest = list(_numbered(rest, traits.numbers_calls))
    elif not traits.several_calls:
        rest = list(_one_call_each(rest))
    if not traits.any_order:
        rest = [_merged(list(run)) for _, run in groupby(rest, _speaker)]
        if rest and rest[0].role == "assistant":
            rest.insert(0, Message("user", origin=rest[0].origin))
    return [_merged(head), *rest] if head else rest, tools


def for_template(message: Message) -> Json:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **message.extra, **given}


def _speaker(message: Message) -> object:
    return message.role if message.role != "tool" else object()


def _merged(run: list[Message], separator: str = "\n\n") -> Message:
    content = separator.join(message.content for message in run if message.content)
    return replace(run[0], content=content, calls=tuple(c for m in run for c in m.calls))


def _without_system(messages: list[Message]) -> list[Message]:
    """A user message of its own would make some templates drop the reasoning before it."""
    runs: list[list[Message]] = []
    for message in messages:
        if message.role in SYSTEM_ROLES:
            message = replace(
                message, role="user", content=f"<system>\n{message.content}\n</system>"
            )
            if runs[-1][0].role in ("user", "tool"):
                runs[-1].append(message)
                continue
        runs.append([message])
    return [_merged(run) for run in runs]


def _without_tools(messages: Iterable[Message]) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = [
                Message("user", f"<tool_response>\n{m.content}\n</tool_response>", origin=m.origin)
                for m in run
            ]
            yield _merged(results, "\n")
            continue
        for message in run:
            calls = [
                JSON_IN_TAGS.head(call.name)
                + json.dumps(call.arguments, ensure_ascii=False)
                + JSON_IN_TAGS.tail
                for call in message.calls
            ]
            yield replace(
                message, content="\n".join(filter(None, [message.content, *calls])), calls=()
            )


def _numbered(messages: Iterable[Message], restarts: bool) -> Iterator[Message]:
    """Kimi names a tool only in the call's id, so ids must be as it writes them."""
    numbers = count()
    waiting: dict[str | None, list[str]] = {}  # new ids that have no result yet, by the client's
    for message in messages:
        if message.calls:
            numbers = count() if restarts else numbers
            calls = [
                replace(call, id=_NUMBERED_ID.format(call.name, next(numbers)))
                for call in message.calls
            ]
            waiting |= {old.id: [] for old in message.calls}  # some clients use an id again
            for old, new in zip(message.calls, calls, strict=True):
                waiting[old.id].append(new.id)
            yield replace(message, calls=tuple(calls))
        elif ids := waiting.get(message.call_id):
            yield replace(message, call_id=ids.pop(0))
        else:
            yield message


def _one_call_each(messages: Iterable[Message]) -> Iterator[Message]:
    """Such templates also pass over any text beside a call."""
    for message in messages:
        if message.content or not message.calls:
            yield replace(message, calls=())
        yield from (replace(message, content="", calls=(call,)) for call in message.calls)
