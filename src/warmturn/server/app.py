"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.engine.choice import Accepted
from warmturn.engine.engine import Engine
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.protocol import bodies
from warmturn.protocol.replies import ChatReply, CompletionReply, Json, Reply, error_body
from warmturn.request import token_array
from warmturn.server.exchange import Exchange

B = TypeVar("B", bound=bodies.Body)

_STATUS = {
    "invalid_api_key": 401,
    "model_not_found": 404,
    "requests_running": 409,
    "internal_error": 500,
    "queue_timeout": 503,
    "unavailable": 503,
}


def create_app(engine: EngineLoop, model_name: str, api_key: str | None = None) -> FastAPI:
    tokenizer, template, limits = (
        engine.loaded.tokenizer,
        engine.loaded.template,
        engine.loaded.limits,
    )
    card = {"id": model_name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "warmturn", "max_model_len": limits.context}

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1"), (api_key or "").encode())
        if not (scheme.lower() == "bearer" and matches):
            raise RequestError("the API key is missing or wrong", code="invalid_api_key")

    def check_model(name: str | None) -> None:
        if name and name != model_name:
            message = f"the model {name!r} is not served here; {model_name!r} is"
            raise RequestError(message, code="model_not_found", param="model")

    async def read(request: Request, kind: type[B]) -> B:
        body = kind.parse(await request.body())
        check_model(body.model)
        return body

    async def generate(
        request: Request, body: bodies.Chat | bodies.Completion, kind: type[Reply]
    ) -> Response:
        def prepare() -> list[Accepted]:
            return [limits.accept(each) for each in body.requests(tokenizer, template)]

        accepted = await asyncio.to_thread(prepare)
        requests = [each.request for each in accepted]
        reply = kind(body, requests, tokenizer, model_name, engine.loaded.numerics_id)
        exchange = Exchange(engine, accepted, request.receive, bool(body.stream))
        if body.stream:
            headers = {"cache-control": "no-cache"}
            return StreamingResponse(_stream(reply, exchange), 200, headers, "text/event-stream")
        outputs = [output async for output in exchange.outputs()]
        return JSONResponse(reply.whole(sorted(outputs, key=lambda output: output.index)))

    routes = APIRouter(dependencies=[Depends(authorise)] if api_key else [])

    @routes.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, await read(request, bodies.Chat), ChatReply)

    @routes.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, await read(request, bodies.Completion), CompletionReply)

    @routes.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name)
        return JSONResponse(card)

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read(request, bodies.Tokenize)
        ids = await asyncio.to_thread(body.token_ids, tokenizer, template)
        return JSONResponse({"count": len(ids), "max_model_len": limits.context, "tokens": ids})

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read(request, bodies.Detokenize)
        token_array(body.tokens, limits.vocab_size, "tokens")
        return JSONResponse({"prompt": await asyncio.to_thread(tokenizer.decode, body.tokens)})

    @routes.get("/cache")
    async def cache() -> Response:
        return JSONResponse(await asyncio.wrap_future(engine.call(Engine.status)))

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        if not await asyncio.wrap_future(engine.call(Engine.reset_cache)):
            raise RequestError(
                "the cache was not reset: requests are running", code="requests_running"
            )
        return JSONResponse({"success": True})

    app = FastAPI(openapi_url=None)
    app.include_router(routes)
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.get("/health")
    async def health() -> Response:
        if engine.error:
            raise RequestError(str(engine.error), code="unavailable")
        return JSONResponse({"status": "ok"})

    return app


async def _stream(reply: Reply, exchange: Exchange) -> AsyncIterator[str]:
    def encode(events: Iterable[Json]) -> str:
        # ASCII only: some clients end a line at any of Unicode's separators.
        return "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)

    yield encode(reply.opening_events())
    try:
        async for output in exchange.outputs():
            yield encode(reply.events(output))
    except RequestError as error:
        yield encode([_describe(error)[1]])
    yield "data: [DONE]\n\n"


def _describe(error: Exception) -> tuple[int, Json]:
    if isinstance(error, RequestError):
        status = _STATUS.get(error.code, 400)
        return status, error_body(str(error), status, error.code, error.param)
    if isinstance(error, HTTPException):
        return error.status_code, error_body(error.detail, error.status_code, None)
    return 500, error_body(f"internal error: {type(error).__name__}", 500, "internal_error")


async def _error_response(request: Request, error: Exception) -> Response:
    status, body = _describe(error)
    return JSONResponse(body, status, error.headers if isinstance(error, HTTPException) else None)
