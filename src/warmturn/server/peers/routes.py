"""The routes by which a router and the other replicas reach this one's histories."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import msgspec
from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.server.access import Access
from warmturn.server.peers.client import PeerClient
from warmturn.server.peers.messages import (
    FrameReader,
    LastTurn,
    Lent,
    LoanRequest,
    OwnRoom,
    Rooms,
    Spill,
    read_ids,
    read_salt,
    write_frames,
)
from warmturn.server.request_body import read_body

_LEND_S = 300.0  # A borrower that reads more slowly than this is cut off.


def peer_routes(engine: EngineLoop, client: PeerClient, access: Access) -> APIRouter:
    """They reveal and change every tenant's state, so they take the operator's key."""
    router = APIRouter(prefix="/peers", dependencies=[Depends(access.check_admin)])
    peers = client.peers
    context = engine.loaded.limits.context

    @router.post("/rooms")
    async def exchange_rooms(request: Request) -> Response:
        with _refusing_bad_input():
            rooms = msgspec.json.decode(await read_body(request), type=Rooms).rooms
        room, adopted = await engine.ask(lambda _: (peers.exchange_rooms(rooms), [*peers.adopted]))
        own = OwnRoom(room, client.speed.s_per_unit(time.monotonic()), adopted)
        return Response(msgspec.json.encode(own), media_type="application/json")

    @router.post("/hand_on")
    async def hand_on() -> Response:
        return JSONResponse({"histories": await client.hand_on()})

    @router.post("/lend")
    async def lend(request: Request) -> Response:
        with _refusing_bad_input():
            order = msgspec.msgpack.decode(await read_body(request), type=LoanRequest)
            keys = TokenKeys(read_ids(order.ids[: 4 * context], context), read_salt(order.salt))
            if order.fingerprints[:1] != client.fingerprints[:1] or not order.held:
                raise ValueError("the borrower has other weights, or another KV dtype")
        held = order.held[: 2 if order.fingerprints == client.fingerprints else 1]
        await asyncio.to_thread(keys.whole_pages, StateClass.FULL, 0, len(keys.ids))  # to hash them
        return _LoanResponse(engine, keys, held)

    @router.post("/adopt")
    async def adopt(request: Request) -> Response:
        frames = FrameReader(request.stream(), client.longest_frame_bytes)
        with _refusing_bad_input():
            spill = await frames.first(Spill)
            history = spill.history(context)
            if spill.fingerprint != client.fingerprints[0]:
                raise ValueError("the history is of other weights, or another KV dtype")
        if not client.incoming.take(spill.size_bytes):
            raise RequestError("too many histories are on their way here", code="queue_full")
        try:
            with _refusing_bad_input():
                records = await frames.records(spill.size_bytes)
            is_taken = Future[bool]()
            is_taken.set_running_or_notify_cancel()  # so that only the engine ends it
            await engine.ask(lambda _: peers.adopt(history, records, is_taken.set_result))
            return JSONResponse(await asyncio.wrap_future(is_taken))
        finally:
            client.incoming.give_back(spill.size_bytes)

    return router


class _LoanResponse(Response):
    """Copies a loan and streams it, and gives its memory back however the response ends."""

    def __init__(self, engine: EngineLoop, keys: TokenKeys, held: list[int]):
        super().__init__()
        self._engine = engine
        self._keys = keys
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine = self._engine
        peers = engine.peer_cache
        lending = engine.call(lambda _: peers.lend(self._keys, self._held))
        try:
            exports, last_turn = await asyncio.wrap_future(lending)
            size_bytes = sum(each.size_bytes for each in exports)
            lent = Lent(size_bytes, LastTurn.of(last_turn) if last_turn else None)
            body = write_frames(lent, exports)
            async with asyncio.timeout(_LEND_S):
                await StreamingResponse(body)(scope, receive, send)
        finally:  # The engine runs its calls in order, so by then the loan has been made.
            engine.call(lambda _: peers.release(lending.result().exports))


@contextmanager
def _refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError, TimeoutError, ClientDisconnect) as error:
        raise RequestError(str(error) or "the body was cut short") from error
