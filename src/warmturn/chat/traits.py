"""Finds what a chat template can do by itself, by rendering small dialogues with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warmturn.chat.effort import probe_efforts
from warmturn.chat.formats import (
    CALL_FORMATS,
    FRAMES,
    JSON_IN_TAGS,
    THOUGHT_FORMATS,
    CallFormat,
    Syntax,
)
from warmturn.chat.harmony import markup as harmony
from warmturn.dialogue import Call, Json, Message, Tool
from warmturn.errors import RequestError

NUMBERED_ID = "functions.{}:{}"  # Kimi's, of a tool's name and a call's number


@dataclass(frozen=True)
class Traits:
    """What a chat template supports. `fitting.py` makes up for whatever it lacks."""

    syntax: Syntax
    efforts: tuple[str, ...]
    lists_tools: bool  # and asks for calls in a format that is known
    shows_references: bool  # in a tool's schema
    shows_calls: bool
    shows_several_calls: bool  # in one message
    numbers_calls: bool  # in each message from 0, whatever their ids
    needs_short_ids: bool  # of nine letters and digits
    shows_results: bool
    shows_stray_results: bool  # that follow no call
    has_reasoning_in_content: bool  # it has no field for reasoning, and leaves that in the text
    has_thinking_switch: bool  # its variable `thinking` does what `enable_thinking` does elsewhere
    has_developer_role: bool
    keeps_system: bool  # it shows a leading system message whichever message is the last
    shows_later_system: bool
    takes_any_order: bool  # else the user and the assistant must alternate
    needs_text_replies: bool  # in that alternation, a reply with calls does not count
    needs_a_user: bool  # it refuses or drops a dialogue without a user's message
    needs_user_before_tools: bool  # it lists them in the first message, which it takes for a user's


def probe(source: str, render: Callable[[Sequence[Message], list[Json], Json], str]) -> Traits:
    def shown(*messages: Message, tools: Sequence[Tool] = (), **variables: Any) -> str:
        try:
            return render(messages, [tool.spec for tool in tools], variables)
        except RequestError:
            return ""

    user = Message("user", "#1")
    reply = Message("assistant", "#2")
    system = Message("system", "#5")
    call = Call(NUMBERED_ID.format("probe", 0), "probe", {"a": "#6"})
    tools = [Tool("probe", "#3", {"type": "object", "properties": {}})]

    def tool_loop(*calls: Call) -> list[Message]:
        results = [Message("tool", "#4", call_id=each.id) for each in calls]
        return [user, Message("assistant", "", "#7", calls), *results]

    one = shown(*tool_loop(call), tools=tools)
    short = replace(call, id="probe0000")
    needs_short_ids = not one and bool(one := shown(*tool_loop(short), tools=tools))
    call = short if needs_short_ids else call
    two = shown(*tool_loop(call, call), tools=tools)
    stray = shown(user, reply, Message("tool", "#4", call_id=call.id), tools=tools)
    is_harmony = "to=functions.probe" in one and harmony.CHANNEL in one
    own = _rendered_format(one, two) if "#3" in one else None
    cued = None if own else _cued_format(source)
    shows_calls = is_harmony or own is not None
    only_lists = "#6" not in one and all(each in one for each in ("#3", "<tool_call>", "arguments"))
    thought = next((each for each in THOUGHT_FORMATS if each.closer in source + one), None)
    frame = next((each for each in FRAMES if each.closer in one), None)
    has_reasoning_field = "#7" in one + shown(*tool_loop(call), tools=tools, thinking=True)
    syntax = Syntax(own or cued or JSON_IN_TAGS, thought, frame)
    with_thought = Message("assistant", f"{thought.opener}#7{thought.closer}#2" if thought else "")
    referring = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["#8"]}}}
    efforts = probe_efforts(source, lambda level: bool(shown(user, reasoning_effort=level)))

    def opens_thought(**variables: Any) -> bool:
        return bool(thought and shown(user, **variables).rstrip().endswith(thought.opener))

    return Traits(
        syntax=harmony.HARMONY if is_harmony else syntax,
        efforts=harmony.EFFORTS if is_harmony else efforts,
        lists_tools=shows_calls or only_lists or bool(cued and "#3" in shown(user, tools=tools)),
        shows_references="#8" in shown(user, tools=[Tool("probe", "#3", referring)]),
        shows_calls=shows_calls,
        shows_several_calls=own is not None and two.count(own.head("probe")) > 1,
        numbers_calls=NUMBERED_ID.format("probe", 1) in two,
        needs_short_ids=needs_short_ids,
        shows_results="#4" in stray if cued else (shows_calls or only_lists) and "#4" in one,
        shows_stray_results="#4" in stray and not needs_short_ids,
        has_reasoning_in_content=not has_reasoning_field
        and "#7" in shown(user, with_thought, user),
        has_thinking_switch=opens_thought(thinking=True) and not opens_thought(thinking=False),
        has_developer_role="developer" in source,
        keeps_system="#5" in shown(system, user, reply) or not shown(user, reply),
        shows_later_system="#5" in shown(user, reply, system, user).partition("#2")[2],
        takes_any_order=bool(shown(user, user)),
        needs_text_replies=shows_calls and not shown(*tool_loop(call), user, tools=tools),
        needs_a_user="#5" not in shown(system),
        needs_user_before_tools=(
            shown(reply, user, tools=tools) == shown(Message("user", "#2"), user, tools=tools) != ""
        ),
    )


def _rendered_format(one: str, two: str) -> CallFormat | None:
    """The format in which a template has rendered one call, and two."""
    for each in CALL_FORMATS:
        head = each.head("probe")
        if each.around[0] + head in one:
            is_unspaced = each.between and each.closer and each.tail + head in two
            return replace(each, between="") if is_unspaced else each
    return None


def _cued_format(source: str) -> CallFormat | None:
    """Some templates leave calls to the text of a reply. DeepSeek's are treated so too, since most
    of them drop markers from a lone call or from a later one."""
    fitting = (each for each in CALL_FORMATS if each.cues and all(c in source for c in each.cues))
    return next(fitting, None)
