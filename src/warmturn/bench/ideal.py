"""What a cache of infinite size, exact to the token, would have reused of each prompt.

It holds a prompt from when it is sent, and a reply from when it ends. It holds no reply's last
token, which is never fed back, and it computes each prompt's last token, for its logits.
"""

import bisect
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from warmturn.bench.client import Client, CompletedTurn
from warmturn.bench.stream import Tokens
from warmturn.workload.conversation import Message

Basis = Literal["token_ids", "tokenizer", "lengths"]


@dataclass(frozen=True)
class Ideal:
    """The tokens that an infinite cache would reuse in each turn. They are exact only if the server
    gave its own `token_ids`."""

    reused: list[int]
    basis: Basis


async def work_out(completed: Sequence[CompletedTurn], client: Client) -> Ideal | None:
    """Works out the ideal, or returns None if the server does not say how long its prompts are."""
    replies = [turn.reply for turn in completed]
    if any(reply.prompt_tokens is None for reply in replies):
        return None
    prompts = []
    outputs = []
    basis: Basis = "token_ids"
    for turn, reply in zip(completed, replies, strict=True):
        prompt = reply.prompt_ids
        if prompt is None:
            prompt = np.array(await client.prompt_ids(turn.request) or [], np.uint32)
        if len(prompt) != reply.prompt_tokens:
            return Ideal(by_lengths(completed), "lengths")
        output = reply.reply_ids
        if len(output) != reply.reply_tokens:
            basis = "tokenizer"
            output = await client.text_ids(reply.reasoning + reply.text) or []
        prompts.append(prompt)
        outputs.append(np.array(output[: max((reply.reply_tokens or 0) - 1, 0)], np.uint32))
    return Ideal(by_tokens(completed, prompts, outputs), basis)


def by_tokens(
    completed: Sequence[CompletedTurn], prompts: Sequence[Tokens], outputs: Sequence[Tokens]
) -> list[int]:
    """Finds each prompt's longest prefix among the earlier sequences. In a sorted list of them,
    that is shared with one of the prompt's neighbours."""
    held: list[bytes] = []
    reused = [0] * len(completed)
    for index, ended in _timeline(completed):
        prompt = prompts[index]
        key = prompt.tobytes() + (outputs[index].tobytes() if ended else b"")
        place = bisect.bisect(held, key)
        if not ended:
            neighbours = held[max(place - 1, 0) : place + 1]
            reused[index] = max((_shared(prompt[:-1], each) for each in neighbours), default=0)
        held.insert(place, key)
    return reused


def by_lengths(completed: Sequence[CompletedTurn]) -> list[int]:
    """An estimate that matches whole messages, and shares new tokens among them by their size."""
    ends: dict[bytes, int] = {}  # the position at which each known run of messages ends
    reused = [0] * len(completed)
    for index, ended in _timeline(completed):
        request = completed[index].request
        reply = completed[index].reply
        length = reply.prompt_tokens or 0
        messages = [{"tools": request.get("tools")}, *request["messages"], reply.message()]
        *keys, reply_key = _chained(messages)
        if ended:
            ends[reply_key] = length + max((reply.reply_tokens or 0) - 1, 0)
            continue
        known = max((count for count, key in enumerate(keys, 1) if key in ends), default=0)
        start = ends[keys[known - 1]] if known else 0
        reused[index] = max(min(start, length - 1), 0)
        sizes = np.cumsum([_size(message) for message in messages[known:-1]])
        for key, size in zip(keys[known:], sizes, strict=True):
            ends[key] = start + int((length - start) * size // max(sizes[-1], 1))
    return reused


def _timeline(completed: Sequence[CompletedTurn]) -> list[tuple[int, bool]]:
    """Each turn's index twice: as it is sent, and as it ends."""
    moments = [
        (moment, ended, index)
        for index, turn in enumerate(completed)
        for moment, ended in ((turn.reply.sent_at, False), (turn.reply.ended_at, True))
    ]
    return [(index, ended) for _, ended, index in sorted(moments)]


def _shared(prompt: Tokens, held: bytes) -> int:
    other = np.frombuffer(held, np.uint32)[: len(prompt)]
    differences = np.flatnonzero(prompt[: len(other)] != other)
    return int(differences[0]) if len(differences) else len(other)


def _chained(messages: Sequence[Message]) -> Iterator[bytes]:
    digest = hashlib.blake2b()
    for message in messages:
        digest.update(json.dumps(message, sort_keys=True).encode())
        yield digest.digest()


def _size(message: Message) -> int:
    return sum(len(str(value)) for value in message.values() if value)
