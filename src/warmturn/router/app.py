"""The router's routes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response

from warmturn.errors import RequestError, SetupError
from warmturn.protocol.body import GenerationBody, JsonObject
from warmturn.protocol.completions.bodies import ChatBody, CompletionBody
from warmturn.protocol.limits import load
from warmturn.protocol.messages.body import MessagesBody
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.router.address import ReplicaAddress
from warmturn.router.broadcast import broadcast, list_models
from warmturn.router.cache_salt import UNCACHED_ROUTES
from warmturn.router.prompts import ParsedBody, RoutedPrompt, model_name, model_name_in
from warmturn.router.relay import Relay
from warmturn.router.router import RequestRouter
from warmturn.router.status import render_metrics, status_of
from warmturn.server import inspection, scraping
from warmturn.server.browsers import guard_against_browsers
from warmturn.server.errors import handle_errors
from warmturn.server.request_body import limit_headers, parse_in_pool, read_body
from warmturn.server.request_log import log_requests
from warmturn.server.shutdown import handle_shutdown

BODIES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}
_PARSED_ON_LOOP_BYTES = 256 << 10  # This takes about a millisecond.


class _ReplicaBody(JsonObject):
    """The body of a request that adds or removes a replica."""

    url: str
    role: str = "both"


def create_app(router: RequestRouter, populate: Callable[[], object]) -> FastAPI:
    """Makes the router's app. `populate` adds the first replicas, once the router has started."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        router.start()
        populate()
        try:
            await router.wait_until_ready()
            for refusal in router.replicas.refusals():
                raise refusal
            yield
        finally:
            await router.close()

    async def status() -> dict[str, Any]:
        await router.catch_up()
        return status_of(router)

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    access = router.options.access
    app.include_router(scraping.routes(partial(render_metrics, router), status, access))
    app.include_router(_inference_routes(router), dependencies=[Depends(access.check_user)])
    app.include_router(
        _operator_routes(router, status), dependencies=[Depends(access.check_explainer)]
    )
    handle_errors(app)
    handle_shutdown(app)
    guard_against_browsers(app, router.options.browser_rules)
    limit_headers(app)
    log_requests(app, router.process_metrics.count_response)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not any(each.is_up for model in router.models for each in model.replicas):
            raise RequestError("no replica is available", code="unavailable")
        return JSONResponse({"status": "ok"})

    return app


def _inference_routes(router: RequestRouter) -> APIRouter:
    routes = APIRouter()

    async def admitted_body(request: Request) -> bytes:
        data = await read_body(request)
        if router.running >= router.options.max_queued_requests:
            raise RequestError("the queue is full (--max-queued-requests)", code="queue_full")
        return data

    async def generate(request: Request) -> Response:
        kind = BODIES[request.scope["route"].path]
        data = await admitted_body(request)
        parse = partial(ParsedBody.of, kind, request=request, access=router.options.access)
        parsed = await parse_in_pool(parse, data, _PARSED_ON_LOOP_BYTES)
        destination = router.destination(model_name(parsed.given), parsed.stored_id)
        return Relay(router, request, data, destination, destination.model.reader.recognise(parsed))

    for path in BODIES:
        routes.post(path)(generate)

    @routes.post("/v1/cache_hints")
    async def cache_hints(request: Request) -> Response:
        data = await read_body(request)
        replicas = list(router.replicas)
        if name := await parse_in_pool(model_name_in, data):
            model = router.models.for_request(name)
            replicas = [each for each in replicas if router.reported_model(each) is model]
        answers = await broadcast(router, request, data, replicas)
        status, body = max(answers, key=lambda each: (each[0] == 200, bool(each[1].get("known"))))
        return JSONResponse(body, status)

    @routes.get("/v1/models")
    async def models(request: Request) -> Response:
        if len(router.models.served) == 1:
            return await any_other(request)
        status, body = await list_models(router, request)
        return JSONResponse(body, status)

    @routes.post("/tokenize")
    @routes.post("/detokenize")
    @routes.api_route("/v1/{path:path}", methods=["GET", "POST", "DELETE"])
    async def any_other(request: Request) -> Response:
        steps = request.path_params.get("path", "").split("/")
        if ".." in steps:
            raise RequestError("Not Found", code="not_found")
        data = await admitted_body(request)
        stored_id = steps[1] if steps[0] == "responses" and steps[1:] else None
        if stored_id and request.method == "DELETE":
            for model in router.models:
                model.reader.delete_response(request, stored_id)
        if steps[0] == "models":
            name = "/".join(steps[1:])
        elif _is_unsupported_route(router, request):
            name = None  # Whatever the model, a replica will say that it lacks the route.
        else:
            name = await parse_in_pool(model_name_in, data)
        destination = router.destination(name, stored_id)
        if stored_id and not data:  # Another router may have placed it, and its id names no model.
            destination = destination._replace(spans_models=True)
        return Relay(router, request, data, destination, RoutedPrompt(stored_id=stored_id))

    return routes


def _is_unsupported_route(router: RequestRouter, request: Request) -> bool:
    """Whether all replicas are warmturn, and warmturn lacks this route. Its routes that reach
    here are those that use no cache."""
    software = {each.identity.software for model in router.models for each in model.replicas}
    return software == {"warmturn"} and request.scope["path"] not in UNCACHED_ROUTES


def _operator_routes(
    router: RequestRouter, status: Callable[[], Awaitable[dict[str, Any]]]
) -> APIRouter:
    routes = APIRouter(dependencies=[Depends(router.catch_up)])
    options = router.options
    access = options.access

    def model_names() -> list[str]:
        return [each.name for each in router.models.served]

    routes.include_router(inspection.routes(router.journal, model_names, status, access))
    operator, admin = ([Depends(check)] for check in (access.check_operator, access.check_admin))

    @routes.get("/cache", dependencies=operator)
    async def cache() -> Response:
        return JSONResponse(await status())

    @routes.post("/reset_prefix_cache", dependencies=admin)
    async def reset_prefix_cache(request: Request) -> Response:
        answers = await broadcast(router, request, await read_body(request), list(router.replicas))
        worst = max(answers, key=lambda each: each.status)
        if worst.status == 200:
            router.note_cache_reset()
        return JSONResponse(worst.body, worst.status)

    @routes.get("/replicas", dependencies=operator)
    async def replicas() -> Response:
        return JSONResponse({"replicas": (await status())["replicas"]})

    async def address(request: Request) -> ReplicaAddress:
        """Reads the replica that a request names. Whoever adds a replica gets other users' prompts,
        so the body must be typed as JSON, which no web page can send here."""
        if not (options.is_open or access.admin_key):
            raise RequestError("changing the replicas needs --admin-key", code="invalid_api_key")
        if not request.headers.get("content-type", "").startswith("application/json"):
            raise RequestError("the content type must be application/json")
        body = _ReplicaBody.of(load(await read_body(request)))
        try:
            return ReplicaAddress.parse(body.url, body.role)
        except SetupError as error:
            raise RequestError(str(error), param="url") from error

    @routes.post("/replicas", dependencies=admin)
    async def add(request: Request) -> Response:
        router.replicas.add(await address(request))
        await router.wait_until_ready()
        return await replicas()

    @routes.post("/replicas/remove", dependencies=admin)
    async def remove(request: Request) -> Response:
        if not router.replicas.remove(url := (await address(request)).url):
            raise RequestError(f"{url} was never added, or was found by a name", code="not_found")
        return await replicas()

    return routes
