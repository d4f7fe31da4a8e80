"""Recent responses, for `previous_response_id`. They are kept in memory, and apart by salt."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass

from warmturn.dialogue import Json, Message, Tool
from warmturn.errors import RequestError

CAPACITY_BYTES = 256 << 20
_MESSAGE_BYTES = 512  # beside its text


@dataclass(frozen=True)
class Past:
    """What a later request goes on from. As at OpenAI, `instructions` are no part of it."""

    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()  # that items brought


@dataclass(frozen=True)
class Stored:
    response: Json
    past: Past


class ResponseStore:
    def __init__(self, capacity_bytes: int = CAPACITY_BYTES):
        self._room_bytes, self._lock = capacity_bytes, threading.Lock()
        self._entries: OrderedDict[tuple[str | None, str], tuple[Stored, int]] = OrderedDict()

    def put(self, salt: str | None, stored: Stored) -> None:
        """The least recently used make room."""
        size_bytes = _size_bytes(stored)
        with self._lock:
            self._entries[salt, stored.response["id"]] = stored, size_bytes
            self._room_bytes -= size_bytes
            while self._room_bytes < 0:
                self._room_bytes += self._entries.popitem(last=False)[1][1]

    def get(self, salt: str | None, response_id: str, param: str | None = None) -> Stored:
        with self._lock:
            if (salt, response_id) not in self._entries:
                message = f"the response {response_id!r} is not stored, or no longer"
                code = "previous_response_not_found" if param else "not_found"
                raise RequestError(message, code=code, param=param)
            self._entries.move_to_end((salt, response_id))
            return self._entries[salt, response_id][0]

    def delete(self, salt: str | None, response_id: str) -> None:
        self.get(salt, response_id)
        with self._lock:
            self._room_bytes += self._entries.pop((salt, response_id), (None, 0))[1]


def _size_bytes(stored: Stored) -> int:
    """History that responses share is counted for each."""
    messages = stored.past.messages
    calls = [call.arguments for message in messages for call in message.calls]
    rest = json.dumps([stored.response, calls, [tool.spec for tool in stored.past.tools]])
    return len(rest) + sum(len(m.content) + len(m.reasoning) + _MESSAGE_BYTES for m in messages)
