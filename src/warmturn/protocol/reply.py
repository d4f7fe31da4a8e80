"""What the responses of all APIs share."""

import json
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Call, Form, Json, Tool
from warmturn.errors import RequestError
from warmturn.protocol.body import GenerationBody
from warmturn.request import Output, Request

B = TypeVar("B", bound=GenerationBody)

_STATUS = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "previous_response_not_found": 404,
    "method_not_allowed": 405,
    "requests_running": 409,
    "request_too_large": 413,
    "queue_full": 429,
    "internal_error": 500,
    "queue_timeout": 503,
    "unavailable": 503,
}


def status_of(error: RequestError) -> int:
    return _STATUS.get(error.code, 400)


@dataclass(frozen=True)
class ServedModel:
    """What a response needs to know of the model."""

    model: str
    numerics_id: str
    tokenizer: Tokenizer


class Reply(ABC, Generic[B]):
    """Writes the engine's outputs in one API's format, either whole or as a stream's events. An
    output's `index` counts choices across all the prompts."""

    ID_PREFIX: ClassVar[str]
    END: ClassVar[str] = ""  # of a stream

    def __init__(self, body: B, requests: list[Request], served: ServedModel):
        self._body = body
        self._requests = requests
        self._served = served
        self.id = requests[0].id
        self._created = int(time.time())
        self._prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)

    @classmethod
    def new_id(cls) -> str:
        return cls.ID_PREFIX + uuid.uuid4().hex

    @abstractmethod
    def whole(self, outputs: list[Output]) -> Json:
        """The response without streaming, from one finished output for each choice."""

    @abstractmethod
    def opening(self) -> Iterator[Json]:
        """The events that begin a stream."""

    @abstractmethod
    def events(self, output: Output) -> Iterator[Json]:
        """The events for one output."""

    @abstractmethod
    def keep_alive(self) -> Iterator[Json]:
        """Events that add nothing. Some clients give up on a stream that sends only comments."""

    def _tool(self, name: str) -> Tool:
        return tool_named(name, self._requests[0].form)

    def failure(self, error: RequestError) -> Iterator[Json]:
        yield self.error_body(error)

    @staticmethod
    def error_body(error: RequestError) -> Json:
        kind = "invalid_request_error" if status_of(error) < 500 else "server_error"
        return {
            "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        }

    @staticmethod
    def encode(events: Iterable[Json]) -> str:
        # ASCII only: some clients end a line at any of Unicode's separators.
        return "".join(
            (f"event: {event['type']}\n" if "type" in event else "")
            + f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
            for event in events
        )


def tool_named(name: str, form: Form | None) -> Tool:
    """The tool that a call names. One that the request lacks is taken for a function."""
    return next((tool for tool in (form.tools if form else ()) if tool.name == name), Tool(name))


def custom_input(call: Call) -> str:
    text = call.arguments.get("input")
    return text if isinstance(text, str) else call.arguments_text


class CustomInput:
    """Streams the text that a custom tool takes, which the model writes as the argument `input`."""

    _OPENING = '{"input": "'
    _STRING = re.compile(r'(?:[^"\\]+|\\.)*+')

    def __init__(self) -> None:
        self._unread = ""
        self._is_in_string = False
        self.text = ""  # so far

    def more(self, arguments: str, call: Call | None) -> str:
        """Returns the new text in a delta's arguments. `call` is given once the call is
        complete."""
        self._unread += arguments
        if not self._is_in_string and self._unread.startswith(self._OPENING):
            self._is_in_string = True
            self._unread = self._unread[len(self._OPENING) :]
        new = ""
        if call:
            new = custom_input(call)[len(self.text) :]
        elif self._is_in_string and (body := self._STRING.match(self._unread)):
            new = json.loads(f'"{body[0]}"')
            self._unread = self._unread[body.end() :]
        self.text += new
        return new
