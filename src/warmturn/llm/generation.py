"""Runs one call's prompts on the engine, and turns its outputs into results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.llm.arguments import Bodies
from warmturn.llm.results import Completion, Delta
from warmturn.protocol.completions.bodies import ChatBody, ChoicesBody
from warmturn.protocol.completions.replies import ChatReply, CompletionReply, call_json, finish_text
from warmturn.protocol.naming import conversation_name
from warmturn.request import Output, Request

Event = Output | RequestError  # An output's index is that of its prompt.


class Generation:
    """The requests of one call. Making it renders and checks them all, before any is submitted."""

    def __init__(self, engine: EngineLoop, bodies: Bodies):
        self._engine = engine
        self._is_list = bodies.is_list
        self._accepted = [engine.loaded.limits.accept(self._request(each)) for each in bodies.each]
        self._replies = [Output(index) for index in range(len(self._accepted))]
        self.unfinished = len(self._accepted)

    @contextmanager
    def running(self, listener: Callable[[Event], None]) -> Iterator[None]:
        """Submits the requests, and on leaving cancels those that still run. `listener` is called
        on the engine's thread, and its events are to be passed to `add`."""

        def numbered(index: int, event: Event) -> None:
            listener(replace(event, index=index) if isinstance(event, Output) else event)

        jobs = []
        try:
            for index, accepted in enumerate(self._accepted):
                jobs.append(self._engine.submit(accepted, partial(numbered, index)))
            yield
        finally:
            for job in jobs if self.unfinished else ():
                self._engine.cancel(job)

    def add(self, event: Event) -> Output:
        """Adds an output to its reply, and returns it. An error is raised."""
        if isinstance(event, RequestError):
            raise event
        self._replies[event.index].extend(event)
        self.unfinished -= bool(event.finish_reason)
        return event

    def delta(self, output: Output) -> Delta:
        """What a stream yields for an output that has just been added."""
        assert output.report
        completion = self._completion(output.index) if output.finish_reason else None
        form = self._accepted[output.index].request.form
        return Delta(
            text=output.text,
            reasoning=output.reasoning,
            tool_calls=[call_json(call, form) for call in output.calls],
            token_ids=output.token_ids,
            logprobs=[score.logprob for score in output.scores],
            cached_tokens=output.report.cached_tokens,
            cache_report=output.report.to_json(),
            finish_reason=completion.finish_reason if completion else None,
            completion=completion,
        )

    def result(self) -> Completion | list[Completion]:
        """What the call returns, once nothing is unfinished."""
        completions = [self._completion(index) for index in range(len(self._replies))]
        return completions if self._is_list else completions[0]

    def _request(self, body: ChoicesBody) -> Request:
        loaded = self._engine.loaded
        (request,) = body.requests(loaded.tokenizer, loaded.template, loaded.limits.context)
        return replace(
            request,
            sampling=replace(request.sampling, logprobs=0),
            id=(ChatReply if isinstance(body, ChatBody) else CompletionReply).new_id(),
            cache_salt=body.cache_salt,
            conversation=conversation_name(body, {}),
            hint=body.cache_hints.hint if body.cache_hints else None,
            blend=body.blend(request.prompt, loaded.template),
        )

    def _completion(self, index: int) -> Completion:
        reply = self._replies[index]
        accepted = self._accepted[index]
        finish_reason = finish_text(reply.finish_reason, bool(reply.calls))
        assert reply.report
        assert finish_reason
        return Completion(
            text=reply.text,
            reasoning=reply.reasoning,
            tool_calls=[call_json(call, accepted.request.form) for call in reply.calls],
            token_ids=reply.token_ids,
            logprobs=[score.logprob for score in reply.scores],
            finish_reason=finish_reason,
            prompt_token_ids=accepted.prompt.tolist(),
            cached_tokens=reply.report.cached_tokens,
            cache_report=reply.report.to_json(),
        )
