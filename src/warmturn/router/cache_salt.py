"""Keeps tenants from sharing a prefix cache on replicas that are not warmturn, such as vLLM.

Those servers ignore `--tenant-header`, but some accept `cache_salt`. So the router finds out which
of a replica's routes accept it, and writes a salt for the tenant into each body that it forwards.
"""

import hashlib
import json
from contextlib import suppress

from warmturn.dialogue import Json
from warmturn.errors import SetupError
from warmturn.protocol import limits

_SOFTWARE = ("vllm", "sglang")  # the servers that are known to accept `cache_salt`
_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
# These routes never touch the prefix cache, so they need no salt.
UNCACHED_ROUTES = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")


class NoSaltError(SetupError):
    """A replica is not known to accept `cache_salt`, so tenants would share its prefix cache."""


def salted_routes(software: str | None, openapi: Json) -> frozenset[str]:
    """The routes on which a replica accepts `cache_salt`. Raises `NoSaltError` if there are none.

    `software` is the server's, such as "vllm", and `openapi` is its `/openapi.json`. Support
    varies by version, and a server silently ignores a field that it does not know. So where
    `openapi` describes a route, that overrides what is assumed from `software`.
    """
    routes = set(_OPENAI_ROUTES if software in _SOFTWARE else ())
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
    """The request body, with its `cache_salt` set to the SHA-256 digest of `salt`.

    `salt` comes from `Access.salt`, and combines the tenant with any salt that the client sent.
    """
    digest = hashlib.sha256(salt.encode()).hexdigest()
    return json.dumps(limits.parse(data) | {"cache_salt": digest}).encode()
