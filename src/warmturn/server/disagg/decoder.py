"""How `--role decode` has its prompts prefilled elsewhere."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import httpx
import msgspec
from fastapi import Request

from warmturn.cache.report import Report
from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError
from warmturn.kernels.step import Bytes
from warmturn.offload.peer import PeerTier
from warmturn.server.access import Access, header, is_from_this_machine
from warmturn.server.disagg.messages import (
    KEY_HEADER,
    PATIENCE_S,
    PREFILL_HEADER,
    PREFIXES,
    PrefillRequest,
    PrefillResult,
    PushRequest,
)
from warmturn.server.output_stream import Preparation


class DecodeRole:
    def __init__(self, engine: EngineLoop, access: Access):
        loaded, key = engine.loaded, access.operator_key
        self._is_keyless = key is None
        self._key = key or secrets.token_urlsafe()
        assert loaded.transfers
        self._engine, self._transfers = engine, loaded.transfers
        self._peers = [each.offload.peer for each in loaded.all_parts if each.offload.peer]
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._orders = httpx.AsyncClient(
            headers=headers,
            timeout=PATIENCE_S,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )
        self._pushes = httpx.Client(headers=headers, timeout=2 * PATIENCE_S, trust_env=False)

    def key_for(self, request: Request) -> str | None:
        """Without a key from its operator it makes one up, for a router on its own machine."""
        return self._key if self._is_keyless and is_from_this_machine(request) else None

    def preparation(self, request: Request) -> Preparation | None:
        """Whoever names a prefill worker decides the answer, so that takes the operator's key."""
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
        """Within it, the peer tier has all of the prompt that is lacking but its last token."""
        engine, request = self._engine, accepted.request
        ids, salt, sides = accepted.prompt[:-1], request.cache_salt, engine.loaded.all_parts
        match, *draft = await engine.ask(
            lambda _: [each.cache.prefix_cache.lookup(ids, salt) for each in sides]
        )
        if match.resume == len(ids) or request.score_prompt:
            yield accepted
            return
        fingerprints = [each.offload.codec.fingerprint.hex() for each in sides]
        offers = dict(request.prompt.boundaries)
        order = PrefillRequest(fingerprints[0], ids.tolist(), salt, offers, match.held)
        if draft:
            order.draft_fingerprint, order.draft_held = fingerprints[1], draft[0].held
        async with AsyncExitStack() as stack:
            try:
                sent = self._orders.stream(
                    "POST", f"{url}/handover", content=msgspec.json.encode(order)
                )
                answer = await _answer(await stack.enter_async_context(sent), stack)
            except (
                httpx.HTTPError,
                httpx.InvalidURL,
                OSError,
                ValueError,
                msgspec.DecodeError,
            ) as error:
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
        """Returns what withdraws them. A peer never looks for the other's names."""
        own = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        pull = partial(self._pull, url, prefix)
        self._engine.call(lambda _: peer.offer(own, pull))
        return partial(self._engine.call, lambda _: peer.withdraw(own, pull))

    def _pull(self, url: str, prefix: str, sizes: Mapping[str, int]) -> list[Bytes]:
        """On one of the tier's threads. What is then checked is a copy, which cannot change."""
        with self._transfers.slot() as slot:
            order = PushRequest(
                [prefix + name for name in sizes], self._transfers.name, slot.ctypes.data
            )
            response = self._pushes.post(f"{url}/handover/push", content=msgspec.json.encode(order))
            if response.status_code != 200:
                raise OSError(f"{url} answered {response.status_code}: {response.text[:200]}")
            return [slot[a:b].copy() for a, b in pairwise(accumulate(sizes.values(), initial=0))]


async def _answer(response: httpx.Response, stack: AsyncExitStack) -> PrefillResult:
    if response.status_code != 200:
        raise OSError(f"it answered {response.status_code}: {(await response.aread())[:200]!r}")
    lines = response.aiter_lines()
    stack.callback(lambda: lines)  # were it collected, the response would close
    async for line in lines:
        if line:
            return await asyncio.to_thread(msgspec.json.Decoder(PrefillResult).decode, line)
    raise OSError("it ended without a prefill")
