"""Middleware that refuses cross-origin and DNS-rebinding requests from web pages.

A page that the user has open can send requests to any address that their browser reaches, which
matters most when the server has no API key. A cross-origin request names the page in `Origin`. With
DNS rebinding, the page points its own domain at the server, and that domain is in `Host`.

Starlette's middleware does the matching for both headers. Its CORS middleware still runs a simple
request and only keeps the page from reading the response, so this module sends the 403 itself,
before the request has had any effect.
"""

import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from warmturn.errors import RequestError, SetupError
from warmturn.server.errors import error_response

# Nobody can register these names. Containers reach their host by one under `.internal`.
_LOCAL_HOSTS = ("localhost", "*.localhost", "localhost.localdomain", "*.internal")
_HOST = re.compile(r"\*|(\*\.)?[\w.-]+|\[?[0-9a-f]*:[0-9a-f.]*:[0-9a-f:.]*\]?")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+")
# A page on localhost, or an application with its own URL scheme, such as `vscode-webview://`.
_LOCAL_ORIGIN = re.compile(
    r"https?://(([\w-]+\.)*localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(?!https?:)[a-z][a-z0-9+.-]*://.*"
)


@dataclass(frozen=True, kw_only=True)
class BrowserRules:
    """Which `Host` and `Origin` headers a server accepts.

    The first two fields are `--allowed-hosts` and `--allowed-origins`. When one is empty, the other
    fields decide whether its header is checked at all.
    """

    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    bound_host: str = "127.0.0.1"  # as `--host` gives it
    is_loopback: bool = True
    has_key: bool = False  # whether `--api-key` is set; `--admin-key` alone does not count

    def __post_init__(self) -> None:
        hosts = [host.lower() for host in self.allowed_hosts]
        origins = [origin.lower().removesuffix("/") for origin in self.allowed_origins]
        for host in hosts:
            if not _HOST.fullmatch(host):
                raise SetupError(f"--allowed-hosts takes NAME, *.NAME or *, not {host!r}")
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise SetupError(
                    f"--allowed-origins takes SCHEME://HOST[:PORT] or *, not {origin!r}"
                )
        object.__setattr__(self, "allowed_hosts", hosts)
        object.__setattr__(self, "allowed_origins", origins)

    @property
    def checks_host(self) -> bool:
        """Whether `Host` is checked. By default only a keyless server on loopback checks it, since
        a server on a public address cannot know all the names that it is reached by."""
        return bool(self.allowed_hosts) or (self.is_loopback and not self.has_key)

    @property
    def checks_origin(self) -> bool:
        """Whether `Origin` is checked. By default only a keyless server checks it."""
        return bool(self.allowed_origins) or not self.has_key


def guard_against_browsers(app: FastAPI, rules: BrowserRules) -> None:
    """Adds the middleware that enforces `rules` to the app."""
    app.add_middleware(_Guard, rules=rules)


class _Guard:
    """Answers 403 to a request that breaks the rules, and adds CORS headers for listed origins."""

    def __init__(self, app: ASGIApp, rules: BrowserRules):
        self._rules = rules
        own_names = (rules.bound_host.lower(), socket.gethostname().lower())
        self._hosts = [*_LOCAL_HOSTS, *own_names, *rules.allowed_hosts]
        self._cors = CORSMiddleware(
            app,
            allow_origins=rules.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
        self._app = self._cors if rules.allowed_origins else app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := await self._refusal(Request(scope))):
            await error_response(Request(scope), refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _refusal(self, request: Request) -> RequestError | None:
        host = request.headers.get("host")
        origin = request.headers.get("origin")
        if self._rules.checks_host and not await self._is_own_host(request):
            message = f"the host {host!r:.200} is not this server's; see --allowed-hosts"
            return RequestError(message, code="forbidden")
        if origin is None or not self._rules.checks_origin:
            return None
        if self._cors.is_allowed_origin(origin) or _LOCAL_ORIGIN.fullmatch(origin):
            return None
        if origin.partition("://")[2] == host and await self._is_own_host(request):
            return None
        message = f"the origin {origin!r:.200} may not use this server; see --allowed-origins"
        return RequestError(message, code="forbidden")

    async def _is_own_host(self, request: Request) -> bool:
        """Whether `Host` names this server. An IP address passes, because DNS rebinding needs a
        domain name. A request with no `Host` passes, because a browser always sends one."""
        host = request.headers.get("host")
        if host is None or _is_address(re.sub(r":\d*$", "", host).strip("[]")):
            return True
        passed = []

        async def note(*_: Any) -> None:
            passed.append(True)

        async def discard(_: Any) -> None:
            """Drops Starlette's own error response, which does not mention `--allowed-hosts`."""

        # Starlette offers its host matching only as middleware, so see whether it calls `note`.
        judge = TrustedHostMiddleware(note, self._hosts, www_redirect=False)
        # Older releases of Starlette compare host names with regard to case.
        scope = {**request.scope, "headers": [(b"host", host.lower().encode("latin-1", "replace"))]}
        await judge(scope, request.receive, discard)
        return bool(passed)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
