"""Reshapes messages for a template, such that a longer history begins as a shorter one did."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby, takewhile

from warmturn.chat.escaping import Escaper
from warmturn.chat.formats import JSON_IN_TAGS, KIMI, CallFormat, ThoughtFormat
from warmturn.chat.harmony import fitting as harmony
from warmturn.chat.harmony.markup import HARMONY
from warmturn.chat.plain_schemas import plain_tools
from warmturn.chat.traits import NUMBERED_ID, Traits
from warmturn.chat.writer import SHORT_ID
from warmturn.dialogue import SYSTEM_ROLES, Call, Dialogue, Json, Message

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_TOOLS = """You can call these tools:
<tools>
{}
</tools>

Write each call like this, and its result will come in the next message:
{}"""
_EXAMPLE = Call("", "the tool's name", {"an argument's name": "its value"})
_FILLER = "OK."  # It stands for a reply that a template insists on.


def fit(dialogue: Dialogue, traits: Traits, escaper: Escaper) -> tuple[list[Message], list[Json]]:
    """The messages and the tools to give the template, with the client's text escaped."""
    messages = list(dialogue.messages)
    tools = dialogue.listed_tools
    if traits.syntax is HARMONY:
        messages = list(map(harmony.without_markers, messages))
    if traits.lists_tools and not traits.shows_references:
        tools = plain_tools(tools)
    messages = list(map(escaper.escape_message, messages))
    tools = escaper.escape(tools)
    if not traits.has_developer_role:
        messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    head = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
    rest = messages[len(head) :]
    if _lacks_user(rest, traits, bool(tools)):
        rest.insert(0, Message("user", origin=(rest or messages)[0].origin))
    if not traits.shows_later_system:
        rest = _without_system(rest)
    if traits.has_reasoning_in_content and traits.syntax.thought:
        rest = [_with_reasoning_as_text(message, traits.syntax.thought) for message in rest]
    if traits.syntax is HARMONY:
        tools = list(map(harmony.fit_tool, tools))
    elif tools and not traits.lists_tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = traits.syntax.calls.write([_EXAMPLE])
        head = [*head, Message("system", _TOOLS.format(listing, example))]
        tools = []
    rest = list(_fit_calls(rest, traits))
    if not traits.takes_any_order:
        rest = [_merged(list(run)) for _, run in groupby(rest, _speaker)]
    if traits.needs_text_replies:
        rest = list(_with_text_replies(rest))
    if head and not traits.keeps_system and rest and rest[0].role == "user":
        first = replace(rest[0], content=_merged([*head, rest[0]]).content)
        return [first, *rest[1:]], tools
    return [_merged(head), *rest] if head else rest, tools


def for_template(message: Message) -> Json:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
    }
    given: Json = {key: value for key, value in optional.items() if value}
    if message.role == "tool" and message.call_id is not None:
        given["tool_call_id"] = message.call_id
    return {"role": message.role, "content": message.content, **message.extra, **given}


def _lacks_user(messages: list[Message], traits: Traits, has_tools: bool) -> bool:
    """Compaction can cut a history anywhere. Only a greeting may come before the user's first
    message, where the template allows that, so that a history does not change when one comes."""
    before = list(takewhile(lambda message: message.role != "user", messages))
    if traits.needs_a_user and len(before) == len(messages):
        return True
    if not traits.takes_any_order or (has_tools and traits.needs_user_before_tools):
        return bool(before) or not messages
    begins_with_result = bool(before) and before[0].role == "tool" and traits.shows_results
    return begins_with_result or (traits.needs_a_user and any(m.role == "tool" for m in before))


def _fit_calls(messages: Iterable[Message], traits: Traits) -> Iterable[Message]:
    if not traits.shows_calls:
        messages = (_with_calls_as_text(message, traits.syntax.calls) for message in messages)
    if not traits.shows_results:
        return _with_results_as_text(messages)
    if not traits.shows_stray_results:
        messages = _paired(messages)
    if traits.syntax is HARMONY:
        return harmony.fit_messages(messages)
    if traits.needs_short_ids:
        messages = map(_with_short_ids, messages)
    if traits.syntax.calls is KIMI:
        return _numbered(messages, traits.numbers_calls)
    if traits.shows_calls and not traits.shows_several_calls:
        return _one_call_each(messages)
    return messages


def _speaker(message: Message) -> object:
    return message.role if message.role != "tool" else object()


def _merged(run: list[Message], separator: str = "\n\n") -> Message:
    content = separator.join(message.content for message in run if message.content)
    return replace(run[0], content=content, calls=tuple(c for m in run for c in m.calls))


def _without_system(messages: list[Message]) -> list[Message]:
    """Folds system messages into the user's. A user message of their own would make some templates
    drop the reasoning before it."""
    runs: list[list[Message]] = []
    for message in messages:
        if message.role in SYSTEM_ROLES:
            message = replace(
                message, role="user", content=f"<system>\n{message.content}\n</system>"
            )
            if runs and runs[-1][0].role in ("user", "tool"):
                runs[-1].append(message)
                continue
        runs.append([message])
    return [_merged(run) for run in runs]


def _with_reasoning_as_text(message: Message, thought: ThoughtFormat) -> Message:
    if not message.reasoning:
        return message
    content = thought.gap.join([thought.opener, message.reasoning, thought.closer, message.content])
    return replace(message, content=content, reasoning="")


def _with_calls_as_text(message: Message, written: CallFormat) -> Message:
    if not message.calls:
        return message
    text = message.content
    gap = "\n" if written is JSON_IN_TAGS and text and not text.endswith("\n") else ""
    return replace(message, content=text + gap + written.write(message.calls), calls=())


def _with_short_ids(message: Message) -> Message:
    """Each new id depends only on the client's, so it is the same in every turn."""

    def shortened(call_id: str) -> str:
        ending = call_id[-9:]
        if SHORT_ID.fullmatch(ending):
            return ending
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=shortened(call.id)) for call in message.calls)
    call_id = None if message.call_id is None else shortened(message.call_id)
    return replace(message, calls=calls, call_id=call_id)


def _with_text_replies(messages: Iterable[Message]) -> Iterator[Message]:
    """Adds a reply where the user speaks again before a tool loop has ended with one."""
    awaits_reply = False
    for message in messages:
        if message.role == "user":
            if awaits_reply:
                yield Message("assistant", _FILLER, origin=message.origin)
            awaits_reply = True
        elif message.role == "assistant" and not message.calls:
            awaits_reply = False
        yield message


def _result_as_text(result: Message) -> Message:
    return Message("user", f"\n{result.content}\n".join(RESULT_TAGS), origin=result.origin)


def _with_results_as_text(messages: Iterable[Message]) -> Iterator[Message]:
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        yield from [_merged(list(map(_result_as_text, run)), "\n")] if is_result else run


def _paired(messages: Iterable[Message]) -> Iterator[Message]:
    """Gives each result the id of a call just before it: its own, or else one that is unanswered.
    Any other result, as when compaction has dropped its call, becomes the user's text."""
    waiting: list[Call] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            others = list(run)
            waiting = list(others[-1].calls)
            yield from others
            continue
        results = list(run)
        strays = []
        named = {result.call_id for result in results}
        for result in results:
            own = (call for call in waiting if call.id == result.call_id)
            if call := next(own, None) or next((c for c in waiting if c.id not in named), None):
                waiting.remove(call)
                yield replace(result, call_id=call.id)
            else:
                strays.append(result)
        yield from _with_results_as_text(strays)


def _numbered(messages: Iterable[Message], restarts: bool) -> Iterator[Message]:
    """Kimi names a tool only in the call's id, so ids must be as it writes them."""
    numbers = count()
    waiting: dict[str | None, list[str]] = {}  # new ids that have no result yet, by the client's
    for message in messages:
        if message.calls:
            numbers = count() if restarts else numbers
            calls = [
                replace(call, id=NUMBERED_ID.format(call.name, next(numbers)))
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
    """Splits replies for a template that shows one call in a message, and no text beside it."""
    for message in messages:
        if message.content or not message.calls:
            yield replace(message, calls=())
        yield from (replace(message, content="", calls=(call,)) for call in message.calls)
