"""The routes of `--role prefill`."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from starlette.types import Receive, Scope, Send

from warmturn import request as internal
from warmturn.cache.keys import TokenKeys
from warmturn.cache.report import Report
from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.kernels.step import Bytes
from warmturn.offload.peer import PeerTier, records_to_resume
from warmturn.protocol.limits import SALT_CHARACTERS, check
from warmturn.server.access import Access, is_from_this_machine
from warmturn.server.disagg.messages import (
    PREFIXES,
    TICK_S,
    PrefillRequest,
    PrefillResult,
    PushRequest,
)
from warmturn.server.output_stream import OutputStream
from warmturn.server.request_body import parse_in_pool, read_body, wait_for_disconnect

T = TypeVar("T")

_POLL_S = 0.002
_SALT_CHARACTERS = 25 * SALT_CHARACTERS  # a tenant and a salt, escaped as JSON


class _HandoverResponse(Response):
    """A streaming response whose generator cleans up as soon as the client hangs up."""

    def __init__(self, body: Callable[[Receive], AsyncIterator[bytes]]):
        super().__init__()
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": []})
        with suppress(RequestError):
            async for chunk in self._body(receive):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


class PrefillRole:
    """Prefills prompts for decoders, and holds their records until they have been pushed."""

    def __init__(self, engine: EngineLoop, access: Access):
        loaded = engine.loaded
        self._access = access
        assert loaded.transfers
        self._engine = engine
        self._transfers = loaded.transfers
        self._limits = loaded.limits
        self._offloads = [each.offload for each in loaded.all_parts]  # The model's comes first.
        self._fingerprint = self._offloads[0].codec.fingerprint.hex()
        self._held: list[dict[str, Bytes]] = []

    def routes(self) -> APIRouter:
        routes = APIRouter(dependencies=[Depends(self._check)])

        @routes.post("/handover")
        async def prefill(request: Request) -> Response:
            order = await _read(request, PrefillRequest)
            check(len(order.salt or ""), _SALT_CHARACTERS, "characters", "salt")
            if order.fingerprint != self._fingerprint:
                raise RequestError("the prefill worker has other weights, or another KV dtype")
            offers = {at: r for at, r in order.boundaries.items() if 0 < at <= len(order.prompt)}
            prompt = internal.Prompt(order.prompt, offers)
            sampling = internal.Sampling(max_tokens=0)
            accepted = self._limits.accept(internal.Request(prompt, sampling, order.salt))
            return _HandoverResponse(lambda receive: self._serve(order, accepted, receive))

        @routes.post("/handover/push")
        async def push(request: Request) -> Response:
            order = await _read(request, PushRequest)
            if not (self._access.operator_key or _is_here(order.peer)):
                raise _needs_key()
            held = (each for each in self._held if all(name in each for name in order.names))
            if not (order.names and (records := next(held, None))):
                raise RequestError("those records are not held here", code="not_found")
            wanted = [records[name] for name in order.names]
            try:
                await asyncio.to_thread(self._transfers.send, wanted, order.peer, order.address)
            except OSError as error:
                raise RequestError(str(error), code="unavailable") from error
            return Response()

        return routes

    async def _check(self, request: Request) -> None:
        await self._access.check_admin(request)
        if not (self._access.operator_key or is_from_this_machine(request)):
            raise _needs_key()

    async def _serve(
        self, order: PrefillRequest, accepted: AcceptedRequest, receive: Receive
    ) -> AsyncIterator[bytes]:
        engine = self._engine
        limits = self._limits
        keys = TokenKeys(accepted.prompt, order.salt)
        gone = asyncio.create_task(wait_for_disconnect(receive))
        shares = await asyncio.to_thread(lambda: list(self._shares(order, keys)))

        async def until(task: asyncio.Future[T]) -> AsyncIterator[bytes]:
            while not task.done():
                await asyncio.wait((task, gone), timeout=TICK_S, return_when="FIRST_COMPLETED")
                if gone.done():
                    raise RequestError("the decoder hung up", code="cancelled")
                yield b"\n"

        async def stage() -> tuple[dict[str, Bytes], Report]:
            # Decoders that are slow to take theirs must not fill this server's memory.
            while sum(len(r) for each in self._held for r in each.values()) > limits.pool_bytes:
                await asyncio.sleep(TICK_S / 10)
            stream = OutputStream(engine, [accepted], lambda: asyncio.shield(gone), False)
            (report,) = [each.report async for each in stream.outputs() if each and each.report]
            return {name: record for each in shares for name, record in await staged(*each)}, report

        async def staged(prefix: str, peer: PeerTier, names: list[str]) -> list[tuple[str, Bytes]]:
            while (found := await engine.ask(lambda _: peer.staged(names))) is None:
                await asyncio.sleep(_POLL_S)
            return [(prefix + name, record) for name, record in found.items()]

        def tell_each(method: Callable[[PeerTier, list[str]], None]) -> None:
            for _, peer, names in shares:
                method(peer, names)

        engine.call(lambda _: tell_each(PeerTier.want))
        staging = asyncio.create_task(stage())
        records = None
        try:
            async for tick in until(staging):
                yield tick
            records, report = staging.result()
            self._held.append(records)
            answer = PrefillResult(list(records), report.reused, report.computed)
            yield msgspec.json.encode(answer) + b"\n"
            await gone
        finally:
            staging.cancel()
            self._held = [each for each in self._held if each is not records]
            engine.call(lambda _: tell_each(PeerTier.unwant))

    def _shares(
        self, order: PrefillRequest, keys: TokenKeys
    ) -> Iterator[tuple[str, PeerTier, list[str]]]:
        """Yields the records that the decoder lacks: the model's, and the drafter's if both servers
        have the same drafter."""
        asked = (order.fingerprint, order.held), (order.draft_fingerprint, order.draft_held)
        sides = zip(PREFIXES, self._offloads, asked, strict=False)
        for prefix, offload, (fingerprint, held) in sides:
            codec = offload.codec
            peer = offload.peer
            if peer and fingerprint == codec.fingerprint.hex():
                yield (
                    prefix,
                    peer,
                    records_to_resume(codec.geometry.layout, keys, held, len(keys.ids)),
                )


def _is_here(peer: str) -> bool:
    """Whether that Transfer Engine is on this machine: only its addresses can be bound to."""
    try:
        address = ipaddress.IPv4Address(peer.rpartition(":")[0])
        with socket.socket() as probe:
            probe.bind((str(address), 0))
    except (OSError, ValueError):
        return False
    return True


def _needs_key() -> RequestError:
    return RequestError("a hand-over between machines needs --admin-key", code="invalid_api_key")


async def _read(request: Request, kind: type[T]) -> T:
    try:
        return await parse_in_pool(msgspec.json.Decoder(kind).decode, await read_body(request))
    except msgspec.DecodeError as error:
        raise RequestError(str(error)) from error
