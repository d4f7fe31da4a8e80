"""The response of Anthropic's Messages API."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from warmturn.dialogue import Json
from warmturn.errors import ContextFullError, RequestError
from warmturn.protocol.messages.body import THREAD_UNSUPPORTED, MessagesBody
from warmturn.protocol.reply import Reply, status_of
from warmturn.request import Output

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # clients drop thinking that has none


class MessagesReply(Reply[MessagesBody]):
    """Writes the response of `/v1/messages`."""

    ID_PREFIX = "msg_"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._so_far = Output(0)
        self._started = False
        self._blocks = 0  # How many have begun.
        self._open = ""  # The type of the block that has not yet ended.

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        self._so_far = replace(output, call_deltas=[])
        thinking = {"type": "thinking", "thinking": output.reasoning, "signature": _SIGNATURE}
        blocks: list[Json] = [thinking] if output.reasoning else []
        if output.text or not output.calls:
            blocks.append({"type": "text", "text": output.text})
        blocks += [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            for call in output.calls
        ]
        return self._message() | {"content": blocks} | self._stop() | self._report()

    def opening(self) -> Iterator[Json]:
        """Yields nothing. `message_start` waits a while for the first token, to report the cache
        hit."""
        return iter(())

    def keep_alive(self) -> Iterator[Json]:
        yield from self._start()
        yield {"type": "ping"}

    def events(self, output: Output) -> Iterator[Json]:
        steps = (
            (self._calls, self._words) if self._so_far.call_deltas else (self._words, self._calls)
        )
        self._so_far.extend(output)
        yield from self._start()
        for step in steps:
            yield from step(output)
        if output.finish_reason:
            if not (self._so_far.text or self._so_far.call_deltas):
                yield from self._begin({"type": "text", "text": ""})
            yield from self._end()
            yield {
                "type": "message_delta",
                "delta": self._stop(),
                "usage": self._usage(),
            } | self._report()
            yield {"type": "message_stop"} | self._report()

    @staticmethod
    def error_body(error: RequestError) -> Json:
        message = str(error)
        if isinstance(error, ContextFullError):
            message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
        kind = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
        details = (
            {"details": {"error_code": error.code}} if error.code == THREAD_UNSUPPORTED else {}
        )
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def _start(self) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message()}

    def _words(self, output: Output) -> Iterator[Json]:
        for kind, text in (("thinking", output.reasoning), ("text", output.text)):
            if text:
                if self._open != kind:
                    blank = {"signature": ""} if kind == "thinking" else {}
                    yield from self._begin({"type": kind, kind: "", **blank})
                yield self._delta({"type": f"{kind}_delta", kind: text})

    def _calls(self, output: Output) -> Iterator[Json]:
        for delta in output.call_deltas:
            if delta.is_first:
                use = {"type": "tool_use", "id": delta.id, "name": delta.name, "input": {}}
                yield from self._begin(use)
            yield self._delta({"type": "input_json_delta", "partial_json": delta.arguments})

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end()
        self._blocks = self._blocks + 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._blocks - 1, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}

    def _end(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield {"type": "content_block_stop", "index": self._blocks - 1}

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._served.model}
        unended: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return head | unended | {"usage": self._usage()}

    def _stop(self) -> Json:
        output = self._so_far
        if output.finish_reason == "length":
            asked = len(output.token_ids) == self._requests[0].sampling.max_tokens
            reason = "max_tokens" if asked else "model_context_window_exceeded"
        elif output.calls and len(output.calls) >= len(output.call_deltas):
            # Not if one that was streamed is unfinished: the SDKs would run it on what had come.
            reason = "tool_use"
        else:
            reason = "stop_sequence" if output.stop_string else "end_turn"
        stop_string = output.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> Json:
        cached = self._so_far.report.cached_tokens if self._so_far.report else 0
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._so_far.token_ids),
        }

    def _report(self) -> Json:
        return {"cache_report": self._so_far.report and self._so_far.report.to_json()}
