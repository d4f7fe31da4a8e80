"""Keeps web pages away from a server that has no key.

A page that the user has open can send requests to any address that their browser reaches. Such a
request names the page in `Origin`, unless the page has pointed its own DNS name at the server, and
then that name is in `Host`. Starlette's middleware judges both; its CORS only withholds the answer,
though, so the refusal is made here, before the request has had any effect.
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
# A page of this machine's own, or an editor or desktop application, which has a scheme of its own.
_LOCAL_ORIGIN = re.compile(
    r"https?://(([\w-]+\.)*localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(?!https?:)[a-z][a-z0-9+.-]*://.*"
)


@dataclass(frozen=True, kw_only=True)
class BrowserRules:
    """`--allowed-hosts` and `--allowed-origins`, with what their defaults depend on."""

    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    bound_host: str = "127.0.0.1"  # as `--host` gives it
    is_loopback: bool = True
    has_key: bool = False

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
        """A server on a public address cannot know all of its names."""
        return bool(self.allowed_hosts) or (self.is_loopback and not self.has_key)

    @property
    def checks_origin(self) -> bool:
        return bool(self.allowed_origins) or not self.has_key


def guard_against_browsers(app: FastAPI, rules: BrowserRules) -> None:
    app.add_middleware(_Guard, rules=rules)


class _Guard:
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
        host, origin = request.headers.get("host"), request.headers.get("origin")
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
        """An address cannot be pointed elsewhere, and a browser always sends the header."""
        host = request.headers.get("host")
        if host is None or _is_address(re.sub(r":\d*$", "", host).strip("[]")):
            return True
        passed = []

        async def note(*_: Any) -> None:
            passed.append(True)

        async def discard(_: Any) -> None:
            """Its own refusal is plain text that names no remedy."""

        judge = TrustedHostMiddleware(note, self._hosts, www_redirect=False)
        await judge(request.scope, request.receive, discard)
        return bool(passed)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
