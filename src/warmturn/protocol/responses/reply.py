"""The response of OpenAI's Responses API."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from warmturn.dialogue import Call, Json
from warmturn.errors import RequestError
from warmturn.protocol.reply import CustomInput, Reply
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.request import CallDelta, Output

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
    "store": True,
    "metadata": {},
}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
_ARGUMENTS = {"function_call": "arguments", "custom_tool_call": "input"}  # the field, by item


class ResponsesReply(Reply[ResponsesBody]):
    """Writes the response of `/v1/responses`."""

    ID_PREFIX = "resp_"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._numbers = count()
        self._so_far = Output(0)
        self._items: list[Json] = []  # Those that are done.
        self._open: Json | None = None  # the item whose text or arguments are coming
        self._text = ""
        self._custom_input = CustomInput()
        given = self._body.model_dump(include=set(_ECHOED), exclude_unset=True, exclude_none=True)
        sampling = self._requests[0].sampling
        self._echo = (
            _ECHOED | given | {"temperature": sampling.temperature, "top_p": sampling.top_p}
        )

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        complete = [delta for delta in output.call_deltas if output.completed_by(delta)]
        *_, last = self.events(replace(output, call_deltas=complete))
        return dict(last["response"])

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response("in_progress"))

    def events(self, output: Output) -> Iterator[Json]:
        steps = (
            (self._calls, self._words) if self._so_far.call_deltas else (self._words, self._calls)
        )
        self._so_far.extend(output)
        for step in steps:
            yield from step(output)
        if not output.finish_reason:
            return
        is_prewarm = self._body.prewarms
        if not (self._so_far.text or self._so_far.call_deltas or is_prewarm):
            yield from self._write("message", "")
        status = (
            "incomplete" if output.finish_reason == "length" and not is_prewarm else "completed"
        )
        yield from self._close(status)
        report = {"cache_report": output.report and output.report.to_json()}
        response = self._response(status) | {"usage": self._usage()} | report
        self._body.remember(response)
        yield self._event(status, response=response) | report

    def failure(self, error: RequestError) -> Iterator[Json]:
        described = {"error": {"code": error.code, "message": str(error)}}
        yield self._event("failed", response=self._response("failed") | described)

    def _words(self, output: Output) -> Iterator[Json]:
        for kind, text in (("reasoning", output.reasoning), ("message", output.text)):
            if text:
                yield from self._write(kind, text)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not self._open or self._open["type"] != kind:
            yield from self._close("completed")
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open = _item(kind, "msg" if kind == "message" else "rs") | own
            self._text = ""
            yield self._item_event("added", self._open | {"content": []})
            yield self._part_event("content_part.added", part=_part(kind, ""))
        if text:
            self._text += text
            yield self._part_event(f"{_PARTS[kind]}.delta", delta=text, logprobs=[])

    def _close(self, status: str) -> Iterator[Json]:
        """Ends the open item. A call that is still open was malformed or cut off."""
        if self._open and (kind := self._open["type"]) in _PARTS:
            part = _part(kind, self._text)
            yield self._part_event(f"{_PARTS[kind]}.done", text=self._text, logprobs=[])
            yield self._part_event("content_part.done", part=part)
            yield from self._done(self._open | {"content": [part], "status": status})
        elif self._open:
            yield from self._end_call(None)

    def _calls(self, output: Output) -> Iterator[Json]:
        for delta in output.call_deltas:
            if delta.is_first:
                yield from self._begin_call(delta)
            assert self._open
            kind = self._open["type"]
            text = delta.arguments
            call = output.completed_by(delta)
            if kind == "custom_tool_call":
                text = self._custom_input.more(text, call)
            if text and kind in _ARGUMENTS:
                self._text += text
                yield self._call_event("delta", delta=text)
            if call:
                yield from self._end_call(call)

    def _begin_call(self, delta: CallDelta) -> Iterator[Json]:
        yield from self._close("completed")
        tool = self._tool(delta.name)
        named = {"name": delta.name}
        if tool.namespace:
            named = {"name": tool.name[len(tool.namespace) + 1 :], "namespace": tool.namespace}
        if tool.kind == "search":
            item = _item("tool_search_call", "ts") | {"execution": "client", "arguments": {}}
        elif tool.kind == "custom":
            item = _item("custom_tool_call", "ctc") | named | {"input": ""}
        else:
            item = _item("function_call", "fc") | named | {"arguments": ""}
        self._open = item | {"call_id": delta.id}
        self._text = ""
        self._custom_input = CustomInput()
        yield self._item_event("added", self._open)

    def _end_call(self, call: Call | None) -> Iterator[Json]:
        """Ends a call's item. An unfinished custom tool's input is left empty, since free text does
        not show that it is cut off, as JSON does."""
        assert self._open
        item = self._open | {"status": "completed" if call else "incomplete"}
        if key := _ARGUMENTS.get(item["type"]):
            item[key] = self._text if call or key == "arguments" else ""
            yield self._call_event("done", name=item["name"], **{key: item[key]})
        elif call:
            item["arguments"] = call.arguments
        yield from self._done(item)

    def _call_event(self, stage: str, **fields: Any) -> Json:
        assert self._open
        kind = self._open["type"]
        place = {"output_index": len(self._items)}
        name = f"{kind}_{_ARGUMENTS[kind]}.{stage}"
        return self._event(name, item_id=self._open["id"], **place, **fields)

    def _done(self, item: Json) -> Iterator[Json]:
        yield self._item_event("done", item)
        self._items.append(item)
        self._open = None

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, stage: str, item: Json) -> Json:
        return self._event(f"output_item.{stage}", output_index=len(self._items), item=item)

    def _part_event(self, kind: str, **fields: Any) -> Json:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self._items), "content_index": 0}
        return self._event(kind, **place, **fields)

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._served.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": list(self._items),
            "usage": None,
        } | self._echo

    def _usage(self) -> Json:
        output = self._so_far
        cached = output.report.cached_tokens if output.report else 0
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": len(output.token_ids),
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": self._prompt_tokens + len(output.token_ids),
        }


def _item(kind: str, prefix: str) -> Json:
    return {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}


def _part(kind: str, text: str) -> Json:
    return {"type": _PARTS[kind], "text": text} | ({"annotations": []} if kind == "message" else {})
