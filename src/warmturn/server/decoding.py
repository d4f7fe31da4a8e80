"""How `--role decode` has its prompts prefilled elsewhere."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import httpx
import msgspec
from fastapi import Request

from warmturn.engine.choice import Accepted
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.server.access import Access, header
from warmturn.server.exchange import Preparation
from warmturn.server.handover import KEY_HEADER, PATIENCE_S, PREFILL_HEADER, Order, Push
from warmturn.storage.record import Bytes


class Decoder:
    def __init__(self, engine: EngineLoop, access: Access):
        loaded, self._key = engine.loaded, access.admin_key or access.api_key
        assert loaded.peer
        assert loaded.transfers
        self._engine, self._peer, self._transfers = engine, loaded.peer, loaded.transfers
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        self._orders = httpx.AsyncClient(
            headers=headers,
            timeout=PATIENCE_S,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )
        self._pushes = httpx.Client(headers=headers, timeout=2 * PATIENCE_S, trust_env=False)

    def preparation(self, request: Request) -> Preparation | None:
        """Whoever names a prefill worker decides the answer, so that takes the operator's key."""
        if not (url := header(request, PREFILL_HEADER)):
            return None
        given = request.headers.get(KEY_HEADER, "").encode("latin-1")
        if self._key and not hmac.compare_digest(given, self._key.encode()):
            raise RequestError(f"{KEY_HEADER} is missing or wrong", code="invalid_api_key")
        return partial(self._prefilled, url)

    @asynccontextmanager
    async def _prefilled(self, url: str, accepted: Accepted) -> AsyncIterator[Accepted]:
        """Within it, the peer tier has all of the prompt that is lacking but its last token."""
        engine, peer, request = self._engine, self._peer, accepted.request
        ids, salt, residency = accepted.prompt[:-1], request.cache_salt, engine.loaded.residency
        match = await engine.ask(lambda _: residency.cache.lookup(ids, salt))
        if match.resume == len(ids) or request.score_prompt:
            yield accepted
            return
        fingerprint, offers = residency.lower.codec.fingerprint.hex(), request.prompt.boundaries
        order = Order(fingerprint, ids.tolist(), salt, dict(offers), match.held)
        async with AsyncExitStack() as stack:
            try:
                sent = self._orders.stream(
                    "POST", f"{url}/handover", content=msgspec.json.encode(order)
                )
                names = await _names(await stack.enter_async_context(sent), stack)
            except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
                cause = f"{url}: {str(error) or type(error).__name__}"
                engine.call(lambda _: peer.fault("unreachable", cause))
                accepted = replace(accepted, failed_until=len(ids))
            else:
                pull = partial(self._pull, url)
                engine.call(lambda _: peer.offer(names, pull))
                stack.callback(engine.call, lambda _: peer.withdraw(names, pull))
            yield accepted

    def _pull(self, url: str, sizes: Mapping[str, int]) -> list[Bytes]:
        """On one of the tier's threads. What is then checked is a copy, which cannot change."""
        with self._transfers.slot() as slot:
            order = Push(list(sizes), self._transfers.name, slot.ctypes.data)
            response = self._pushes.post(f"{url}/handover/push", content=msgspec.json.encode(order))
            if response.status_code != 200:
                raise OSError(f"{url} answered {response.status_code}: {response.text[:200]}")
            return [slot[a:b].copy() for a, b in pairwise(accumulate(sizes.values(), initial=0))]


async def _names(response: httpx.Response, stack: AsyncExitStack) -> list[str]:
    if response.status_code != 200:
        raise OSError(f"it answered {response.status_code}: {(await response.aread())[:200]!r}")
    lines = response.aiter_lines()
    stack.callback(lambda: lines)  # were it collected, the response would close
    async for line in lines:
        if line:
            return list(dict.fromkeys(map(str, await asyncio.to_thread(json.loads, line))))
    raise OSError("it ended without a prefill")
