"""API keys, and the cache salts that keep tenants apart."""

import base64
import hmac
import ipaddress
import json
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request

from warmturn.errors import RequestError, SetupError
from warmturn.observe.journal import Viewer
from warmturn.protocol import limits


@dataclass(frozen=True, kw_only=True)
class Access:
    """Checks each request's key, and works out its tenant and its cache salt."""

    api_key: str | None = None
    admin_key: str | None = None
    metrics_key: str | None = None
    tenant_header: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value == "":
                raise SetupError(f"--{name.replace('_', '-')} is empty")
        if self.metrics_key and self.metrics_key == self.operator_key:
            raise SetupError("--metrics-key must differ from the key that resets the cache")

    async def check_user(self, request: Request) -> None:
        _check(request, self.api_key, "API")

    @property
    def operator_key(self) -> str | None:
        return self.admin_key or self.api_key

    @property
    def has_no_admin(self) -> bool:
        """Whether there are tenants, and nothing that tells the operator from one of them."""
        return bool(self.tenant_header and not self.admin_key)

    async def check_explainer(self, request: Request) -> None:
        """Guards explanations, which `viewer` then confines to the tenant who asks."""
        _check(request, self.operator_key, "admin" if self.admin_key else "API")

    async def check_operator(self, request: Request) -> None:
        """Guards the server's totals. A request that names a tenant has come through the gateway,
        and so is not the operator's."""
        await self.check_explainer(request)
        if self.has_no_admin and self.tenant_header in request.headers:
            raise _needs_admin_key(request)

    async def check_scraper(self, request: Request) -> None:
        """Guards `/metrics`. It takes the metrics key or the operator's."""
        if self.metrics_key and _has_key(request, self.metrics_key):
            return
        if self.metrics_key and not self.operator_key:
            _check(request, self.metrics_key, "metrics")
        await self.check_operator(request)

    async def check_admin(self, request: Request) -> None:
        """Guards what changes all tenants' state, or reveals their prompts."""
        await self.check_explainer(request)
        if self.has_no_admin:
            raise _needs_admin_key(request)

    def salt(self, request: Request, in_body: str | None = None) -> str | None:
        """The request's cache salt. It includes the tenant, so a client's own salt can only divide
        that tenant's cache."""
        own = header(request, "x-cache-salt") if in_body is None else in_body
        if own == "":
            raise RequestError("cache_salt must be text, and not empty", param="cache_salt")
        limits.check(len(own or ""), limits.SALT_CHARACTERS, "characters", "cache_salt")
        if not self.tenant_header:
            return own
        if not (tenant := header(request, self.tenant_header)):
            raise RequestError(f"the {self.tenant_header} header is missing or empty")
        limits.check(len(tenant), limits.SALT_CHARACTERS, "characters", self.tenant_header)
        return json.dumps([tenant, own])

    def tenant_of(self, salt: str | None) -> str | None:
        """The tenant that a salt belongs to. Without --tenant-header, each salt is a tenant."""
        return str(json.loads(salt)[0]) if self.tenant_header and salt else salt

    def viewer(self, request: Request) -> Viewer:
        """Who is asking for an explanation. With --tenant-header, a request without the header is
        the operator's, who sees no text."""
        if self.tenant_header and self.tenant_header not in request.headers:
            return Viewer()
        return Viewer(self.salt(request), confined=bool(self.tenant_header))


def header(request: Request, name: str) -> str | None:
    values = request.headers.getlist(name)
    if len(values) > 1:
        raise RequestError(f"the {name} header is given more than once")
    return values[0].encode("latin-1").decode(errors="surrogateescape") if values else None


def is_from_this_machine(request: Request) -> bool:
    """Whether the client is local. Behind a local proxy, `X-Forwarded-For` names the client."""
    client, server = (request.scope.get(end) or [""] for end in ("client", "server"))
    with suppress(ValueError):
        return ipaddress.ip_address(client[0]).is_loopback or client[0] == server[0]
    return False


def _needs_admin_key(request: Request) -> RequestError:
    message = f"with --tenant-header, {request.url.path} needs --admin-key"
    return RequestError(message, code="invalid_api_key")


def _check(request: Request, key: str | None, kind: str) -> None:
    if key is not None and not _has_key(request, key):
        raise RequestError(f"the {kind} key is missing or wrong", code="invalid_api_key")


def _has_key(request: Request, key: str) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    given = [request.headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == "bearer":
        given.append(credentials.encode("latin-1"))
    elif scheme.lower() == "basic" and request.method == "GET":
        # For the dashboard. A browser sends it unasked, so it must never change anything.
        with suppress(ValueError):
            given.append(base64.b64decode(credentials).partition(b":")[2])
    return any(hmac.compare_digest(each, key.encode()) for each in given)
