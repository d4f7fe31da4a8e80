"""What a replica asks of its peers: to lend it a history, or to adopt one of its own."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import aiohttp
import msgspec
from fastapi import FastAPI, Request

from warmturn.cache.sharing import History, Room, after_taking, cheapest
from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.loop import EngineLoop
from warmturn.engine.peer_cache import Allowance
from warmturn.errors import RequestError
from warmturn.kernels.step import Bytes
from warmturn.offload.cost import Speed
from warmturn.offload.export import Export
from warmturn.offload.peer import PeerTier
from warmturn.protocol.limits import BODY_BYTES
from warmturn.server.access import header
from warmturn.server.disagg.messages import KEY_HEADER, PREFIXES
from warmturn.server.output_stream import Preparation
from warmturn.server.peers.messages import (
    LENDER_HEADER,
    TIMEOUT_S,
    FrameReader,
    Lent,
    LoanRequest,
    Spill,
    write_frames,
    write_salt,
)
from warmturn.server.shutdown import Shutdown

log = logging.getLogger(__name__)

HAND_ON_S = 20.0  # The longest that a replica spends on handing its histories on.
_SPILL_S = 60.0
_POLL_S = 0.05
_SLOWEST_BYTES_PER_S = 10e6  # A peer that takes a history more slowly is handed no more.
_FAULTS = (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError)


class PeerClient:
    """Its methods run on the event loop. A peer that fails costs only a recompute."""

    def __init__(self, engine: EngineLoop, key: str):
        self.peers = engine.peer_cache
        self.speed = Speed()  # of loans, by the byte
        self.incoming = Allowance(engine.loaded.peer_bytes)
        self._engine = engine
        self._key = key
        self._parts = engine.loaded.all_parts  # The model's, and then those of any drafter.
        codecs = [each.offload.codec for each in self._parts]
        self.fingerprints = [each.fingerprint.hex() for each in codecs]
        self.longest_frame_bytes = BODY_BYTES + max(each.largest_batch_bytes for each in codecs)
        self._spills: set[asyncio.Task[None]] = set()
        self._handing_on: asyncio.Task[int] | None = None

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        """Keeps the connections to peers while the app runs, and hands on as it stops."""
        loop = asyncio.get_running_loop()
        self.peers.send_spill = lambda *spill: loop.call_soon_threadsafe(self._start_spill, *spill)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"authorization": f"Bearer {self._key}"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=TIMEOUT_S),
        ) as self._http:
            yield
            handing_on = self._start_hand_on()
            while not (handing_on.done() or Shutdown.of(app).is_forced):
                await asyncio.wait([handing_on], timeout=_POLL_S)
            handing_on.cancel()
            with suppress(asyncio.CancelledError, RequestError):  # The engine may have stopped.
                await handing_on
            self.peers.send_spill = lambda *_: None

    def preparation(self, request: Request) -> Preparation | None:
        """The loan that a request's headers ask for, if any. Whoever names a lender decides the
        answer, so that takes the operator's key."""
        if not (given := header(request, LENDER_HEADER)):
            return None
        key = request.headers.get(KEY_HEADER, "").encode("latin-1")
        if not hmac.compare_digest(key, self._key.encode()):
            raise RequestError(f"{KEY_HEADER} is missing or wrong", code="invalid_api_key")
        tokens, _, url = given.partition(" ")
        if not (tokens.isascii() and tokens.isdigit() and len(tokens) < 12):
            raise RequestError(f"{LENDER_HEADER} must be a number of tokens and a URL")
        return partial(self._borrowed, url, int(tokens))

    async def hand_on(self) -> int:
        """Gives the peers those of the device's histories that they have room for, the most
        valuable first. Returns how many they took."""
        return await asyncio.shield(self._start_hand_on())

    def _start_hand_on(self) -> asyncio.Task[int]:
        """Starts a hand-on, or returns the running one. It is a task of its own, so that it goes on
        if a shutdown cancels the request that asked for it."""
        if not self._handing_on or self._handing_on.done():
            self._handing_on = asyncio.create_task(self._hand_all_on())
        return self._handing_on

    async def _hand_all_on(self) -> int:
        peers = self.peers
        rooms = await self._engine.ask(lambda _: peers.forget_rooms())
        taken = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_ON_S):
                for history in await self._engine.ask(lambda _: peers.histories()) if rooms else ():
                    taken += await self._hand_on(history, rooms)
                if self._spills:  # The histories of spills in flight have left this cache.
                    await asyncio.wait(self._spills)
        if taken:
            log.info("Peers have taken %d histories", taken)
        return taken

    async def _hand_on(self, history: History, rooms: dict[str, Room]) -> bool:
        """Tries the peers, the cheapest first. One that is full or fails is left no room."""
        if cheapest(rooms, history.size_bytes)[0] > history.max_price:
            return False
        exporting = self._engine.call(lambda _: self.peers.export(history))
        try:
            export = await asyncio.wrap_future(exporting)
            timeout_s = TIMEOUT_S + history.size_bytes / _SLOWEST_BYTES_PER_S
            while export and (best := cheapest(rooms, history.size_bytes))[0] <= history.max_price:
                url = best[1]
                is_taken = await self._send(url, history, export, timeout_s)
                if is_taken is None:
                    return False
                rooms[url] = after_taking(rooms[url], history.size_bytes) if is_taken else []
                if is_taken:
                    return True
            return False
        finally:  # The engine runs its calls in order, so by then the copy has been made.
            self._engine.call(lambda _: self.peers.release([*filter(None, [exporting.result()])]))

    @asynccontextmanager
    async def _borrowed(
        self, url: str, expected_tokens: int, accepted: AcceptedRequest
    ) -> AsyncIterator[AcceptedRequest]:
        """A context in which the peer tier offers what the lender has of the prompt."""
        request = accepted.request
        with ExitStack() as stack:
            if len(accepted.prompt) > 1 and not (request.score_prompt or request.blend):
                try:
                    await self._borrow(url, expected_tokens, accepted, stack)
                except _FAULTS as error:
                    self._note_fault("unreachable", url, error)
                    lost = min(expected_tokens, len(accepted.prompt) - 1)
                    accepted = replace(accepted, failed_until=lost)
            yield accepted

    async def _borrow(
        self, url: str, expected_tokens: int, accepted: AcceptedRequest, stack: ExitStack
    ) -> None:
        engine = self._engine
        ids = accepted.prompt[:-1]
        salt = accepted.request.cache_salt
        caches = [each.cache.prefix_cache for each in self._parts]
        matches, costs = await engine.ask(
            lambda _: ([each.lookup(ids, salt) for each in caches], self._parts[0].offload.costs())
        )
        if matches[0].resume >= min(expected_tokens, len(ids)):
            return
        held = [each.held for each in matches]
        order = LoanRequest(self.fingerprints, held, ids.tobytes(), write_salt(salt))
        data = msgspec.msgpack.encode(order)
        # The lender answers between two steps. It may take as long as a recompute would.
        async with (
            asyncio.timeout(TIMEOUT_S + costs.prefill_s(expected_tokens - matches[0].resume)),
            self._http.post(f"{url}/peers/lend", data=data, allow_redirects=False) as response,
        ):
            await _check(response)
            started_s = time.monotonic()
            frames = FrameReader(response.content.iter_any(), self.longest_frame_bytes)
            lent = await frames.first(Lent)
            if not self.incoming.take(lent.size_bytes):
                raise OSError("too many histories are on their way here")
            stack.callback(self.incoming.give_back, lent.size_bytes)
            records = await frames.records(lent.size_bytes)
        self.speed.note(lent.size_bytes, time.monotonic() - started_s, time.monotonic())
        if lent.last_turn:
            last_turn = lent.last_turn.summary(ids)
            engine.call(lambda _: self.peers.import_turn(ids, salt, last_turn))
        for prefix, parts in zip(PREFIXES, self._parts, strict=False):
            own = {n.removeprefix(prefix): r for n, r in records.items() if n.startswith(prefix)}
            self._offer(parts.offload.peer, own, stack)

    def _offer(self, tier: PeerTier | None, records: dict[str, Bytes], stack: ExitStack) -> None:
        assert tier
        withdrawal = self._engine.call(lambda _: tier.offer_in_memory(records))
        # The engine runs its calls in order, so by then the future holds the function to call.
        stack.callback(self._engine.call, lambda _: withdrawal.result()())

    def _start_spill(self, url: str, history: History, export: Export) -> None:
        task = asyncio.create_task(self._spill(url, history, export))
        self._spills.add(task)
        task.add_done_callback(self._spills.discard)

    async def _spill(self, url: str, history: History, export: Export) -> None:
        try:
            await self._send(url, history, export, _SPILL_S)
        finally:
            self._engine.call(lambda _: self.peers.release([export]))

    async def _send(
        self, url: str, history: History, export: Export, timeout_s: float
    ) -> bool | None:
        """Returns whether the peer has taken the history, or None if it objects to this one alone,
        as it does to one that is longer than its context."""
        body = write_frames(Spill.of(history, export), [export])
        status = None
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._http.post(f"{url}/peers/adopt", data=body, allow_redirects=False) as response,
            ):
                status = response.status
                await _check(response)
                return msgspec.json.decode(await response.read(), type=bool)
        except _FAULTS as error:
            self._note_fault("write", url, error)
            return None if status == 400 else False

    def _note_fault(self, kind: str, url: str, error: Exception) -> None:
        tier = self._parts[0].offload.peer
        assert tier
        cause = f"{url}: {str(error) or type(error).__name__}"
        self._engine.call(lambda _: tier.fault(kind, cause))


async def _check(response: aiohttp.ClientResponse) -> None:
    """aiohttp's own error would hold the key."""
    if response.status != 200:
        raise OSError(f"it answered {response.status}: {await response.content.read(200)!r}")
