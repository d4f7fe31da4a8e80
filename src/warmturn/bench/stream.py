"""Reads one streamed chat completion, in any server's dialect."""

import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn.http_client import server_sent_events
from warmturn.workload.conversation import Message

Json = dict[str, Any]
Tokens = NDArray[np.uint32]

_OUTPUT = ("content", "reasoning_content", "reasoning", "tool_calls", "function_call", "refusal")


class TurnError(Exception):
    """The server refused a request, or did not finish it."""


@dataclass
class StreamedReply:
    """A reply and its timing, by `time.perf_counter`. What the server did not say is None."""

    sent_at: float
    first_token_at: float = 0.0
    ended_at: float = 0.0
    text: str = ""
    reasoning: str = ""
    finished: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    reply_tokens: int | None = None
    rebuilt_tokens: int = 0
    causes: dict[str, int] = field(default_factory=dict)
    prompt_ids: Tokens | None = None
    reply_ids: list[int] = field(default_factory=list)

    def message(self) -> Message:
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text} | reasoning


async def read_reply(chunks: AsyncIterator[bytes], sent_at: float) -> StreamedReply:
    reply = StreamedReply(sent_at)
    async for data in server_sent_events(chunks):
        arrived_at = time.perf_counter()
        try:
            if data != b"[DONE]":
                _take(reply, json.loads(data), arrived_at)
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise TurnError(f"not a chat completion event: {data[:80]!r}") from error
    if not reply.finished:
        raise TurnError("the stream ended with no finish reason")
    reply.ended_at = time.perf_counter()
    return reply


def error_text(body: Any) -> str:
    """The message in an error body, wherever this server puts it."""
    while isinstance(body, dict) and (keys := [k for k in ("error", "message") if body.get(k)]):
        body = body[keys[0]]
    return " ".join(str(body).split())[:200]


def _take(reply: StreamedReply, event: Json, arrived_at: float) -> None:
    if event.get("error"):
        raise TurnError(error_text(event))
    if ids := event.get("prompt_token_ids"):
        reply.prompt_ids = np.array(ids, np.uint32)
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        ids = choice.get("token_ids") or []
        reply.finished |= bool(choice.get("finish_reason"))
        # An opening role and a keep-alive are not output. Half a character has only its id.
        if not reply.first_token_at and (ids or reply.finished or any(map(delta.get, _OUTPUT))):
            reply.first_token_at = arrived_at
        if not choice.get("index"):
            reply.text += delta.get("content") or ""
            reply.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            reply.reply_ids += ids
    if usage := event.get("usage"):
        reply.prompt_tokens = _count(usage.get("prompt_tokens"))
        reply.reply_tokens = _count(usage.get("completion_tokens"))
        reply.cached_tokens = _count(
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        )
    if report := event.get("cache_report"):
        reply.causes = {cause: int(n) for cause, n in (report.get("computed") or {}).items()}
        reply.rebuilt_tokens = int(report.get("rebuilt_tokens") or 0)


def _count(value: Any) -> int | None:
    return None if value is None else int(value)
