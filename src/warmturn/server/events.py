"""The routes that a router uses: the model's identity and tokenizer, and the cache's events."""

import asyncio
import hashlib
import json
import time
from dataclasses import asdict
from functools import cache
from typing import Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse, Response

from warmturn.engine.loop import EngineLoop
from warmturn.errors import RequestError, SetupError
from warmturn.observe.feed import PAGE_EVENTS
from warmturn.server.access import Access
from warmturn.server.disagg.decoder import DecodeRole
from warmturn.server.model_names import ModelNames
from warmturn.server.shutdown import Shutdown

LONGEST_WAIT_S = 4
_POLL_S = 0.02


def routes(
    engine: EngineLoop, names: ModelNames, access: Access, decoder: DecodeRole | None
) -> APIRouter:
    router = APIRouter(dependencies=[Depends(access.check_operator)])
    loaded = engine.loaded
    feed = loaded.feed
    offload = loaded.parts.offload
    of_prompts = [Depends(access.check_admin)]  # a guessed prompt can be hashed, and looked for

    def tokenizer_files() -> dict[str, Any]:
        return {"files": loaded.tokenizer.files(), "chat_template": loaded.template.override}

    @cache
    def model_digest() -> asyncio.Task[str]:
        """Hashes all that decides an answer's text. It reads the weights, so it waits to be
        asked."""

        def digest() -> str:
            given = tokenizer_files()
            given["files"].pop("config.json", None)  # the weights' digest has what matters of it
            described = json.dumps(given, sort_keys=True).encode()
            return hashlib.sha256(loaded.weights_digest() + described).hexdigest()[:32]

        return asyncio.create_task(asyncio.to_thread(digest))

    @router.get("/identity")
    async def identity(request: Request) -> Response:
        try:
            digest = await asyncio.shield(model_digest())
        except SetupError:  # its files have gone since it loaded them
            digest = None
        body = {
            "epoch": feed.epoch,
            "model": names.main,
            "names": names.listed,
            "any_name": names.takes_any,
            "model_digest": digest,
            "fingerprint": offload.codec.fingerprint.hex(),
            "numerics_id": loaded.numerics_id,
            "reuse_inexact": engine.options.reuse_inexact,
            "role": engine.options.role,
            "peer_cache": engine.options.peer_cache,
            "tenant_header": access.tenant_header,
            "has_key": bool(access.operator_key),
            "handover_key": decoder and decoder.key_for(request),
        }
        return JSONResponse(body, headers={"cache-control": "no-store"})

    @router.get("/cache/snapshot", dependencies=of_prompts)
    async def snapshot(request: Request) -> Response:
        most = _number(request, "most") or None
        held = await engine.ask(
            lambda engine: {"tiers": engine.record_names(most), "next": feed.next}
        )
        body = {
            "epoch": feed.epoch,
            "role": engine.options.role,
            "tenant_header": access.tenant_header,
            "layout": asdict(loaded.spec.geometry.layout),
            "replay_tokens": offload.replay_tokens,
        }
        return await asyncio.to_thread(JSONResponse, body | held)

    @router.get("/tokenizer")
    async def tokenizer() -> Response:
        return await asyncio.to_thread(lambda: JSONResponse(tokenizer_files()))

    @router.get("/cache/events", dependencies=of_prompts)
    async def events(request: Request) -> Response:
        start, wait_s = (_number(request, name) for name in ("start", "wait_s"))
        until_s = time.monotonic() + min(wait_s, LONGEST_WAIT_S)
        while True:
            first, found = feed.read(start, PAGE_EVENTS)
            is_over = time.monotonic() >= until_s or Shutdown.of(request.app).has_begun
            if found or first != start or is_over:
                break
            await asyncio.sleep(_POLL_S)
        numbered = [{"seq": first + i} | event.to_json() for i, event in enumerate(found)]
        head = {"epoch": feed.epoch, "next": first + len(found), "missed": first != start}
        return JSONResponse(head | {"events": numbered})

    return router


def _number(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise RequestError(f"{name} must be a whole number", param=name)
    return int(text)
