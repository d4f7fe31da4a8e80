"""Finds what a chat template can do by itself, by rendering small dialogues with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warmturn.chat.effort import probe_efforts
from warmturn.chat.formats import CALL_FORMATS, JSON_IN_TAGS, THOUGHT_FORMATS, Syntax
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
    shows_results: bool
    shows_stray_results: bool  # that follow no call
    has_reasoning_in_content: bool  # it has no field for reasoning, and leaves that in the text
    has_developer_role: bool
    shows_later_system: bool
    takes_any_order: bool  # else the user and the assistant must alternate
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
    result = Message("tool", "#4", call_id=call.id)
    one = shown(user, Message("assistant", "", "#7", (call,)), result, tools=tools)
    two = shown(user, Message("assistant", calls=(call, call)), result, result, tools=tools)
    is_harmony = "to=functions.probe" in one and harmony.CHANNEL in one
    own = next((each for each in CALL_FORMATS if each.head("probe") in one and "#3" in one), None)
    shows_calls = is_harmony or own is not None
    only_lists = "#6" not in one and all(each in one for each in ("#3", "<tool_call>", "arguments"))
    thought = next((each for each in THOUGHT_FORMATS if each.closer in source), None)
    with_thought = Message("assistant", f"{thought.opener}#7{thought.closer}#2" if thought else "")
    referring = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["#8"]}}}
    efforts = probe_efforts(source, lambda level: bool(shown(user, reasoning_effort=level)))
    return Traits(
        syntax=harmony.HARMONY if is_harmony else Syntax(own or JSON_IN_TAGS, thought),
        efforts=harmony.EFFORTS if is_harmony else efforts,
        lists_tools=shows_calls or only_lists,
        shows_references="#8" in shown(user, tools=[Tool("probe", "#3", referring)]),
        shows_calls=shows_calls,
        shows_several_calls=own is not None and two.count(own.head("probe")) > 1,
        numbers_calls=NUMBERED_ID.format("probe", 1) in two,
        shows_results=(shows_calls or only_lists) and "#4" in one,
        shows_stray_results="#4" in shown(user, reply, result, tools=tools),
        has_reasoning_in_content="#7" not in one and "#7" in shown(user, with_thought, user),
        has_developer_role="developer" in source,
        shows_later_system="#5" in shown(user, reply, system, user).partition("#2")[2],
        takes_any_order=bool(shown(user, user)),
        needs_a_user="#5" not in shown(system),
        needs_user_before_tools=(
            shown(reply, user, tools=tools) == shown(Message("user", "#2"), user, tools=tools) != ""
        ),
    )
