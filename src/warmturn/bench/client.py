"""The server under test."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import ClientOSError, ServerDisconnectedError

from warmturn.bench.stream import Json, StreamedReply, TurnError, error_text, read_reply
from warmturn.errors import SetupError
from warmturn.http_client import NETWORK_ERRORS, HttpClient, HttpResponse, describe_error

_CHAT = "/v1/chat/completions"
_LOOKUP_TIMEOUT_S = 30


@dataclass(frozen=True)
class Target:
    """The server under test, and what to ask of it."""

    url: str
    model: str | None
    api_key: str | None
    max_tokens: int
    timeout_s: float
    extra_body: Json


@dataclass(frozen=True)
class CompletedTurn:
    """A request's messages and tools, and their reply. `first` marks a conversation's first
    turn."""

    request: Json
    reply: StreamedReply
    first: bool


class Client:
    """Sends chat requests to the server under test, and asks it for token ids and counters."""

    def __init__(self, http: HttpClient, target: Target):
        self._http = http
        self._target = target
        self._wants_ids = True
        self.model = target.model

    async def chat(self, request: Json, conversation_id: str | None = None) -> StreamedReply:
        timeout_s = self._target.timeout_s
        headers = {"x-session-affinity": conversation_id} if conversation_id else {}
        stream = partial(self._http.stream, _CHAT, self._body(request), headers)
        try:
            async with asyncio.timeout(timeout_s), AsyncExitStack() as stack:
                sent_at = time.perf_counter()
                try:
                    response = await stack.enter_async_context(stream())
                except (ServerDisconnectedError, ClientOSError):
                    # ik_llama.cpp closes a connection after a stream without saying that it will,
                    # so the next request may be sent on it, and never be read.
                    sent_at = time.perf_counter()
                    response = await stack.enter_async_context(stream())
                if response.status >= 300:
                    raise TurnError(_refusal(await HttpResponse.read(response)))
                return await read_reply(response.content.iter_any(), sent_at)
        except TimeoutError as error:
            raise TurnError(f"no whole reply within {timeout_s:g} s") from error
        except NETWORK_ERRORS as error:
            raise TurnError(describe_error(error)) from error

    async def warm_up(self) -> CompletedTurn:
        """Finds the model, and whether the server lets a request ask for token ids."""
        url = self._target.url
        try:
            listing = await self._http.fetch("/v1/models", _LOOKUP_TIMEOUT_S)
        except NETWORK_ERRORS as error:
            raise SetupError(f"cannot reach {url}: {describe_error(error)}") from error
        self.model = self.model or _first_model(listing, url)
        request = {"messages": [{"role": "user", "content": "Hello"}]}
        try:
            try:
                return CompletedTurn(request, await self.chat(request), first=True)
            except TurnError:
                self._wants_ids = False
                return CompletedTurn(request, await self.chat(request), first=True)
        except TurnError as error:
            raise SetupError(f"{url} failed a trial request: {error}") from error

    async def counters(self) -> Json:
        """warmturn's counts of its work. Other servers have none."""
        counters = await self._ask("/cache", "counters")
        return counters if isinstance(counters, dict) else {}

    async def prompt_ids(self, request: Json) -> list[int] | None:
        """Tokenises a request with a `/tokenize` that takes messages, or with llama-server's two
        steps."""
        body = self._body(request)
        if ids := await self._ask("/tokenize", "tokens", body):
            return list(ids)
        text = await self._ask("/apply-template", "prompt", body)
        return await self.text_ids(text, special=True) if text else None

    async def text_ids(self, text: str, special: bool = False) -> list[int] | None:
        body = {"model": self.model, "prompt": text, "add_special_tokens": special}
        body |= {"content": text, "add_special": special}
        ids = await self._ask("/tokenize", "tokens", body)
        return ids if isinstance(ids, list) else None

    def _body(self, request: Json) -> Json:
        body = {"model": self.model, "max_tokens": self._target.max_tokens, "temperature": 0}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        ids = {"return_token_ids": True} if self._wants_ids else {}
        whole = body | streamed | ids | request | self._target.extra_body
        return {key: value for key, value in whole.items() if value is not None}

    async def _ask(self, path: str, key: str, body: Json | None = None) -> Any:
        """Returns one field from a route, or None if this server lacks either."""
        try:
            response = await self._http.fetch(path, _LOOKUP_TIMEOUT_S, body)
            return response.json()[key] if response.status < 300 else None
        except (*NETWORK_ERRORS, LookupError, TypeError):
            return None


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    key = target.api_key
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise SetupError("--api-key must be printable ASCII, with no space at either end")
    async with HttpClient(target.url, {"authorization": f"Bearer {key}"} if key else {}) as http:
        yield Client(http, target)


def _first_model(listing: HttpResponse, url: str) -> str:
    if listing.status >= 300:
        raise SetupError(f"{url} did not list its models: {_refusal(listing)}")
    try:
        return str(listing.json()["data"][0]["id"])
    except (LookupError, TypeError) as error:
        raise SetupError(f"{url} lists no model: name one with --model") from error


def _refusal(response: HttpResponse) -> str:
    return f"HTTP {response.status}: {error_text(response.json() or response.text)}"
