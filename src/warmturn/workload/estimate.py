"""Estimates token ids without a tokenizer: one for each four bytes, and three for markup."""

import json
from array import array
from typing import Any

import numpy as np

from warmturn.cache.checkpoint import Rank
from warmturn.cache.tree import Ids
from warmturn.dialogue import SYSTEM_ROLES, Dialogue, Message
from warmturn.request import Extent, Prompt

TOKEN_BYTES = 4
_OPEN = b"\xff<<<"  # no UTF-8 text has that byte
_CLOSE = b"\xff>>>"


def prompt(dialogue: Dialogue) -> Prompt:
    messages = dialogue.messages
    if dialogue.tools:
        messages = (Message("system", _json(dialogue.listed_tools)), *messages)
    after_system = next((i for i, m in enumerate(messages) if m.role not in SYSTEM_ROLES), 0)
    data = bytearray()
    offers = {}
    extents = []
    for index, message in enumerate(messages):
        start = len(data) // TOKEN_BYTES
        if index:
            offers[start + 1] = Rank.MESSAGE
        offers[start + 2] = Rank.FORK if index == after_system > 0 else Rank.MESSAGE
        data += _header(message.role) + _body(message)
        extents.append(Extent(message.origin, start, range(start + 2, len(data) // TOKEN_BYTES)))
    start = len(data) // TOKEN_BYTES
    offers |= {start: Rank.LAST_MESSAGE, start + 1: Rank.MESSAGE}
    ids = array("i", data + _header("assistant"))
    return Prompt(ids, offers, extents[bool(dialogue.tools) :], 2, dialogue=dialogue)


def reply(message: Message) -> Ids:
    return np.frombuffer(_body(message), np.int32)


def text(given: str) -> Ids:
    return np.frombuffer(_padded(given), np.int32)


def _header(role: str) -> bytes:
    return _OPEN + (_padded(role) + bytes(TOKEN_BYTES))[:TOKEN_BYTES]


def _body(message: Message) -> bytes:
    calls = (_json({"name": call.name, "arguments": call.arguments}) for call in message.calls)
    return _padded("".join((message.reasoning, message.content, *calls))) + _CLOSE


def _padded(given: str) -> bytes:
    data = given.encode(errors="surrogatepass")
    return data + bytes(-len(data) % TOKEN_BYTES)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
