"""Writes `--trace-log`, whose format is in `docs/reference/traces.md`.

Every hash is keyed with a secret that never leaves the process, so no text can be guessed from it.
"""

import logging
import os
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from pathlib import Path
from threading import Semaphore
from typing import Any, NamedTuple

import msgspec
import numpy as np
from cachetools import LRUCache

from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.errors import SetupError
from warmturn.workload.trace import ServerGeometry

log = logging.getLogger(__name__)

VERSION = 1
_REMEMBERED_PAGES = 1 << 18
_MOST_PENDING = 4096


class TracedRequest(NamedTuple):
    """What the log says of a request, or of an idle prefill, that has ended."""

    arrived_s: float
    ended_s: float
    prompt_tokens: int
    computed_tokens: int
    ending: Ending | None  # None if no client asked for it
    conversation: int | None
    boundaries: Offers
    is_scored: bool
    stop_points: Sequence[int] = ()
    lacked_room: bool = False


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raises if the log cannot be written. It also ends a line that a crash has cut short."""
    try:
        with Path(path).expanduser().open("a+b") as file:
            if file.seekable() and file.tell():
                file.seek(-1, os.SEEK_END)
                file.write(b"" if file.read(1) == b"\n" else b"\n")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot write to --trace-log {path}: {error}") from error


class Tracer:
    """The writer of a trace log. It works on a thread of its own, and a fault costs only lines."""

    def __init__(self, path: str | os.PathLike[str], server: ServerGeometry | None):
        self._path = Path(path).expanduser().absolute()
        self._server = server
        self._key = secrets.token_bytes(16)
        # The pages whose tokens' hashes are already in the file.
        self._written: LRUCache[bytes, None] = LRUCache(_REMEMBERED_PAGES)
        self._writer = ThreadPoolExecutor(1, "warmturn tracer")
        self._room = Semaphore(_MOST_PENDING)
        self._count = 0
        self._epoch_s = time.time() - time.monotonic()
        self._is_failing = False

    def ended(self, keys: TokenKeys, request: TracedRequest) -> None:
        """Logs a request or an idle prefill."""
        fields = {
            "kind": "request" if request.ending else "idle",
            "conversation": request.conversation,
            "served_s": request.ended_s - request.arrived_s,
            "prompt_tokens": request.prompt_tokens,
            "computed_tokens": request.computed_tokens,
            "boundaries": sorted(request.boundaries.items()),
            "is_scored": request.is_scored,
            "stop_points": request.stop_points,
            **({"lacked_room": True} if request.lacked_room else {}),
            **(request.ending._asdict() if request.ending else {}),
            "server": self._server,
        }
        length = max(request.prompt_tokens, request.computed_tokens)
        self._submit(keys, length, request.arrived_s, fields)

    def told(self, keys: TokenKeys, now_s: float, **fields: float) -> None:
        """Logs a hint, given `return_in_s`, or else a retirement, given `retired_after`."""
        kind = "hint" if "return_in_s" in fields else "retire"
        self._submit(keys, len(keys.ids), now_s, {"kind": kind, **fields})

    def reset(self, now_s: float) -> None:
        self._submit(TokenKeys(np.empty(0, np.int32), None), 0, now_s, {"kind": "reset"})

    def close(self) -> None:
        self._writer.shutdown()

    def _submit(self, keys: TokenKeys, length: int, at_s: float, fields: dict[str, Any]) -> None:
        self._count += 1
        head = {"warmturn_trace": VERSION, "t": self._epoch_s + at_s, "n": self._count}
        if self._room.acquire(blocking=False):
            self._writer.submit(self._write, keys, length, head | fields)
        else:
            self._fail("the writer is too far behind")

    def _write(self, keys: TokenKeys, length: int, fields: dict[str, Any]) -> None:
        try:
            with self._path.open("ab") as file:
                if not file.tell():  # it is new, or has been rotated
                    self._written.clear()
                file.write(msgspec.json.encode(fields | self._hashes(keys, length)) + b"\n")
            self._is_failing = False
        except Exception as error:
            self._written.clear()
            self._fail(error)
        finally:
            self._room.release()

    def _hashes(self, keys: TokenKeys, length: int) -> dict[str, Any]:
        pages = []
        tokens = {}
        for start in range(0, length, KEY_TOKENS):
            end = min(length, start + KEY_TOKENS)
            pages.append(name := self._hash(digest := keys.digest(end)))
            if digest not in self._written:
                hasher = blake2b(keys.digest(start), key=self._key, digest_size=2)
                hashes = []
                for token in keys.ids[start:end].tolist():
                    hasher.update(token.to_bytes(4, "little", signed=True))
                    hashes.append(hasher.hexdigest())
                tokens[name] = "".join(hashes)
            self._written[digest] = None
        salt = self._hash(keys.digest(0))
        return {"salt": salt, "tokens": length, "hash_ids": pages, "token_hashes": tokens}

    def _hash(self, digest: bytes) -> str:
        return blake2b(digest, key=self._key, digest_size=8).hexdigest()

    def _fail(self, cause: object) -> None:
        if not self._is_failing:
            log.warning("Lines of --trace-log are being lost: %s", cause)
        self._is_failing = True
