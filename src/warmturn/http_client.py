"""The HTTP client of the commands that talk to a running server."""

import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from warmturn.errors import SetupError

NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError, UnicodeError)

# Servers close idle connections after 5 s, and a request sent just then would fail.
_KEEP_ALIVE_S = 2


class HttpResponse(NamedTuple):
    """A response that has been read to its end."""

    status: int
    text: str  # The body, or the status line's reason if there is no body.

    @classmethod
    async def read(cls, response: aiohttp.ClientResponse) -> Self:
        return cls(response.status, await response.text(errors="replace") or response.reason or "")

    def json(self) -> Any:
        """Returns the parsed body, or None if it is not JSON."""
        try:
            return json.loads(self.text)
        except ValueError:
            return None


class HttpClient:
    """Sends requests to the server at `--url`, through any proxy that the environment names.

    `url` may also be a client's base URL, which ends in /v1. Redirects are not followed.
    """

    def __init__(self, url: str, headers: Mapping[str, str]):
        self.root = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        try:
            self._url = URL(self.root)
            parts = urlsplit(self.root)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise SetupError(f"--url must look like http://127.0.0.1:8000, not {url!r}")
        self._headers = dict(headers)
        if self._url.user or self._url.password:  # These take the place of a key.
            self._headers.pop("authorization", None)
        self._proxy = _proxy_for(self._url)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            cookie_jar=aiohttp.CookieJar(unsafe=True),  # A balancer at a bare address may set one.
            json_serialize=partial(json.dumps, ensure_ascii=False, separators=(",", ":")),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    def stream(
        self,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """POSTs the body as JSON, or GETs if there is none. `path` must already be quoted."""
        return self._session.request(
            "GET" if body is None else "POST",
            URL(str(self._url).rstrip("/") + path, encoded=True),
            json=body,
            # aiohttp would also send a session's own headers, and so the key, to the proxy.
            headers={**self._headers, **(headers or {})},
            proxy=self._proxy,
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            allow_redirects=False,
        )

    async def fetch(self, path: str, timeout_s: float, body: object = None) -> HttpResponse:
        async with self.stream(path, body, timeout_s=timeout_s) as response:
            return await HttpResponse.read(response)


async def server_sent_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yields each event's data. It splits bytes, since a reply may hold Unicode's line breaks."""
    rest = b""
    async for chunk in chunks:
        *lines, rest = re.split(rb"[\r\n]", rest + chunk)
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data


def describe_error(error: Exception) -> str:
    """Words one of `NETWORK_ERRORS` for a user, without any password that a URL has."""
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        code = cause.errno if isinstance(cause, ConnectionError) else None
        where = " at the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
        return (os.strerror(code) if code else str(cause)) + where
    if isinstance(error, aiohttp.ClientResponseError):
        return " ".join(error.message.split())
    return "timed out" if isinstance(error, TimeoutError) else str(error) or type(error).__name__


def _proxy_for(url: URL) -> str | None:
    """Reads HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY.

    aiohttp's `trust_env` ignores ALL_PROXY, and goes to a thread for each request, which a
    benchmark would count in the time to the first token.
    """
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise SetupError("the proxy that the environment names must be http:// or https://")
    return proxy
