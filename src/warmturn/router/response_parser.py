"""Reads the usage and the stop reason from a response as it is relayed, in any server's dialect."""

from contextlib import suppress
from typing import Any

import msgspec

from warmturn.cache.ending import Stop
from warmturn.dialogue import Json

LONGEST_LINE = 64 << 20
_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool"),
    **dict.fromkeys(("length", "max_tokens", "model_context_window_exceeded"), "length"),
}
_MALFORMED = ValueError, TypeError, KeyError, AttributeError, RecursionError, msgspec.DecodeError
_NOT_TEXT = ("reasoning_content", "reasoning", "tool_calls", "function_call", "refusal")


class ResponseParser:
    """What a response has said so far. A field that the server has not given is None."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.stop: Stop | None = None
        self.has_output = False
        self.has_text = False
        self.has_failed = False
        self.error_code: str | None = None
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens = 0
        self.report: Json | None = None
        self.last_object: Json | None = None  # The Responses API's object, once it is complete.
        self.item_ids: list[str] = []  # The ids of its output items.
        self.first_object: Json = {}  # The same, as its stream first gave it.
        self.events = 0
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> None:
        """Parses the next chunk of a stream."""
        self._rest += chunk
        if b"\n" in chunk or len(self._rest) > LONGEST_LINE:
            *lines, self._rest = (self._rest + b"\n" * (b"\n" not in chunk)).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self.parse(line[5:])

    def parse(self, data: bytes | bytearray) -> None:
        """Parses one event, or a whole response. Anything malformed is ignored."""
        with suppress(*_MALFORMED):
            event = msgspec.json.decode(data)
            kind = event.get("type") or ""
            self.events = self.events + 1
            if kind == "response.created":
                self.first_object = dict(event["response"])
            self.has_output |= kind.endswith((".delta", "block_delta", "item.added", "block_start"))
            self.has_text |= "text" in (event.get("delta") or {}) if "block" in kind else False
            for each in (event, event.get("response"), event.get("message"), event.get("delta")):
                if isinstance(each, dict):
                    self._parse_object(each)

    def _parse_object(self, body: Json) -> None:
        self.id = self.id or (body["id"] if isinstance(body.get("id"), str) else None)
        self.has_failed |= bool(body.get("error"))
        if isinstance(error := body.get("error"), dict):
            names = (error.get(name) for name in ("code", "type"))
            self.error_code = next((each for each in names if each and isinstance(each, str)), None)
        own = body.get("cache_report") or (body.get("kv_transfer_params") or {}).get("cache_report")
        self.report = own or self.report
        self._note_usage(body.get("usage") or {}, body.get("timings") or {})
        for choice in body.get("choices") or ():
            said = choice.get("delta") or choice.get("message") or {}
            self.has_text |= bool(choice.get("text") or said.get("content"))
            self.has_output |= self.has_text or any(map(said.get, _NOT_TEXT))
            self._note_stop(choice.get("finish_reason"))
        self._note_stop(body.get("stop_reason"))
        if body.get("type") == "message":
            self.has_text |= any(block.get("text") for block in body.get("content") or ())
        if body.get("object") == "response" and body.get("status") in ("completed", "incomplete"):
            kinds = [str(item.get("type")) for item in body.get("output") or ()]
            self.last_object = body
            self.has_text = "message" in kinds
            self.item_ids = [str(item.get("id")) for item in body.get("output") or ()]
            reason = "tool_use" if any(kind.endswith("_call") for kind in kinds) else "stop"
            self._note_stop("length" if body["status"] == "incomplete" else reason)

    def _note_stop(self, reason: str | None) -> None:
        if reason:
            self.stop = _STOPS.get(reason, "stop")
            self.has_output = True

    def _note_usage(self, usage: Json, timings: Json) -> None:
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        read, written = (usage.get(f"cache_{way}_input_tokens") for way in ("read", "creation"))
        cached = _first(details.get("cached_tokens"), read, timings.get("cache_n"))
        prompt = _first(usage.get("prompt_tokens"), usage.get("input_tokens"))
        if prompt:  # Anthropic's leaves out what has to do with the cache
            self.prompt_tokens = prompt + (_first(read) or 0) + (_first(written) or 0)
        self.cached_tokens = _first(cached, self.cached_tokens)
        output = _first(usage.get("completion_tokens"), usage.get("output_tokens"))
        self.output_tokens = output or self.output_tokens


def _first(*counts: Any) -> int | None:
    return next((each for each in counts if type(each) is int and 0 <= each < 2**31), None)
