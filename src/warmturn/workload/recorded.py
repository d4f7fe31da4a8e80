"""Recorded conversations: each is OpenAI messages, as a list or under `messages`.

Each assistant message marks a request. The recorded reply replaces the server's in the history,
so that every server is sent the same prompts.
"""

from collections.abc import Iterator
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
from warmturn.workload.jsonfile import read_values

_Record = tuple[list[Message], tuple[dict[str, Any], ...]]  # messages and tools

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_FIELDS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "reasoning")


def read(path: Path, conversations: int | None, turns: int | None, seed: int) -> list[Conversation]:
    """The first turns of the first conversations. Files hold no times, so the seed draws pauses."""
    records = islice(_records(path), conversations)
    found = [
        Conversation(turns_of(messages, seed, index)[:turns], tools)
        for index, (messages, tools) in enumerate(records)
    ]
    if not found:
        raise SetupError(f"{path} holds no conversations")
    return found


def turns_of(messages: list[Message], seed: int, index: int) -> tuple[Turn, ...]:
    """`index` is the conversation's among those read."""
    rng, turns = Random(f"{seed} {index}"), []
    for start, end in pairwise([0, *_request_ends(messages)]):
        by_tool = messages[end - 1]["role"] in ("tool", "function")
        pause_s = draw_pause(rng, TOOL_PAUSE_S if by_tool else USER_PAUSE_S)
        turns.append(Turn(tuple(messages[start:end]), pause_s, dropped=1 if start else 0))
    return tuple(turns)


def _request_ends(messages: list[Message]) -> list[int]:
    """A request ends where a user or a tool is answered, or at the end of the recording."""
    roles = [*(message["role"] for message in messages), "assistant"]
    return [
        end
        for end, (last, following) in enumerate(pairwise(roles), 1)
        if following == "assistant"
        and last != "assistant"
        and not set(roles[:end]) <= {"system", "developer"}
    ]


def _records(path: Path) -> Iterator[_Record]:
    for line, value in read_values(path):
        several = isinstance(value, list) and any(map(_is_conversation, value))
        for number, each in enumerate(value if several else [value], 1):
            try:
                yield parse(each)
            except ValueError as error:
                where = f"conversation {number}" if several else f"line {line}"
                raise SetupError(f"{path}, {where}: {error}") from error


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and "messages" in value)


def parse(value: Any) -> _Record:
    """Raises ValueError."""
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
    given = value.get("role") if isinstance(value, dict) else None
    if (role := str(given).strip().lower()) not in _ROLES:
        found = "" if given is None else f", not {given!r}"
        raise ValueError(f'message {index} needs a "role", one of {", ".join(_ROLES)}{found}')
    content = value.get("content")
    if not isinstance(content, str | list) and (content, role) != (None, "assistant"):
        raise ValueError(f'message {index} needs a "content": text, or a list of parts')
    others = {key: value[key] for key in _FIELDS if value.get(key) not in (None, [])}
    return {"role": role, "content": content} | others
