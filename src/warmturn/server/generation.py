"""Serves one body of any API: from its bytes to a whole response or a stream."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from warmturn.engine.choice import Accepted
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.protocol.body import Addressed, Body, Generate
from warmturn.protocol.naming import conversation_name
from warmturn.protocol.reply import Reply, Served
from warmturn.server.access import Access
from warmturn.server.decoding import Decoder
from warmturn.server.exchange import Exchange
from warmturn.server.reading import bytes_of, off_the_loop

B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=Generate)


class Generation:
    def __init__(self, engine: EngineLoop, model_name: str, access: Access, most_sequences: int):
        """`most_sequences` counts those that run and those that wait."""
        self._engine, self._access, self._most_sequences = engine, access, most_sequences
        self._served = Served(model_name, engine.loaded.numerics_id, engine.loaded.tokenizer)
        self._exchanges: set[Exchange] = set()
        self._decoder = Decoder(engine, access) if engine.options.role == "decode" else None

    def check_model(self, name: str | None) -> None:
        if name and name != self._served.model:
            message = f"the model {name[:200]!r} is not served here; {self._served.model!r} is"
            raise RequestError(message, code="model_not_found", param="model")

    async def read(self, request: Request, kind: type[B]) -> B:
        body = await off_the_loop(kind.parse, await bytes_of(request))
        self.check_model(body.model)
        if isinstance(body, Addressed):
            body.cache_salt = self._access.salt(request, body.cache_salt)
        return body

    async def respond(self, request: Request, body: G, kind: type[Reply[G]]) -> Response:
        self._check_queue()
        reply, accepted = await asyncio.to_thread(self._prepare, request, body, kind)
        self._check_queue()
        preparation = self._decoder.preparation(request) if self._decoder else None
        exchange = Exchange(self._engine, accepted, request.receive, bool(body.stream), preparation)
        self._exchanges.add(exchange)
        exchange.ended.add_done_callback(lambda _: self._exchanges.remove(exchange))
        headers = {"x-request-id": reply.id, "request-id": reply.id}
        if body.stream:
            headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
            return StreamingResponse(_stream(reply, exchange), 200, headers, "text/event-stream")
        outputs = [output async for output in exchange.outputs() if output]
        return JSONResponse(reply.whole(sorted(outputs, key=lambda each: each.index)), 200, headers)

    def _prepare(
        self, request: Request, body: G, kind: type[Reply[G]]
    ) -> tuple[Reply[G], list[Accepted]]:
        loaded, reply_id = self._engine.loaded, kind.new_id()
        sender: dict[str, Any] = {
            "id": reply_id,
            "cache_salt": body.cache_salt,
            "conversation": conversation_name(body, request.headers),
            "hint": body.cache_hints and body.cache_hints.hint,
        }
        requests = body.requests(loaded.tokenizer, loaded.template)
        accepted = [loaded.limits.accept(replace(each, **sender)) for each in requests]
        return kind(body, [each.request for each in accepted], self._served), accepted

    def _check_queue(self) -> None:
        if sum(exchange.sequences for exchange in self._exchanges) >= self._most_sequences:
            raise RequestError("the queue is full (--max-queued-requests)", code="queue_full")


async def _stream(reply: Reply[Any], exchange: Exchange) -> AsyncIterator[str]:
    yield reply.encode(reply.opening())
    silent = True  # since the last tick
    try:
        async for output in exchange.outputs():
            events = reply.events(output) if output else reply.keep_alive() if silent else ()
            if text := reply.encode(events):
                yield text
            silent = not output or (silent and not text)
    except RequestError as error:
        yield reply.encode(reply.failure(error))
    yield reply.END
