"""Recorded conversations: a line holds OpenAI messages, as a list or under `messages`.

Each assistant message marks a request. The recorded reply replaces the server's in the history,
so that every server is sent the same prompts.
"""

from itertools import islice, pairwise
from pathlib import Path
from random import Random
from typing import Any

from warmturn.errors import SetupError
from warmturn.workload.conversation import (
    TOOL_PAUSE_S,
    USER_PAUSE_S,
    Conversation,
    Message,
    Turn,
    draw_pause,
)
from warmturn.workload.lines import read_lines

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_FIELDS = (
    *("role", "content", "name", "tool_calls", "tool_call_id", "function_call"),
    *("reasoning_content", "reasoning"),
)


def read(path: Path, conversations: int | None, turns: int | None, seed: int) -> list[Conversation]:
    """The first turns of the first conversations. Files hold no times, so the seed draws pauses."""
    records = islice(read_lines(path, _record), conversations)
    found = [
        Conversation(_turns(messages, Random(f"{seed} {index}"))[:turns], tools)
        for index, (messages, tools) in enumerate(records)
    ]
    if not found:
        raise SetupError(f"{path} holds no conversations")
    return found


def _turns(messages: list[Message], rng: Random) -> tuple[Turn, ...]:
    turns = []
    for start, end in pairwise([0, *_request_ends(messages)]):
        by_tool = messages[end - 1]["role"] in ("tool", "function")
        pause_s = draw_pause(rng, TOOL_PAUSE_S if by_tool else USER_PAUSE_S)
        turns.append(Turn(tuple(messages[start:end]), pause_s, dropped=1 if start else 0))
    return tuple(turns)


def _request_ends(messages: list[Message]) -> list[int]:
    """A request ends where a user or a tool is answered, or at the end of the file's line."""
    roles = [*(message["role"] for message in messages), "assistant"]
    return [
        end
        for end, (last, following) in enumerate(pairwise(roles), 1)
        if following == "assistant"
        and last != "assistant"
        and not set(roles[:end]) <= {"system", "developer"}
    ]


def _record(value: Any) -> tuple[list[Message], tuple[dict[str, Any], ...]]:
    record = value if isinstance(value, dict) else {"messages": value}
    if not isinstance(record.get("messages"), list):
        raise ValueError('expected a list of messages, or an object with one under "messages"')
    messages = [_message(index, each) for index, each in enumerate(record["messages"])]
    if not _request_ends(messages):
        raise ValueError("no user or tool message to answer")
    tools = record.get("tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError('"tools" must be a list of objects')
    return messages, tuple(tools)


def _message(index: int, value: Any) -> Message:
    """Without the keys that loggers add and the nulls that SDKs dump, which servers may refuse."""
    if not isinstance(value, dict) or value.get("role") not in _ROLES:
        raise ValueError(f'message {index} needs a "role", one of {", ".join(_ROLES)}')
    content = value.get("content")
    if not isinstance(content, str | list) and (content, value["role"]) != (None, "assistant"):
        raise ValueError(f'message {index} needs a "content": text, or a list of parts')
    return {key: value[key] for key in _FIELDS if value.get(key) not in (None, [])} | {
        "content": content
    }
