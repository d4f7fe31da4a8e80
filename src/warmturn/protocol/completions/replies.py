"""The responses of chat and text completions."""

import codecs
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from warmturn.cache.report import Report, total
from warmturn.dialogue import Call, Form, Json
from warmturn.protocol.completions.bodies import ChoicesBody
from warmturn.protocol.reply import CustomInput, Reply, custom_input, tool_named
from warmturn.request import CallDelta, FinishReason, Output, TokenScore


def finish_text(reason: FinishReason | None, has_called: bool) -> str | None:
    """A choice's `finish_reason`."""
    return "tool_calls" if has_called and reason == "stop" else reason


def call_json(call: Call, form: Form | None) -> Json:
    """One of a message's `tool_calls`."""
    if tool_named(call.name, form).kind == "custom":
        custom = {"name": call.name, "input": custom_input(call)}
        return {"id": call.id, "type": "custom", "custom": custom}
    function = {"name": call.name, "arguments": call.arguments_text}
    return {"id": call.id, "type": "function", "function": function}


class ChoicesReply(Reply[ChoicesBody]):
    """What the responses of chat and text completions share: `choices` and `usage`."""

    OBJECT: ClassVar[str]
    EVENT_OBJECT: ClassVar[str]
    END = "data: [DONE]\n\n"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._n = self._requests[0].sampling.n
        self._tokenizer = self._served.tokenizer
        self._head = {
            "id": self.id,
            "created": self._created,
            "model": self._served.model,
            "system_fingerprint": self._served.numerics_id,
        }
        self._reports: dict[int, Report] = {}  # of the choices that have finished
        self._calling: set[int] = set()  # the choices that have made a call
        self._generated = 0
        self.choices = self._n * len(self._requests)

    def whole(self, outputs: list[Output]) -> Json:
        choices = [self._choice(output, streamed=False) for output in outputs]
        return (
            self._head
            | {"object": self.OBJECT, "choices": choices}
            | self._prompt()
            | self._usage()
        )

    def opening(self) -> Iterator[Json]:
        return iter(())

    def keep_alive(self) -> Iterator[Json]:
        index = next(index for index in range(self.choices) if index not in self._reports)
        yield self._event([self._choice(Output(index), streamed=True)])

    def events(self, output: Output) -> Iterator[Json]:
        event = self._event([self._choice(output, streamed=True)])
        options = self._body.stream_options
        if len(self._reports) < self.choices:
            yield event
        elif options and options.include_usage:
            yield event
            yield self._event([]) | self._usage()
        else:
            yield event | self._usage()

    @abstractmethod
    def _content(self, output: Output, streamed: bool) -> Json:
        """The choice's text and log-probabilities."""

    def _prompt(self) -> Json:
        return {}

    def _event(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.EVENT_OBJECT, "choices": choices}

    def _choice(self, output: Output, streamed: bool) -> Json:
        self._generated += len(output.token_ids)
        if output.report and output.finish_reason:
            self._reports[output.index] = output.report
        choice = {"index": output.index, **self._content(output, streamed)}
        ids = {"token_ids": output.token_ids} if self._body.return_token_ids else {}
        if output.calls:
            self._calling.add(output.index)
        finish_reason = finish_text(output.finish_reason, output.index in self._calling)
        return choice | {"finish_reason": finish_reason} | ids

    def _usage(self) -> Json:
        """The `usage` and the cache report. Each prompt counts once, as its first choice found
        it."""
        report = total([self._reports[index] for index in range(0, self.choices, self._n)])
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": report.cached_tokens},
        }
        return {"usage": usage, "cache_report": report.to_json()}

    def _prompt_ids(self, index: int) -> list[int]:
        return list(self._requests[index // self._n].prompt.token_ids)

    def _spell(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatReply(ChoicesReply):
    """Writes the response of `/v1/chat/completions`."""

    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    EVENT_OBJECT = "chat.completion.chunk"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._custom_inputs: defaultdict[str, CustomInput] = defaultdict(CustomInput)  # by call id

    def opening(self) -> Iterator[Json]:
        for index in range(self.choices):
            delta = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self._event([choice]) | self._prompt()

    def _prompt(self) -> Json:
        return {"prompt_token_ids": self._prompt_ids(0)} if self._body.return_token_ids else {}

    def _content(self, output: Output, streamed: bool) -> Json:
        logprobs = None
        if self._requests[0].sampling.logprobs is not None:
            entries = [
                self._entry(s.token_id, s.logprob)
                | {"top_logprobs": [self._entry(*t) for t in s.top]}
                for s in output.scores
            ]
            logprobs = {"content": entries}
        said: Json = {"content": output.text}
        if output.reasoning:
            said["reasoning_content"] = output.reasoning
        if streamed:
            if deltas := [self._call_delta(output, delta) for delta in output.call_deltas]:
                said["tool_calls"] = deltas
            return {"delta": said, "logprobs": logprobs}
        if output.calls:
            calls = [call_json(call, self._requests[0].form) for call in output.calls]
            said |= {"content": output.text or None, "tool_calls": calls}
        return {"message": {"role": "assistant"} | said, "logprobs": logprobs}

    def _call_delta(self, output: Output, delta: CallDelta) -> Json:
        kind = "function"
        more = {"arguments": delta.arguments}
        if self._tool(delta.name).kind == "custom":
            text = self._custom_inputs[delta.id].more(delta.arguments, output.completed_by(delta))
            kind = "custom"
            more = {"input": text}
        if not delta.is_first:
            return {"index": delta.index, kind: more}
        named = {"name": delta.name} | more
        return {"index": delta.index, "id": delta.id, "type": kind, kind: named}

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._spell(token_id), "logprob": logprob, "bytes": data}


class _Offsets:
    """Counts the characters in a choice's tokens."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = 0

    def advance(self, data: bytes) -> int:
        before = self._count
        self._count = self._count + len(self._decoder.decode(data))
        return before


class CompletionReply(ChoicesReply):
    """Writes the response of `/v1/completions`."""

    ID_PREFIX = "cmpl-"
    OBJECT = "text_completion"
    EVENT_OBJECT = "text_completion"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._offsets: dict[int, _Offsets] = {}  # of the choices that have begun

    def _content(self, output: Output, streamed: bool) -> Json:
        content: Json = {"text": output.text, "logprobs": None}
        tokens: list[tuple[int, TokenScore | None]] = [(s.token_id, s) for s in output.scores]
        sampling = self._requests[0].sampling
        if not output.report:  # it only keeps the stream alive
            return content
        if output.index not in self._offsets:
            self._offsets[output.index] = _Offsets()
            prompt = self._prompt_ids(output.index)
            if self._body.return_token_ids:
                content["prompt_token_ids"] = prompt
            if getattr(self._body, "echo", False):
                content["text"] = (
                    self._tokenizer.decode(prompt, sampling.skip_special_tokens) + output.text
                )
                tokens[:0] = zip(prompt, [None, *output.prompt_scores], strict=False)
        if sampling.logprobs is not None:
            offsets = self._offsets[output.index]
            skip = sampling.skip_special_tokens
            content["logprobs"] = {
                "tokens": [self._spell(token_id) for token_id, _ in tokens],
                "token_logprobs": [s and s.logprob for _, s in tokens],
                "top_logprobs": [s and self._alternatives(s) for _, s in tokens],
                "text_offset": [
                    offsets.advance(self._tokenizer.token_bytes(i, skip)) for i, _ in tokens
                ],
            }
        return content

    def _alternatives(self, score: TokenScore) -> dict[str, float]:
        return {
            self._spell(i): logprob for i, logprob in [*score.top, (score.token_id, score.logprob)]
        }
