"""Carries one request to a replica, and its response back as that comes."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext

import aiohttp
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from warmturn.errors import RequestError
from warmturn.router import cache_salt
from warmturn.router.prompts import RoutedPrompt
from warmturn.router.recorder import FinishedRequest
from warmturn.router.replica import Replica
from warmturn.router.response_parser import LONGEST_LINE, ResponseParser
from warmturn.router.router import Legs, RequestRouter
from warmturn.server.disagg.messages import KEY_HEADER, PREFILL_HEADER
from warmturn.server.errors import api_of
from warmturn.server.request_body import parse_in_pool
from warmturn.server.shutdown import Shutdown

REPLICA_HEADER = "x-warmturn-replica"
MOST_TRIES = 3  # so that a request which kills its replica cannot kill them all
_BUSY = (429, 502, 503)
_PER_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
_PER_HOP |= {"host", "content-length", "accept-encoding", "proxy-authorization", "date", "server"}
_BROKEN = (aiohttp.ClientError, TimeoutError, OSError)


class _RetryError(Exception):
    """Nothing has reached the client."""


class Relay(Response):
    def __init__(self, router: RequestRouter, request: Request, data: bytes, reading: RoutedPrompt):
        super().__init__()
        self._router, self._request, self._data, self._reading = router, request, data, reading
        self._arrived_s, self._first_token_s = time.monotonic(), 0.0
        self._excluded: set[Replica] = set()
        self._shutdown = Shutdown.of(request.app)
        self._breaks: Counter[Replica] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A hang-up closes the connection to the replica."""

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._router.in_flight += 1
        work, watch = asyncio.create_task(self._run(send)), asyncio.create_task(hang_up())
        try:
            await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._router.in_flight -= 1
            watch.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _run(self, send: Send) -> None:
        router = self._router
        while True:
            self._reading, legs = await router.place(self._reading, self._excluded)
            tap = ResponseParser()
            try:
                await self._try(legs, tap, send)
            except _RetryError:
                router.counters["retries"] += 1
                legs, tried = [], legs
                for replica, flight in tried:
                    replica.end(flight, False, time.monotonic())
            else:
                return
            finally:
                self._end(legs, tap)

    async def _try(self, legs: Legs, tap: ResponseParser, send: Send) -> None:
        (replica, flight), request, router = legs[0], self._request, self._router
        headers = forwarded(router, request)
        if len(legs) > 1:
            headers.append((PREFILL_HEADER, legs[1][0].url))
            headers += [(KEY_HEADER, key)] if (key := replica.identity.handover_key) else []
        others, upstream = router.candidates({replica, *self._excluded}), None
        data = await self._body_for(replica, bool(others))
        try:
            try:
                async with flight.waiting() if others else nullcontext():
                    upstream = await router.client.request(
                        request.method,
                        target(replica, request),
                        data=data or None,
                        headers=headers,
                        allow_redirects=False,
                    )
                    is_stream = upstream.content_type == "text/event-stream"
                    first = await (upstream.content.readany() if is_stream else upstream.read())
            except _BROKEN as error:
                tap.has_failed = True
                raise self._broken(replica, error) from error
            if upstream.status in self._retried() and router.candidates({replica, *self._excluded}):
                self._excluded.add(replica)
                raise _RetryError
            tap.has_failed, flight.has_begun = upstream.status >= 400, True
            url = replica.url.encode()  # a redirect must not lead past the router
            head = [
                (name, value.removeprefix(url) if name == b"location" else value)
                for name, value in _kept(upstream.raw_headers)
            ]
            head.append((REPLICA_HEADER.encode(), url))
            head += [] if is_stream else [(b"content-length", b"%d" % len(first))]
            await send({"type": "http.response.start", "status": upstream.status, "headers": head})
            if is_stream:
                first = await self._stream(legs, upstream, first, tap, send)
            else:
                tap.take(first)
                self._note(replica, tap)
            await send({"type": "http.response.body", "body": first})
        finally:
            if upstream:
                upstream.close()

    def _retried(self) -> tuple[int, ...]:
        """Only one has a stored response, so the others would say 404 for its 429. For a prompt,
        a 404 may be from a replica that has just restarted with another model."""
        if self._reading.stored_id:
            return (404,)
        return (*_BUSY, 404) if self._reading.glance or self._reading.body else _BUSY

    async def _body_for(self, replica: Replica, has_others: bool) -> bytes:
        """With tenants, a server of another make gets only what it can keep apart."""
        route, salt = self._request.scope["path"], self._reading.line.salt
        is_harmless = self._request.method != "POST" or route in cache_salt.UNCACHED_ROUTES
        if replica.salted_routes is None or is_harmless:
            return self._data
        if route in replica.salted_routes and salt:
            return await parse_in_pool(lambda data: cache_salt.with_salt(data, salt), self._data)
        if has_others:
            self._excluded.add(replica)
            raise _RetryError
        message = f"the replicas take no cache_salt on {route!r:.200}, so tenants cannot use it"
        raise RequestError(message, code="unsupported_parameter")

    async def _stream(
        self,
        legs: Legs,
        upstream: aiohttp.ClientResponse,
        chunk: bytes,
        tap: ResponseParser,
        send: Send,
    ) -> bytes:
        """Returns what is to end it: an error in the API's own shape, if it was cut short.
        The start of a line is held back until its end has come, as an error cannot follow it."""
        (replica, flight), held = legs[0], bytearray()
        while chunk:
            tap.feed(chunk)
            if tap.has_output and not self._first_token_s:
                self._first_token_s = time.monotonic()
                for _, each in legs:
                    each.prefilled_s = self._first_token_s
            self._note(replica, tap)
            held += chunk
            if b"\n" in chunk or len(held) > LONGEST_LINE:
                end = held.rfind(b"\n") + 1 or len(held)
                lines, held = bytes(held[:end]), held[end:]
                await send({"type": "http.response.body", "body": lines, "more_body": True})
            if self._shutdown.has_timed_out:
                return self._failure(Shutdown.error(), tap)
            try:
                async with flight.waiting():
                    with self._shutdown.on_timeout(lambda: flight.give_up_at(0)):
                        chunk = await upstream.content.readany()
            except _BROKEN:
                broken = RequestError("the replica broke off its reply", code="unavailable")
                error = Shutdown.error() if self._shutdown.has_timed_out else broken
                return self._failure(error, tap)
        return bytes(held)

    def _failure(self, error: RequestError, tap: ResponseParser) -> bytes:
        """Nothing, if the reply has ended after all."""
        if tap.response:
            return b"\n"
        tap.has_failed, api = True, api_of(self._request)
        event = {"type": "error"} | api.error_body(error)
        if tap.begun:  # of the Responses API
            failed = {"status": "failed", "error": {"code": error.code, "message": str(error)}}
            event = {"type": "response.failed", "sequence_number": tap.events}
            event["response"] = tap.begun | failed
        return f"\n{api.encode([event])}".encode()

    def _broken(self, replica: Replica, error: Exception) -> Exception:
        """A connection that was kept open may have been closed, so it gets a second chance."""
        self._breaks[replica] += 1
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            replica.fail(error)
            self._breaks[replica] = 0
        if replica.fault or self._breaks[replica] > 1:
            self._excluded.add(replica)
        if self._breaks.total() < MOST_TRIES:
            return _RetryError()
        return RequestError("the replicas broke off the request", code="unavailable")

    def _note(self, replica: Replica, tap: ResponseParser) -> None:
        """Before the client can go on from a response."""
        if tap.id and self._request.url.path.endswith("/v1/responses"):
            for stored_id in (tap.id, *tap.item_ids):
                self._router.note_holder(stored_id, replica)

    def _end(self, legs: Legs, tap: ResponseParser) -> None:
        now_s, is_prompt = time.monotonic(), bool(self._reading.glance or self._reading.body)
        for replica, flight in legs:
            replica.end(flight, is_prompt and tap.has_output, now_s)

        def settle(reading: RoutedPrompt) -> None:
            for replica, flight in legs if tap.has_output else ():
                replica.settle(flight, reading.line, reading.settled, tap.prompt_tokens)
            if tap.has_output:
                self._router.homes.put(reading.line, reading.settled, [r.url for r, _ in legs])

        if legs and is_prompt:
            times_s = self._arrived_s, self._first_token_s or None, now_s
            self._router.recorder.add(
                FinishedRequest(self._reading, tap, legs[0][1].elsewhere, *times_s), settle
            )


def target(replica: Replica, request: Request) -> URL:
    path, query = request.scope["raw_path"].decode("latin-1"), request.scope["query_string"]
    return URL(replica.url + path + (f"?{query.decode('latin-1')}" if query else ""), encoded=True)


def forwarded(router: RequestRouter, request: Request) -> list[tuple[str, str]]:
    dropped = {PREFILL_HEADER, KEY_HEADER, "origin"}  # the router has judged the last
    if key := router.options.replica_key:
        dropped |= {"authorization", "x-api-key"}
    try:
        given = [(name.decode(), value.decode()) for name, value in _kept(request.headers.raw)]
    except UnicodeDecodeError:
        raise RequestError("a header is not valid UTF-8") from None
    if any(name == "via" and router.via in value for name, value in given):
        raise RequestError("the router is one of its own replicas", code="unavailable")
    own = [("authorization", f"Bearer {key}")] if key else []
    return [*(each for each in given if each[0] not in dropped), *own, ("via", router.via)]


def _kept(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = ((name.lower(), value) for name, value in headers)
    return [
        each for each in lowered if each[0].decode("latin-1") not in {REPLICA_HEADER, *_PER_HOP}
    ]
