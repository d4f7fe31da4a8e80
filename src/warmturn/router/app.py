"""The router's routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response

from warmturn.errors import RequestError, SetupError
from warmturn.protocol.body import GenerationBody, JsonObject
from warmturn.protocol.completions.bodies import ChatBody, CompletionBody
from warmturn.protocol.limits import load
from warmturn.protocol.messages.body import MessagesBody
from warmturn.protocol.responses.body import ResponsesBody
from warmturn.router.address import ReplicaAddress
from warmturn.router.prompts import RoutedPrompt
from warmturn.router.relay import Relay, upstream_headers, upstream_url
from warmturn.router.replica import Replica
from warmturn.router.router import RequestRouter
from warmturn.server import inspection
from warmturn.server.browsers import guard_against_browsers
from warmturn.server.errors import handle_errors
from warmturn.server.request_body import limit_headers, parse_in_pool, read_body
from warmturn.server.shutdown import handle_shutdown

BODIES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}
_BROADCAST_S = 60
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

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    access = router.options.access
    app.include_router(_inference_routes(router), dependencies=[Depends(access.check_user)])
    app.include_router(_operator_routes(router), dependencies=[Depends(access.check_explainer)])
    handle_errors(app)
    handle_shutdown(app)
    guard_against_browsers(app, router.options.browser_rules)
    limit_headers(app)

    @app.get("/health")
    async def health() -> Response:
        if not router.candidates():
            raise RequestError("no replica is available", code="unavailable")
        return JSONResponse({"status": "ok"})

    return app


def _inference_routes(router: RequestRouter) -> APIRouter:
    routes = APIRouter()

    async def relay(request: Request, read: Callable[[bytes], Awaitable[RoutedPrompt]]) -> Response:
        data = await read_body(request)
        if router.running >= router.options.max_queued_requests:
            raise RequestError("the queue is full (--max-queued-requests)", code="queue_full")
        return Relay(router, request, data, await read(data))

    async def generate(request: Request) -> Response:
        kind = BODIES[request.scope["route"].path]

        def read(data: bytes) -> RoutedPrompt:
            return router.reader.parse(kind, data, request)

        return await relay(request, lambda data: parse_in_pool(read, data, _PARSED_ON_LOOP_BYTES))

    for path in BODIES:
        routes.post(path)(generate)

    @routes.post("/v1/cache_hints")
    async def cache_hints(request: Request) -> Response:
        answers = await _broadcast(router, request)
        status, body = max(answers, key=lambda each: (each[0] == 200, bool(each[1].get("known"))))
        return JSONResponse(body, status)

    @routes.post("/tokenize")
    @routes.post("/detokenize")
    @routes.api_route("/v1/{path:path}", methods=["GET", "POST", "DELETE"])
    async def any_other(request: Request) -> Response:
        steps = request.path_params.get("path", "").split("/")
        if ".." in steps:
            raise RequestError("Not Found", code="not_found")
        prompt = RoutedPrompt(stored_id=steps[1] if steps[0] == "responses" and steps[1:] else None)
        if prompt.stored_id and request.method == "DELETE":
            router.reader.delete_response(request, prompt.stored_id)
        return await relay(request, lambda _: asyncio.sleep(0, prompt))

    return routes


def _operator_routes(router: RequestRouter) -> APIRouter:
    routes = APIRouter(dependencies=[Depends(router.recorder.catch_up)])
    options = router.options
    access = options.access
    routes.include_router(inspection.routes(router.monitor, router.status, access))
    operator, admin = ([Depends(check)] for check in (access.check_operator, access.check_admin))

    @routes.get("/cache", dependencies=operator)
    async def cache() -> Response:
        return JSONResponse(await router.status())

    @routes.post("/reset_prefix_cache", dependencies=admin)
    async def reset_prefix_cache(request: Request) -> Response:
        status, body = max(await _broadcast(router, request), key=lambda each: each[0])
        if status == 200:
            router.note_cache_reset()
        return JSONResponse(body, status)

    @routes.get("/replicas", dependencies=operator)
    async def replicas() -> Response:
        return JSONResponse({"replicas": (await router.status())["replicas"]})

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


async def _broadcast(router: RequestRouter, request: Request) -> list[tuple[int, dict[str, Any]]]:
    """Sends the request to every replica that is up, and returns each status and body."""
    data = await read_body(request)
    headers = upstream_headers(router, request)

    async def post(replica: Replica) -> tuple[int, dict[str, Any]]:
        try:
            sent = router.client.post(
                upstream_url(replica, request), data=data, headers=headers, allow_redirects=False
            )
            async with asyncio.timeout(_BROADCAST_S), sent as response:
                with suppress(RequestError):
                    return response.status, load(await response.read())
                return response.status, {}
        except (aiohttp.ClientError, TimeoutError):
            return 503, {"error": {"message": "a replica did not answer", "code": "unavailable"}}

    if not (replicas := [each for each in router.replicas if not each.fault]):
        raise RequestError("no replica is available", code="unavailable")
    return await asyncio.gather(*map(post, replicas))
