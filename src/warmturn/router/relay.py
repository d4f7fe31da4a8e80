"""Forwards a request to a replica, and streams the response back."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial

import aiohttp
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from warmturn.errors import RequestError
from warmturn.observe.turn import TurnRecord
from warmturn.router import cache_salt
from warmturn.router.prompts import RoutedPrompt
from warmturn.router.recorder import FinishedRequest
from warmturn.router.replica import Replica
from warmturn.router.response_parser import LONGEST_LINE, ResponseParser
from warmturn.router.router import Assignment, Destination, RequestRouter
from warmturn.server.disagg.messages import KEY_HEADER, PREFILL_HEADER
from warmturn.server.errors import api_of
from warmturn.server.peers.messages import LENDER_HEADER
from warmturn.server.request_body import parse_in_pool, wait_for_disconnect
from warmturn.server.request_log import LogEntry, RequestStats
from warmturn.server.shutdown import Shutdown

REPLICA_HEADER = "x-warmturn-replica"
MOST_TRIES = 3  # so that a request which kills its replica cannot kill them all
_ID_CHARACTERS = 200
_BUSY = (429, 502, 503)
_PER_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
_PER_HOP |= {"host", "content-length", "accept-encoding", "proxy-authorization", "date", "server"}
_BROKEN = (aiohttp.ClientError, TimeoutError, OSError)


class _RetryError(Exception):
    """An attempt has failed before anything reached the client, so another can follow."""


class Relay(Response):
    """An ASGI response that gets its content from a replica, and retries until that begins."""

    def __init__(
        self,
        router: RequestRouter,
        request: Request,
        data: bytes,
        destination: Destination,
        prompt: RoutedPrompt,
    ):
        super().__init__()
        self._router = router
        self._request = request
        self._data = data
        self._destination = destination
        self._prompt = prompt
        self._arrived_s = time.monotonic()
        self._first_token_s: float | None = None
        self._excluded: set[Replica] = set()
        self._shutdown = Shutdown.of(request.app)
        self._breaks: Counter[Replica] = Counter()
        self._retries = 0
        self._log_entry = LogEntry.of(request.scope)
        self._turn: Future[TurnRecord | None] | None = None
        if destination.model.identity.names:  # It may turn out to have no replica that is up.
            self._log_entry.extra_fields = {"model": destination.model.name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Relays the request. If the client hangs up, the connection to the replica is closed."""
        model = self._destination.model
        self._router.running += 1
        model.running += 1
        work = asyncio.create_task(self._run(send))
        watch = asyncio.create_task(wait_for_disconnect(receive))
        try:
            await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._router.running -= 1
            model.running -= 1
            watch.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()
        # The client has its response. Only the log waits for the causes of its computed tokens.
        if self._turn and (turn := await asyncio.shield(asyncio.wrap_future(self._turn))):
            self._log_entry.get_stats = partial(
                RequestStats,
                prompt_tokens=turn.prompt_tokens,
                output_tokens=turn.output_tokens,
                report=turn.report,
                first_token_s=turn.first_token_s,
            )

    async def _run(self, send: Send) -> None:
        """Tries one replica after another, until a response has begun."""
        router = self._router
        model = self._destination.model
        while True:
            self._prompt, assignments = await router.assign(
                self._destination, self._prompt, self._excluded
            )
            self._note_assignments(assignments)
            response = ResponseParser()
            is_retried = False
            try:
                await self._forward(assignments, response, send)
                return
            except _RetryError:
                is_retried = True
                model.retries += 1
                self._retries += 1
                for replica, in_flight in assignments:
                    replica.end(in_flight, False, time.monotonic())
            finally:
                if not is_retried:
                    finished = self._finished(assignments[0], response)
                    self._turn = router.finish(model, assignments, finished)
                    if code := response.error_code:
                        self._log_entry.error = RequestError("the replica's error", code=code)

    def _note_assignments(self, assignments: list[Assignment]) -> None:
        """Notes for the log where the request is being sent."""
        urls = [each.replica.url for each in assignments]
        model = self._router.models.for_replica(assignments[0].replica) or self._destination.model
        more = {"model": model.name} if model.identity.names else {}
        more.update(zip(("replica", "prefill"), urls, strict=False))
        if loan := assignments[0].in_flight.loan:
            more["lender"] = loan.lender.url
        self._log_entry.extra_fields = more | (
            {"retries": str(self._retries)} if self._retries else {}
        )

    def _note_id(self, given: str | None) -> None:
        """Takes the replica's id as the request's, so that both logs and `explain` agree."""
        if given and given.isascii() and given.isprintable():
            self._log_entry.id = given[:_ID_CHARACTERS].strip() or self._log_entry.id

    def _finished(self, serving: Assignment, response: ResponseParser) -> FinishedRequest:
        model = self._destination.model
        return FinishedRequest(
            prompt=self._prompt,
            reader=model.reader,
            model_name=model.name,
            replica_url=serving.replica.url,
            request_id=self._log_entry.id,
            client_request_id=self._log_entry.client_request_id,
            response=response,
            other_resume=serving.in_flight.other_resume,
            arrived_s=self._arrived_s,
            first_token_s=self._first_token_s,
            ended_s=time.monotonic(),
        )

    def _others(self, replica: Replica) -> list[Replica]:
        """The replicas that could be tried after this one."""
        return self._router.candidates(self._destination, {replica, *self._excluded})

    async def _forward(
        self, assignments: list[Assignment], response: ResponseParser, send: Send
    ) -> None:
        (replica, in_flight) = assignments[0]
        request = self._request
        router = self._router
        headers = upstream_headers(router, request)
        if len(assignments) > 1:
            headers.append((PREFILL_HEADER, assignments[1].replica.url))
        elif loan := in_flight.loan:
            headers.append((LENDER_HEADER, f"{loan.resume} {loan.lender.url}"))
        if (len(assignments) > 1 or in_flight.loan) and (key := replica.identity.handover_key):
            headers.append((KEY_HEADER, key))
        others = self._others(replica)
        upstream = None
        data = await self._body_for(replica, bool(others))
        try:
            try:
                async with in_flight.waiting() if others else nullcontext():
                    upstream = await router.client.request(
                        request.method,
                        upstream_url(replica, request),
                        data=data or None,
                        headers=headers,
                        allow_redirects=False,
                    )
                    is_stream = upstream.content_type == "text/event-stream"
                    first = await (upstream.content.readany() if is_stream else upstream.read())
            except _BROKEN as error:
                response.has_failed = True
                raise self._after_break(replica, error) from error
            if upstream.status in self._retried_statuses() and self._others(replica):
                self._excluded.add(replica)
                raise _RetryError
            response.has_failed = upstream.status >= 400
            in_flight.has_begun = True
            url = replica.url.encode()  # a redirect must not lead past the router
            head = [
                (name, value.removeprefix(url) if name == b"location" else value)
                for name, value in _end_to_end(upstream.raw_headers)
            ]
            head.append((REPLICA_HEADER.encode(), url))
            head += [] if is_stream else [(b"content-length", b"%d" % len(first))]
            if is_stream:
                response.feed(first)
            else:
                response.parse(first)
                self._note_stored_ids(replica, response)
            self._note_id(response.id or upstream.headers.get("request-id"))
            await send({"type": "http.response.start", "status": upstream.status, "headers": head})
            if is_stream:
                first = await self._stream(assignments, upstream, first, response, send)
                self._note_id(response.id)
            await send({"type": "http.response.body", "body": first})
        finally:
            if upstream:
                upstream.close()

    def _retried_statuses(self) -> tuple[int, ...]:
        """The statuses after which another replica is tried.

        Only one replica has a stored response, so the others would turn its 429 into a 404. For a
        prompt, a 404 may come from a replica that has just restarted with another model.
        """
        if self._prompt.stored_id:
            return (404,)
        return (*_BUSY, 404) if self._prompt.is_generation else _BUSY

    async def _body_for(self, replica: Replica, has_others: bool) -> bytes:
        """The body to send. With tenants, a server that is not warmturn gets a `cache_salt` in it,
        and is never sent a route on which it takes none."""
        route = self._request.scope["path"]
        salt = self._prompt.keys.salt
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
        assignments: list[Assignment],
        upstream: aiohttp.ClientResponse,
        chunk: bytes,
        response: ResponseParser,
        send: Send,
    ) -> bytes:
        """Relays a stream, and returns its last bytes, which are an error event if it was cut
        short. Only whole lines are sent on, since an error event could not follow half of one.
        `response` has already read the first chunk."""
        (replica, in_flight) = assignments[0]
        held = bytearray()
        while chunk:
            if response.has_output and not self._first_token_s:
                self._first_token_s = time.monotonic()
                for _, each in assignments:
                    each.prefilled_s = self._first_token_s
            self._note_stored_ids(replica, response)
            held += chunk
            if b"\n" in chunk or len(held) > LONGEST_LINE:
                end = held.rfind(b"\n") + 1 or len(held)
                lines = bytes(held[:end])
                held = held[end:]
                await send({"type": "http.response.body", "body": lines, "more_body": True})
            if self._shutdown.has_timed_out:
                return self._error_event(Shutdown.error(), response)
            try:
                async with in_flight.waiting():
                    with self._shutdown.on_timeout(lambda: in_flight.give_up_at(0)):
                        chunk = await upstream.content.readany()
                response.feed(chunk)
            except _BROKEN:
                broken = RequestError("the replica broke off its reply", code="unavailable")
                error = Shutdown.error() if self._shutdown.has_timed_out else broken
                return self._error_event(error, response)
        return bytes(held)

    def _error_event(self, error: RequestError, response: ResponseParser) -> bytes:
        """Encodes an error as the API's last event, unless the response is already complete."""
        if response.last_object:
            return b"\n"
        response.has_failed = True
        response.error_code = error.code
        api = api_of(self._request)
        event = {"type": "error"} | api.error_body(error)
        if response.first_object:  # of the Responses API
            failed = {"status": "failed", "error": {"code": error.code, "message": str(error)}}
            event = {"type": "response.failed", "sequence_number": response.events}
            event["response"] = response.first_object | failed
        return f"\n{api.encode([event])}".encode()

    def _after_break(self, replica: Replica, error: Exception) -> Exception:
        """Returns what to raise when a connection has broken. The replica gets a second chance,
        since it may only have closed an idle connection."""
        self._breaks[replica] += 1
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            replica.fail(error)
            self._breaks[replica] = 0
        if replica.fault or self._breaks[replica] > 1:
            self._excluded.add(replica)
        if self._breaks.total() < MOST_TRIES:
            return _RetryError()
        return RequestError("the replicas broke off the request", code="unavailable")

    def _note_stored_ids(self, replica: Replica, response: ResponseParser) -> None:
        """Records which replica stores this response, before the client can refer to it."""
        if response.id and self._request.url.path.endswith("/v1/responses"):
            for stored_id in (response.id, *response.item_ids):
                self._router.note_holder(stored_id, replica)


def upstream_url(replica: Replica, request: Request) -> URL:
    path = request.scope["raw_path"].decode("latin-1")
    query = request.scope["query_string"]
    return URL(replica.url + path + (f"?{query.decode('latin-1')}" if query else ""), encoded=True)


def upstream_headers(router: RequestRouter, request: Request) -> list[tuple[str, str]]:
    # The router has already judged the origin.
    dropped = {PREFILL_HEADER, LENDER_HEADER, KEY_HEADER, "origin"}
    if key := router.options.replica_key:
        dropped |= {"authorization", "x-api-key"}
    try:
        given = [
            (name.decode(), value.decode()) for name, value in _end_to_end(request.headers.raw)
        ]
    except UnicodeDecodeError:
        raise RequestError("a header is not valid UTF-8") from None
    if any(name == "via" and router.via in value for name, value in given):
        raise RequestError("the router is one of its own replicas", code="unavailable")
    own = [("authorization", f"Bearer {key}")] if key else []
    return [*(each for each in given if each[0] not in dropped), *own, ("via", router.via)]


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = ((name.lower(), value) for name, value in headers)
    return [
        each for each in lowered if each[0].decode("latin-1") not in {REPLICA_HEADER, *_PER_HOP}
    ]
