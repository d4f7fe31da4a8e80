"""Serves a request that generates text, in any API."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from warmturn import request as internal
from warmturn.dialogue import Json
from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.protocol.body import CacheAwareBody, GenerationBody, RequestBody
from warmturn.protocol.naming import conversation_name
from warmturn.protocol.reply import Reply, ServedModel
from warmturn.server import thread_pools
from warmturn.server.access import Access
from warmturn.server.model_names import ModelNames
from warmturn.server.output_stream import OutputStream, Preparation
from warmturn.server.request_body import parse_in_pool, read_body, run_in_pool
from warmturn.server.request_log import LogEntry
from warmturn.server.shutdown import Shutdown

B = TypeVar("B", bound=RequestBody)
G = TypeVar("G", bound=GenerationBody)

_FEW_LOGPROBS = 100  # A response with so many scored tokens is encoded in a few milliseconds.
_SWEEP_S = 1.0


class GenerationHandler:
    """Parses a body, renders and submits its prompts, and writes the response or the stream."""

    def __init__(
        self,
        engine: EngineLoop,
        names: ModelNames,
        access: Access,
        most_sequences: int,
        preparation: Callable[[Request], Preparation | None],
    ):
        """`most_sequences` counts those that run and those that wait."""
        self._engine = engine
        self._names = names
        self._access = access
        self._most_sequences = most_sequences
        loaded = engine.loaded
        self._tokenizer = loaded.tokenizer
        self._template = loaded.template
        self._limits = loaded.limits
        self._served = ServedModel(names.main, loaded.numerics_id, loaded.tokenizer)
        self._streams: set[OutputStream] = set()
        self._preparation = preparation
        self._reader_watch: asyncio.Task[None] | None = None

    async def parse(self, request: Request, kind: type[B]) -> B:
        """Reads and validates a body, and sets its `cache_salt` to that of its tenant."""
        body = await parse_in_pool(kind.parse, await read_body(request))
        self._names.check(body.model)
        if isinstance(body, CacheAwareBody):
            body.cache_salt = self._access.salt(request, body.cache_salt)
        return body

    async def respond(self, request: Request, body: G, kind: type[Reply[G]]) -> Response:
        """Runs a body's prompts, and answers in the API that `kind` writes."""
        self._check_queue()
        preparation = self._preparation(request)
        entry = LogEntry.of(request.scope)
        entry.id = kind.new_id()
        accepted = await self._accept(request, body, entry)
        reply = kind(body, [each.request for each in accepted], self._served)
        self._check_queue()
        stream = OutputStream(
            self._engine, accepted, request.receive, bool(body.stream), preparation
        )
        entry.get_stats = stream.stats
        self._streams.add(stream)
        stream.ended.add_done_callback(lambda _: self._streams.remove(stream))
        self._reader_watch = self._reader_watch or asyncio.create_task(self._drop_slow_readers())
        if body.stream:
            headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            events = _server_sent_events(reply, stream, Shutdown.of(request.app))
            return StreamingResponse(events, 200, headers, "text/event-stream")
        outputs = [output async for output in stream.outputs() if output]
        outputs.sort(key=lambda each: each.index)
        if sum(len(each.scores) + len(each.prompt_scores) for each in outputs) <= _FEW_LOGPROBS:
            return JSONResponse(reply.whole(outputs))
        data = await asyncio.to_thread(lambda: _json_by_choice(reply.whole(outputs)))
        return Response(data, media_type="application/json")

    async def _accept(
        self, request: Request, body: GenerationBody, entry: LogEntry
    ) -> list[AcceptedRequest]:
        """Renders and tokenises a body's prompts on another thread, and checks their limits."""
        origin: dict[str, Any] = {
            "id": entry.id,
            "client_request_id": entry.client_request_id,
            "cache_salt": body.cache_salt,
            "conversation": conversation_name(body, request.headers),
            "hint": body.cache_hints and body.cache_hints.hint,
        }
        requests: list[internal.Request] = []

        def accept() -> list[AcceptedRequest]:
            return [self._limits.accept(replace(each, **origin)) for each in requests]

        def render() -> list[AcceptedRequest] | None:
            for each in body.requests(self._tokenizer, self._template, self._limits.context):
                requests.append(replace(each, blend=body.blend(each.prompt, self._template)))
            return None if any(each.form and each.form.is_forced for each in requests) else accept()

        # Accepting compiles any grammar, which can be slow however small the body is.
        return await run_in_pool(request, render) or await thread_pools.for_grammar(accept)

    async def _drop_slow_readers(self) -> None:
        """Ends the streams that are furthest behind, while their unread outputs together take too
        much memory."""
        while self._streams:
            while sum(each.unread_bytes for each in self._streams) > limits.ALL_UNREAD_BYTES:
                max(self._streams, key=lambda each: each.unread_bytes).give_up_on_reader()
            await asyncio.sleep(_SWEEP_S)
        self._reader_watch = None

    def _check_queue(self) -> None:
        if sum(stream.sequences for stream in self._streams) >= self._most_sequences:
            raise RequestError("the queue is full (--max-queued-requests)", code="queue_full")


def _json_by_choice(whole: Json) -> bytes:
    """Encodes a response one choice at a time, since the encoder holds the GIL until it returns."""
    encode = partial(json.dumps, separators=(",", ":"), allow_nan=False)
    if "choices" not in whole:
        return encode(whole).encode()
    choices = ",".join(map(encode, whole.pop("choices")))
    return f'{encode(whole)[:-1]},"choices":[{choices}]}}'.encode()


async def _server_sent_events(
    reply: Reply[Any], stream: OutputStream, shutdown: Shutdown
) -> AsyncIterator[str]:
    yield reply.encode(reply.opening())
    silent = True  # Nothing has been sent since the last tick.
    try:
        with shutdown.on_timeout(lambda: stream.fail(shutdown.error())):
            async for output in stream.outputs():
                events: Iterable[Json] = ()
                if output:
                    events = reply.events(output)
                elif silent:
                    events = reply.keep_alive()
                if text := reply.encode(events):
                    yield text
                silent = not output or (silent and not text)
    except RequestError as error:
        yield reply.encode(reply.failure(error))
    yield reply.END
