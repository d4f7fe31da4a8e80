"""Errors as responses, in the shape of the route's API."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.errors import RequestError
from warmturn.protocol.messages.reply import MessagesReply
from warmturn.protocol.reply import Reply, status_of


def handle_errors(app: FastAPI) -> None:
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)


def api_of(request: Request) -> type[Reply[Any]]:
    return MessagesReply if request.scope["path"].startswith("/v1/messages") else Reply


async def _handle(request: Request, error: Exception) -> Response:
    return error_response(request, error)


def error_response(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        code = "not_found" if error.status_code == 404 else "method_not_allowed"
        error = RequestError(error.detail, code=code)
    elif not isinstance(error, RequestError):
        error = RequestError(f"internal error: {type(error).__name__}", code="internal_error")
    if error.code == "queue_full":
        headers["retry-after"] = "1"
    if error.code == "invalid_api_key" and request.url.path.startswith("/dashboard"):
        headers["www-authenticate"] = 'Basic realm="warmturn", charset="UTF-8"'
    return JSONResponse(api_of(request).error_body(error), status_of(error), headers)
