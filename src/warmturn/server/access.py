"""Who may ask, and whose state they share."""

import base64
import hmac
import json
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request

from warmturn.errors import RequestError, SetupError
from warmturn.observe.journal import Viewer


@dataclass(frozen=True, kw_only=True)
class Access:
    api_key: str | None = None
    admin_key: str | None = None
    tenant_header: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value == "":
                raise SetupError(f"--{name.replace('_', '-')} is empty")

    async def check_user(self, request: Request) -> None:
        _check(request, self.api_key, "API")

    async def check_operator(self, request: Request) -> None:
        _check(request, self.admin_key or self.api_key, "admin" if self.admin_key else "API")

    def salt(self, request: Request, in_body: str | None = None) -> str | None:
        """A tenant's own salts can only divide what is the tenant's."""
        own = header(request, "x-cache-salt") if in_body is None else in_body
        if own == "":
            raise RequestError("cache_salt must be text, and not empty", param="cache_salt")
        if not self.tenant_header:
            return own
        if not (tenant := header(request, self.tenant_header)):
            raise RequestError(f"the {self.tenant_header} header is missing or empty")
        return json.dumps([tenant, own])

    def tenant_of(self, salt: str | None) -> str | None:
        """Whose a salt is. Without --tenant-header, each salt stands for a tenant."""
        return str(json.loads(salt)[0]) if self.tenant_header and salt else salt

    def viewer(self, request: Request) -> Viewer:
        """Without a tenant, it is the operator from behind the gateway, who sees no text."""
        if self.tenant_header and self.tenant_header not in request.headers:
            return Viewer()
        return Viewer(self.salt(request), confined=bool(self.tenant_header))


def header(request: Request, name: str) -> str | None:
    values = request.headers.getlist(name)
    if len(values) > 1:
        raise RequestError(f"the {name} header is given more than once")
    return values[0].encode("latin-1").decode(errors="surrogateescape") if values else None


def _check(request: Request, key: str | None, kind: str) -> None:
    if key is None:
        return
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    given = [request.headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == "bearer":
        given.append(credentials.encode("latin-1"))
    elif scheme.lower() == "basic" and request.method == "GET":
        # For the dashboard. A browser sends it unasked, so it must never change anything.
        with suppress(ValueError):
            given.append(base64.b64decode(credentials).partition(b":")[2])
    if not any(hmac.compare_digest(each, key.encode()) for each in given):
        raise RequestError(f"the {kind} key is missing or wrong", code="invalid_api_key")
