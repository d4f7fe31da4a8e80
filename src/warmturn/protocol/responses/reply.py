"""The response."""

import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from warmturn.dialogue import Call, Json, Tool
from warmturn.errors import RequestError
from warmturn.protocol.reply import Reply, arguments_text, custom_input
from warmturn.protocol.responses.body import Responses
from warmturn.request import Output

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "store": True,
    "metadata": {},
}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesReply(Reply[Responses]):
    ID_PREFIX = "resp_"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._numbers, self._so_far = count(), Output(0)
        self._items: list[Json] = []  # that are done
        self._open: Json | None = None  # the item whose text is coming
        self._text = ""
        given = self._body.model_dump(include=set(_ECHOED), exclude_unset=True, exclude_none=True)
        sampling = self._requests[0].sampling
        self._echo = (
            _ECHOED | given | {"temperature": sampling.temperature, "top_p": sampling.top_p}
        )

    def whole(self, outputs: list[Output]) -> Json:
        *_, last = self.events(outputs[0])
        return dict(last["response"])

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response("in_progress"))

    def events(self, output: Output) -> Iterator[Json]:
        self._so_far.extend(output)
        for kind, text in (("reasoning", output.reasoning), ("message", output.text)):
            if text:
                yield from self._write(kind, text)
        if not output.finish_reason:
            return
        if not (self._so_far.text or output.calls):
            yield from self._write("message", "")
        status = "incomplete" if output.finish_reason == "length" else "completed"
        yield from self._close(status)
        for call in output.calls:
            yield from self._call(call)
        report = {"cache_report": output.report and output.report.to_json()}
        response = self._response(status) | {"usage": self._usage()} | report
        self._body.remember(response)
        yield self._event(status, response=response) | report

    def failure(self, error: RequestError) -> Iterator[Json]:
        described = {"error": {"code": error.code, "message": str(error)}}
        yield self._event("failed", response=self._response("failed") | described)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not self._open or self._open["type"] != kind:
            yield from self._close("completed")
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open, self._text = _item(kind, "msg" if kind == "message" else "rs") | own, ""
            yield self._item_event("added", self._open | {"content": []})
            yield self._part_event("content_part.added", part=_part(kind, ""))
        if text:
            self._text += text
            yield self._part_event(f"{_PARTS[kind]}.delta", delta=text, logprobs=[])

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            kind = self._open["type"]
            part = _part(kind, self._text)
            yield self._part_event(f"{_PARTS[kind]}.done", text=self._text, logprobs=[])
            yield self._part_event("content_part.done", part=part)
            yield from self._done(self._open | {"content": [part], "status": status})
            self._open = None

    def _call(self, call: Call) -> Iterator[Json]:
        form = self._requests[0].form
        tool = next(
            (t for t in (form.tools if form else ()) if t.name == call.name), Tool(call.name)
        )
        if tool.kind == "search":
            item = _item("tool_search_call", "ts") | {"call_id": call.id, "execution": "client"}
            yield self._item_event("added", item | {"arguments": {}})
            yield from self._done(item | {"arguments": call.arguments, "status": "completed"})
            return
        named = {"call_id": call.id, "name": tool.name}
        if tool.namespace:
            named |= {"name": tool.name[len(tool.namespace) + 1 :], "namespace": tool.namespace}
        if tool.kind == "custom":
            item, key, text = _item("custom_tool_call", "ctc") | named, "input", custom_input(call)
        else:
            item, key, text = (
                _item("function_call", "fc") | named,
                "arguments",
                arguments_text(call),
            )
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._item_event("added", item | {key: ""})
        yield self._event(f"{item['type']}_{key}.delta", **place, delta=text)
        yield self._event(f"{item['type']}_{key}.done", **place, name=item["name"], **{key: text})
        yield from self._done(item | {key: text, "status": "completed"})

    def _done(self, item: Json) -> Iterator[Json]:
        yield self._item_event("done", item)
        self._items.append(item)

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
