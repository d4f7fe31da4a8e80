"""Sends one request to several replicas: for cache hints, resets and the list of models."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from fastapi import Request

from warmturn.dialogue import Json
from warmturn.errors import RequestError
from warmturn.protocol.limits import load
from warmturn.router.relay import upstream_headers, upstream_url
from warmturn.router.replica import Replica
from warmturn.router.router import RequestRouter
from warmturn.router.watcher import TIMEOUT_S

_BROADCAST_S = 60


class Answer(NamedTuple):
    """A replica's response."""

    status: int
    body: Json


async def broadcast(
    router: RequestRouter,
    request: Request,
    data: bytes,
    replicas: Sequence[Replica],
    timeout_s: float = _BROADCAST_S,
) -> list[Answer]:
    """Sends the request to each of those replicas that is not down."""
    headers = upstream_headers(router, request)

    async def ask(replica: Replica) -> Answer:
        try:
            sent = router.client.request(
                request.method,
                upstream_url(replica, request),
                data=data or None,
                headers=headers,
                allow_redirects=False,
            )
            async with asyncio.timeout(timeout_s), sent as response:
                with suppress(RequestError):
                    return Answer(response.status, load(await response.read()))
                return Answer(response.status, {})
        except (aiohttp.ClientError, TimeoutError):
            error = {"message": "a replica did not answer", "code": "unavailable"}
            return Answer(503, {"error": error})

    if not (reachable := [each for each in replicas if not each.fault]):
        raise RequestError("no replica is available", code="unavailable")
    return await asyncio.gather(*map(ask, reachable))


async def list_models(router: RequestRouter, request: Request) -> Answer:
    """Joins the replicas' `/v1/models`. They are asked each time, as they judge a client's key."""
    replicas = [each for model in router.models.served for each in model.replicas if each.is_up]
    answers = await broadcast(router, request, b"", replicas, TIMEOUT_S)
    cards: dict[str, Json] = {}
    for status, body in answers:
        listed = body["data"] if status == 200 and isinstance(body.get("data"), list) else []
        for card in listed:
            if isinstance(card, dict) and card.get("id"):
                cards.setdefault(str(card["id"]), card)
    return Answer(200, {"object": "list", "data": list(cards.values())}) if cards else answers[0]
