"""Logs one line for each HTTP request, and gives each response its `X-Request-Id`.

The middleware makes a `LogEntry` for each request. Whatever serves the request fills it in, and the
middleware writes it when the response has ended. It has no place for a prompt's text, nor for an
error's message, which may quote the prompt.
"""

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmturn.cache.report import Report
from warmturn.errors import RequestError
from warmturn.observe.faults import explaining

log = logging.getLogger(__name__)

CLIENT_HUNG_UP = 499  # The status that nginx logs for this. No client ever receives it.

_MOST_CHARACTERS = 200
_BARE_VALUE = re.compile(r"[\w./:,@+\[\]-]+", re.ASCII)
# Probes, scrapers, routers and open dashboards read these again and again.
_POLLED = re.compile(r"/(health|metrics|cache|identity|replicas|v1/models|dashboard/data|turns)\b")

CountResponse = Callable[[str, str | None, int, str | None], None]
"""Takes a request's method, its route's template if it matched one, the status, and the model that
a router chose."""


@dataclass(frozen=True, kw_only=True)
class RequestStats:
    """What a request's prompts cost, as far as they have got."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    report: Report | None = None
    queue_s: float | None = None
    first_token_s: float | None = None
    error: RequestError | None = None  # It ended a response that had begun.


@dataclass
class LogEntry:
    """What is known of one HTTP request."""

    client_request_id: str | None = None
    # A reply's id replaces this one, so that the log and `warmturn explain` agree.
    id: str = field(default_factory=lambda: f"req_{uuid.uuid4().hex}")
    status: int | None = None
    error: RequestError | None = None
    get_stats: Callable[[], RequestStats] = RequestStats  # Called at the end.
    extra_fields: dict[str, str] = field(default_factory=dict)  # such as a router's `replica`

    @staticmethod
    def of(scope: Scope) -> "LogEntry":
        """The entry of a request, which is made at the first call."""
        if "log_entry" not in scope:
            given = Headers(scope=scope).get("x-request-id", "").encode("latin-1")
            scope["log_entry"] = LogEntry(given.decode(errors="surrogateescape") or None)
        entry: LogEntry = scope["log_entry"]
        return entry

    @property
    def headers(self) -> dict[str, str]:
        """OpenAI's clients read `x-request-id`, and Anthropic's read `request-id`."""
        own = self.id.encode(errors="backslashreplace")
        echoed = (self.client_request_id or "").encode(errors="surrogateescape") or own
        return {"x-request-id": echoed.decode("latin-1"), "request-id": own.decode("latin-1")}


def log_requests(app: FastAPI, count: CountResponse) -> None:
    """Adds the middleware. Call it after adding all others, so that it sees their refusals."""
    app.add_middleware(_LogRequests, count=count)


class _LogRequests:
    def __init__(self, app: ASGIApp, count: CountResponse):
        self._app = app
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        entry = LogEntry.of(scope)
        began_s = time.monotonic()
        ended_s = None  # A router's handler goes on after this, to explain the turn.

        async def send_with_id(message: Message) -> None:
            nonlocal ended_s
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                headers = MutableHeaders(scope=message)
                for name, value in entry.headers.items():
                    if entry.client_request_id and name == "x-request-id":
                        headers[name] = value
                    else:  # A router passes on its replica's ids.
                        headers.setdefault(name, value)
            elif not message.get("more_body"):
                ended_s = time.monotonic()
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:  # Starlette answers it outside all middleware.
            entry.status = entry.status or 500
            entry.error = RequestError("internal error", code="internal_error")
            raise
        finally:
            with explaining():
                self._write(scope, entry, (ended_s or time.monotonic()) - began_s)

    def _write(self, scope: Scope, entry: LogEntry, total_s: float) -> None:
        stats = entry.get_stats()
        error = entry.error or stats.error
        status = entry.status or CLIENT_HUNG_UP
        if entry.error and entry.error.code == "cancelled":
            status = CLIENT_HUNG_UP
        method = scope["method"]
        path = scope["path"][:_MOST_CHARACTERS]
        route = getattr(scope.get("route"), "path", None)
        self._count(method, route, status, entry.extra_fields.get("model"))
        level = _level(method, path, status, error)
        if not log.isEnabledFor(level):
            return
        details = _details(entry, stats, error, total_s)
        words = [f"{name}={_as_text(value)}" for name, value in details.items()]
        fields = {"method": method, "path": path, "status": status, **details}
        log.log(
            level, "%s %s %d %s", method, _as_text(path), status, " ".join(words),
            extra={"fields": fields},
        )  # fmt: skip


def _level(method: str, path: str, status: int, error: RequestError | None) -> int:
    is_poll = (method in ("GET", "HEAD") and _POLLED.match(path)) or path == "/peers/rooms"
    if is_poll and status < 400:
        return logging.DEBUG
    if error and error.code == "cancelled":
        return logging.INFO
    if status == 500 or (error and error.code == "internal_error"):
        return logging.ERROR
    return logging.WARNING if error or status >= 400 else logging.INFO


def _details(
    entry: LogEntry, stats: RequestStats, error: RequestError | None, total_s: float
) -> dict[str, Any]:
    """The fields that have a value, in the order in which a line shows them."""
    report = stats.report.to_json() if stats.report else {}
    details = {
        "id": entry.id,
        "client_request_id": entry.client_request_id,
        **entry.extra_fields,
        "error": error and error.code,
        "param": error and error.param,
        "prompt_tokens": stats.prompt_tokens,
        "reused": report.get("reused"),
        "computed": report.get("computed"),
        "diverged_at": report.get("diverged_at"),
        "output_tokens": stats.output_tokens,
        "queue_ms": _milliseconds(stats.queue_s),
        "load_ms": report.get("load_ms"),
        "first_token_ms": _milliseconds(stats.first_token_s),
        "total_ms": _milliseconds(total_s),
    }
    return {
        name: value[:_MOST_CHARACTERS] if isinstance(value, str) else value
        for name, value in details.items()
        if value is not None
    }


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)


def _as_text(value: object) -> str:
    """Quotes any value that could pass for another field or another line."""
    if isinstance(value, Mapping):
        value = ",".join(f"{key}:{each}" for key, each in value.items() if each is not None) or 0
    text = str(value)
    return text if _BARE_VALUE.fullmatch(text) else json.dumps(text)
