"""The server's routes. A request that generates text goes on to `generation.py`."""

import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response

from warmturn.engine.engine import Engine
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.observe.monitor import Monitor
from warmturn.protocol.body import CacheAwareBody
from warmturn.protocol.completions.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from warmturn.protocol.completions.replies import ChatReply, CompletionReply
from warmturn.protocol.messages.body import MessagesBody
from warmturn.protocol.messages.reply import MessagesReply
from warmturn.protocol.naming import conversation_name
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.protocol.responses.reply import ResponsesReply
from warmturn.protocol.responses.store import ResponseStore
from warmturn.request import token_array
from warmturn.server import events, inspection, scraping
from warmturn.server.access import Access
from warmturn.server.browsers import BrowserRules, guard_against_browsers
from warmturn.server.disagg.decoder import DecodeRole
from warmturn.server.disagg.prefill_worker import PrefillRole
from warmturn.server.errors import handle_errors
from warmturn.server.generation import GenerationHandler
from warmturn.server.model_names import ModelNames
from warmturn.server.peers.client import PeerClient
from warmturn.server.peers.routes import peer_routes
from warmturn.server.request_body import limit_headers, run_in_pool
from warmturn.server.request_log import log_requests
from warmturn.server.shutdown import handle_shutdown


def create_app(
    engine: EngineLoop,
    names: ModelNames,
    monitor: Monitor,
    access: Access,
    rules: BrowserRules,
    most_sequences: int,
) -> FastAPI:
    """Makes the app. It answers 429 once `most_sequences` are running or waiting."""
    decoder = DecodeRole(engine, access) if engine.options.role == "decode" else None
    key = access.admin_key
    peers = PeerClient(engine, key) if key and engine.options.peer_cache else None
    fetcher = decoder or peers  # What gets a request's state from another server.
    app = FastAPI(openapi_url=None, lifespan=fetcher.lifespan if fetcher else None)
    preparation = fetcher.preparation if fetcher else lambda _: None
    generation = GenerationHandler(engine, names, access, most_sequences, preparation)
    for routes in (
        _inference_routes(engine, generation),
        _responses_routes(generation, access),
        _model_routes(engine, generation, names),
    ):
        app.include_router(routes, dependencies=[Depends(access.check_user)])
    app.include_router(_cache_routes(engine, monitor, access))
    app.include_router(events.routes(engine, names, access, decoder))
    if engine.options.role == "prefill":
        app.include_router(PrefillRole(engine, access).routes())
    if peers:
        app.include_router(peer_routes(engine, peers, access))
    handle_errors(app)
    handle_shutdown(app)
    guard_against_browsers(app, rules)
    limit_headers(app)
    log_requests(app, monitor.process_metrics.count_response)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if engine.error:
            raise RequestError(str(engine.error), code="unavailable")
        return JSONResponse({"status": "ok"})

    return app


def _inference_routes(engine: EngineLoop, generation: GenerationHandler) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await generation.parse(request, ChatBody)
        return await generation.respond(request, body, ChatReply)

    @routes.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await generation.parse(request, CompletionBody)
        return await generation.respond(request, body, CompletionReply)

    @routes.post("/v1/messages")
    async def messages(request: Request) -> Response:
        body = await generation.parse(request, MessagesBody)
        return await generation.respond(request, body, MessagesReply)

    @routes.post("/v1/cache_hints")
    async def cache_hints(request: Request) -> Response:
        body = await generation.parse(request, CacheAwareBody)
        name = conversation_name(body, request.headers)
        if not (name and body.cache_hints and (hint := body.cache_hints.hint)):
            raise RequestError("give cache_hints, and session_id or another name of a conversation")
        known = await engine.ask(lambda engine: engine.hint(body.cache_salt, name, hint))
        return JSONResponse({"known": known})

    return routes


def _responses_routes(generation: GenerationHandler, access: Access) -> APIRouter:
    routes = APIRouter()
    store = ResponseStore(tenant_of=access.tenant_of)

    @routes.post("/v1/responses")
    async def create(request: Request) -> Response:
        body = await generation.parse(request, ResponsesBody)
        await run_in_pool(request, lambda: body.recall(store))
        return await generation.respond(request, body, ResponsesReply)

    @routes.get("/v1/responses/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        return JSONResponse(store.response(access.salt(request), response_id))

    @routes.delete("/v1/responses/{response_id}")
    async def delete(request: Request, response_id: str) -> Response:
        store.delete(access.salt(request), response_id)
        return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})

    return routes


def _model_routes(
    engine: EngineLoop, generation: GenerationHandler, names: ModelNames
) -> APIRouter:
    routes = APIRouter()
    loaded = engine.loaded
    tokenizer = loaded.tokenizer
    template = loaded.template
    limits = loaded.limits
    card: dict[str, Any] = {"object": "model", "created": int(time.time())}
    card |= {"owned_by": "warmturn", "max_model_len": limits.context}
    if names.takes_any:
        card["any_name"] = True

    @routes.get("/v1/models")
    async def models() -> Response:
        cards = [{"id": name} | card for name in names.listed]
        return JSONResponse({"object": "list", "data": cards})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        names.check(name)
        return JSONResponse({"id": name or names.main} | card)

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await generation.parse(request, TokenizeBody)
        ids = await run_in_pool(request, lambda: body.token_ids(tokenizer, template))
        return JSONResponse({"count": len(ids), "max_model_len": limits.context, "tokens": ids})

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await generation.parse(request, DetokenizeBody)
        token_array(body.tokens, limits.vocab_size, "tokens")
        text = await run_in_pool(request, lambda: tokenizer.decode(body.tokens))
        return JSONResponse({"prompt": text})

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await generation.parse(request, MessagesBody)
        prompt = await run_in_pool(request, lambda: template.render(body.dialogue()))
        return JSONResponse({"input_tokens": len(prompt.token_ids)})

    return routes


def _cache_routes(engine: EngineLoop, monitor: Monitor, access: Access) -> APIRouter:
    async def status() -> dict[str, Any]:
        return await engine.ask(Engine.status)

    routes = APIRouter()
    routes.include_router(scraping.routes(monitor.render_metrics, status, access))
    routes.include_router(
        inspection.routes(monitor.journal, lambda: [monitor.model_name], status, access)
    )

    @routes.get("/cache", dependencies=[Depends(access.check_operator)])
    async def cache() -> Response:
        return JSONResponse(await status())

    @routes.post("/reset_prefix_cache", dependencies=[Depends(access.check_admin)])
    async def reset_prefix_cache(request: Request) -> Response:
        every_tier = request.query_params.get("reset_external", "").lower() in ("true", "1")
        if not await engine.ask(lambda engine: engine.reset_cache(every_tier)):
            raise RequestError(
                "the cache was not reset: requests are running", code="requests_running"
            )
        return JSONResponse({"success": True})

    return routes
