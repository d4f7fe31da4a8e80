"""Keeps tenants apart on servers of other makes, which know of `cache_salt` but of no tenants."""

import hashlib
import json
from contextlib import suppress

from warmturn.dialogue import Json
from warmturn.errors import SetupError
from warmturn.protocol import limits

_MAKES = ("vllm", "sglang")
_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
UNCACHED_ROUTES = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")


class NoSaltError(SetupError):
    """A server would let tenants share its cache."""


def salted_routes(make: str | None, openapi: Json) -> frozenset[str]:
    """The routes that take `cache_salt`. Which those are depends on the server's version, so its
    OpenAPI description is believed where it has one; a server ignores a field that it lacks."""
    routes = set(_OPENAI_ROUTES if make in _MAKES else ())
    for route in (*_OPENAI_ROUTES, "/v1/messages"):
        with suppress(LookupError, TypeError, AttributeError):
            schema = openapi["paths"][route]["post"]["requestBody"]["content"]["application/json"]
            fields = openapi["components"]["schemas"][schema["schema"]["$ref"].rpartition("/")[2]]
            routes = routes | {route} if "cache_salt" in fields["properties"] else routes - {route}
    if not routes:
        raise NoSaltError(
            "it is not known to take cache_salt, as vLLM and SGLang do, so it would not keep "
            "the tenants of --tenant-header apart"
        )
    return frozenset(routes)


def with_salt(data: bytes, salt: str) -> bytes:
    """The body, with a digest of the tenant and its own salt in place of any that it had."""
    digest = hashlib.sha256(salt.encode()).hexdigest()
    return json.dumps(limits.parse(data) | {"cache_salt": digest}).encode()
