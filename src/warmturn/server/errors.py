"""Errors as responses, in the shape of the route's API."""

import re
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.errors import RequestError
from warmturn.protocol.messages.reply import MessagesReply
from warmturn.protocol.reply import Reply, status_of
from warmturn.server.request_log import LogEntry

_GENERATION_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions")
# What other servers offer, by the first step of the path after any /v1.
_OTHER_FEATURES = {
    "api": "Ollama's API",
    "assistants": "assistants",
    "audio": "audio",
    "batches": "batches",
    "classify": "classification",
    "conversations": "stored conversations",
    "embeddings": "embeddings",
    "files": "files",
    "fine_tuning": "fine-tuning",
    "images": "images",
    "load_lora_adapter": "LoRA adapters",
    "moderations": "moderation",
    "pooling": "embeddings",
    "realtime": "the Realtime API",
    "rerank": "reranking",
    "score": "reranking",
    "threads": "assistants",
    "vector_stores": "vector stores",
}


def handle_errors(app: FastAPI) -> None:
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)


def api_of(request: Request) -> type[Reply[Any]]:
    return MessagesReply if request.scope["path"].startswith("/v1/messages") else Reply


async def _handle(request: Request, error: Exception) -> Response:
    return error_response(request, error)


def error_response(request: Request, error: Exception) -> Response:
    entry = LogEntry.of(request.scope)
    headers = entry.headers
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        error = _unserved_route(request, error)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("the client hung up", code="cancelled")
    elif not isinstance(error, RequestError):
        error = RequestError(f"internal error: {type(error).__name__}", code="internal_error")
    entry.error = error
    if error.code == "queue_full":
        headers["retry-after"] = "1"
    if error.code == "invalid_api_key" and request.url.path.startswith("/dashboard"):
        headers["www-authenticate"] = 'Basic realm="warmturn", charset="UTF-8"'
    return JSONResponse(api_of(request).error_body(error), status_of(error), headers)


def _unserved_route(request: Request, error: HTTPException) -> RequestError:
    """Says why a route is not served, or which one the client may have meant."""
    path = request.scope["path"][:200]
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow", "another method")
        message = f"{path} does not take {request.method}; use {allowed}"
        return RequestError(message, code="method_not_allowed")
    bare = re.sub(r"^(/+v1)*/+", "", path).rstrip("/")
    if feature := _OTHER_FEATURES.get(bare.partition("/")[0]):
        advice = f"warmturn generates text, and does not serve {feature}"
    elif f"/v1/{bare}" in _GENERATION_ROUTES:
        advice = f"the route is /v1/{bare}, so check your client's base URL"
    else:
        advice = f"text is generated at {', '.join(_GENERATION_ROUTES)}"
    return RequestError(f"there is no route {path}: {advice}", code="not_found")
