"""How `--role decode` has its prompts prefilled elsewhere."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import aiohttp
import msgspec
from fastapi import FastAPI, Request

from warmturn.cache.report import Report
from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.kernels.step import Bytes
from warmturn.offload.peer import PeerTier
from warmturn.server.access import Access, header, is_from_this_machine
from warmturn.server.disagg.messages import (
    KEY_HEADER,
    PREFILL_HEADER,
    PREFIXES,
    TIMEOUT_S,
    PrefillRequest,
    PrefillResult,
    PushRequest,
)
from warmturn.server.output_stream import Preparation


class DecodeRole:
    """Has a prefill worker compute a request's prompt, and offers its records to the peer tier."""

    def __init__(self, engine: EngineLoop, access: Access):
        key = access.operator_key
        self._engine = engine
        self._is_keyless = key is None
        self._key = key or secrets.token_urlsafe()
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        assert engine.loaded.transfers
        self._transfers = engine.loaded.transfers
        # Each of these lists has the model's, and then that of any drafter.
        offloads = [each.offload for each in engine.loaded.all_parts]
        self._caches = [each.cache.prefix_cache for each in engine.loaded.all_parts]
        self._fingerprints = [each.codec.fingerprint.hex() for each in offloads]
        self._peers = [each.peer for each in offloads if each.peer]

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        """Keeps the connections to prefill workers for as long as the app runs."""
        self._loop = asyncio.get_running_loop()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=TIMEOUT_S),
        ) as self._http:
            yield

    def key_for(self, request: Request) -> str | None:
        """The key that lets a router name a prefill worker. A server without an operator's key
        makes one up, and gives it only to a router on its own machine."""
        return self._key if self._is_keyless and is_from_this_machine(request) else None

    def preparation(self, request: Request) -> Preparation | None:
        """The hand-over that a request's headers ask for, if any. Whoever names a prefill worker
        decides the answer, so that takes the operator's key."""
        if not (url := header(request, PREFILL_HEADER)):
            return None
        given = request.headers.get(KEY_HEADER, "").encode("latin-1")
        if not hmac.compare_digest(given, self._key.encode()):
            raise RequestError(f"{KEY_HEADER} is missing or wrong", code="invalid_api_key")
        return partial(self._prefilled, url)

    @asynccontextmanager
    async def _prefilled(
        self, url: str, accepted: AcceptedRequest
    ) -> AsyncIterator[AcceptedRequest]:
        """A context in which the peer tier offers all that is missing of the prompt's state, except
        for its last token."""
        engine = self._engine
        request = accepted.request
        ids = accepted.prompt[:-1]
        salt = request.cache_salt
        match, *draft = await engine.ask(
            lambda _: [each.lookup(ids, salt) for each in self._caches]
        )
        blends = request.blend and request.blend.share < 1  # Blended state is never handed over.
        if match.resume == len(ids) or request.score_prompt or blends:
            yield accepted
            return
        offers = dict(request.prompt.boundaries)
        order = PrefillRequest(self._fingerprints[0], ids.tolist(), salt, offers, match.held)
        if draft:
            order.draft_fingerprint = self._fingerprints[1]
            order.draft_held = draft[0].held
        async with AsyncExitStack() as stack:
            try:
                answer = await self._request_prefill(url, order, stack)
            except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError) as error:
                cause = f"{url}: {str(error) or type(error).__name__}"
                engine.call(lambda _: self._peers[0].fault("unreachable", cause))
                accepted = replace(accepted, failed_until=len(ids))
            else:
                accepted = replace(accepted, prefill_report=Report(answer.reused, answer.computed))
                names = list(dict.fromkeys(answer.names))
                for prefix, peer in zip(PREFIXES, self._peers, strict=False):
                    stack.callback(self._offer(url, prefix, peer, names))
            yield accepted

    def _offer(
        self, url: str, prefix: str, peer: PeerTier, names: list[str]
    ) -> Callable[[], object]:
        """Offers the records with that prefix to a peer tier, and returns what withdraws them."""
        own = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        pull = partial(self._pull, url, prefix)
        self._engine.call(lambda _: peer.offer(own, pull))
        return partial(self._engine.call, lambda _: peer.withdraw(own, pull))

    def _pull(self, url: str, prefix: str, sizes: Mapping[str, int]) -> list[Bytes]:
        """Fetches records, on one of the tier's threads. It returns copies, so that a late transfer
        cannot change them after they are checked."""
        with self._transfers.slot() as slot:
            order = PushRequest(
                [prefix + name for name in sizes], self._transfers.name, slot.ctypes.data
            )
            sent = asyncio.run_coroutine_threadsafe(self._request_push(url, order), self._loop)
            sent.result(3 * TIMEOUT_S)  # The event loop may have stopped.
            return [slot[a:b].copy() for a, b in pairwise(accumulate(sizes.values(), initial=0))]

    async def _request_prefill(
        self, url: str, order: PrefillRequest, stack: AsyncExitStack
    ) -> PrefillResult:
        """Leaves the response open on `stack`, since the worker holds the records until it ends."""
        data = msgspec.json.encode(order)
        async with asyncio.timeout(TIMEOUT_S) as deadline:
            sent = self._http.post(f"{url}/handover", data=data, allow_redirects=False)
            response = await stack.enter_async_context(sent)
            if response.status != 200:
                raise OSError(f"it answered {response.status}: {(await response.read())[:200]!r}")
            line = bytearray()
            async for chunk in response.content.iter_any():
                deadline.reschedule(self._loop.time() + TIMEOUT_S)
                line += chunk if line else chunk.lstrip()  # Empty lines show that it is alive.
                if line.endswith(b"\n"):
                    break
            else:
                raise OSError("it ended without a prefill")
        return await asyncio.to_thread(msgspec.json.decode, line, type=PrefillResult)

    async def _request_push(self, url: str, order: PushRequest) -> None:
        data = msgspec.json.encode(order)
        async with (
            asyncio.timeout(2 * TIMEOUT_S),
            self._http.post(f"{url}/handover/push", data=data, allow_redirects=False) as response,
        ):
            text = await response.text(errors="replace")
        if response.status != 200:
            raise OSError(f"{url} answered {response.status}: {text[:200]}")
