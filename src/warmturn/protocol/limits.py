"""Bounds on a request. Each is well above what real agents send."""

import json
import re
from typing import Any

import numpy as np
from pydantic_core import from_json

from warmturn.dialogue import Json
from warmturn.errors import RequestError

BODY_BYTES = 32 << 20
HEADER_BYTES = 64 << 10  # of all headers together
DEPTH = 64
FIELDS = 300_000  # of objects, with the objects and the lists themselves
VALUES = 2_000_000
MESSAGES = 10_000
STORED_ITEMS = 50_000  # of one chain of responses, in which a message is several
TOOLS = 1024
SCHEMA_BYTES = 256 << 10
PROPERTIES = 1000  # the time to compile a schema grows with their square
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
LONE_SURROGATES = 100_000
SALT_CHARACTERS = 1024  # of a salt, and of a tenant's name
LOGPROBS = 4_000_000  # in a response that is not streamed
UNREAD_BYTES = 32 << 20  # that wait for one stream's reader
ALL_UNREAD_BYTES = 128 << 20

_STRICT = json.JSONEncoder(allow_nan=False)
_STRUCTURE = b'"[]{}:,'
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(_STRUCTURE))


def check(count: int, limit: int, what: str, param: str | None = None) -> None:
    if count > limit:
        message = f"{param or 'the body'} has {count:,} {what}; the limit is {limit:,}"
        raise RequestError(message, code="limit_exceeded", param=param)


def check_schema(schema: Json | None, param: str) -> Json | None:
    check(len(json.dumps(schema)), SCHEMA_BYTES, "bytes in a schema", param)
    check(_widest(schema), PROPERTIES, "properties in one object of a schema", param)
    return schema


def load(data: bytes) -> Json:
    return check_finite(parse(data))


def parse(data: bytes) -> Json:
    _check_structure(data)
    try:
        body = _from_json(data)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    return body


def check_finite(body: Json) -> Json:
    if not _is_finite(body):
        param = next(name for name, value in body.items() if not _is_finite(value))
        raise RequestError(f"{param} has a number that is not finite", param=param)
    return body


def _from_json(data: bytes) -> Any:
    """Parses JSON. Half of a surrogate pair, left when a client cuts a text, becomes U+FFFD."""
    try:
        return from_json(data)
    except ValueError:
        unambiguous = data.replace(b"\\\\", rb"\u005c")  # each backslash now begins an escape
        mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", unambiguous, LONE_SURROGATES + 1)
        if not count:
            raise
    check(count, LONE_SURROGATES, "or more halves of surrogate pairs")
    return from_json(mended)


def _check_structure(data: bytes) -> None:
    """Checks the depth and the counts without parsing, which would hold up every other request."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings

    def found(characters: bytes) -> Any:
        return np.logical_or.reduce([marks == character for character in characters])

    opens = found(b"[{")
    closes = found(b"]}")
    depths = (opens.view(np.int8) - closes.view(np.int8)).cumsum(dtype=np.int32)
    check(int(depths.max(initial=0)), DEPTH, "levels of JSON depth")
    check(int(np.count_nonzero(opens | found(b":"))), FIELDS, "JSON fields, objects and lists")
    check(int(np.count_nonzero(found(b","))), VALUES, "JSON values")


def _widest(schema: Any) -> int:
    if not isinstance(schema, dict):
        return max(map(_widest, schema), default=0) if isinstance(schema, list) else 0
    listed = schema.get("properties")
    return max(len(listed) if isinstance(listed, dict) else 0, *map(_widest, schema.values()), 0)


def _is_finite(value: Any) -> bool:
    if isinstance(value, str | int):
        return True
    try:
        _STRICT.encode(value)
    except ValueError:
        return False
    return True
