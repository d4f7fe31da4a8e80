"""Writes `--trace-log`, whose format is in `docs/reference/traces.md`.

Every hash is keyed with a secret that never leaves the process, so no text can be guessed from it.
"""

import logging
import os
import secrets
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from pathlib import Path
from threading import Semaphore
from typing import Any, NamedTuple

import msgspec
import numpy as np

from warmturn.cache.checkpoint import Offers
from warmturn.cache.ending import Ending
from warmturn.cache.keys import KEY_TOKENS, TokenKeys
from warmturn.errors import SetupError
from warmturn.workload.trace import Server

log = logging.getLogger(__name__)

VERSION = 1
_REMEMBERED_PAGES = 1 << 18
_MOST_PENDING = 4096


class Served(NamedTuple):
    arrived_s: float
    ended_s: float
    prompt_tokens: int
    computed_tokens: int
    ending: Ending | None  # None if no client asked for it
    conversation: int | None
    boundaries: Offers
    is_scored: bool
    stop_points: Sequence[int] = ()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Also ends a line that a crash has cut short, so that it spoils no other."""
    try:
        with Path(path).expanduser().open("a+b") as file:
            if file.seekable() and file.tell():
                file.seek(-1, os.SEEK_END)
                file.write(b"" if file.read(1) == b"\n" else b"\n")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot write to --trace-log {path}: {error}") from error


class Tracer:
    """Hashes and writes on a thread of its own. A fault costs lines, and nothing else."""

    def __init__(self, path: str | os.PathLike[str], server: Server | None):
        self._path, self._server = Path(path).expanduser().absolute(), server
        self._key = secrets.token_bytes(16)
        self._written: OrderedDict[bytes, None] = OrderedDict()  # pages, with their tokens' hashes
        self._writer, self._room = (
            ThreadPoolExecutor(1, "warmturn tracer"),
            Semaphore(_MOST_PENDING),
        )
        self._count, self._epoch_s, self._is_failing = 0, time.time() - time.monotonic(), False

    def ended(self, line: TokenKeys, served: Served) -> None:
        fields = {
            "kind": "request" if served.ending else "idle",
            "conversation": served.conversation,
            "served_s": served.ended_s - served.arrived_s,
            "prompt_tokens": served.prompt_tokens,
            "computed_tokens": served.computed_tokens,
            "boundaries": sorted(served.boundaries.items()),
            "is_scored": served.is_scored,
            "stop_points": served.stop_points,
            **(served.ending._asdict() if served.ending else {}),
            "server": self._server,
        }
        length = max(served.prompt_tokens, served.computed_tokens)
        self._submit(line, length, served.arrived_s, fields)

    def told(self, line: TokenKeys, now_s: float, **fields: float) -> None:
        kind = "hint" if "return_in_s" in fields else "retire"
        self._submit(line, len(line.ids), now_s, {"kind": kind, **fields})

    def reset(self, now_s: float) -> None:
        self._submit(TokenKeys(np.empty(0, np.int32), None), 0, now_s, {"kind": "reset"})

    def close(self) -> None:
        self._writer.shutdown()

    def _submit(self, line: TokenKeys, length: int, at_s: float, fields: dict[str, Any]) -> None:
        self._count += 1
        head = {"warmturn_trace": VERSION, "t": self._epoch_s + at_s, "n": self._count}
        if self._room.acquire(blocking=False):
            self._writer.submit(self._write, line, length, head | fields)
        else:
            self._fail("the writer is too far behind")

    def _write(self, line: TokenKeys, length: int, fields: dict[str, Any]) -> None:
        try:
            with self._path.open("ab") as file:
                if not file.tell():  # it is new, or has been rotated
                    self._written.clear()
                file.write(msgspec.json.encode(fields | self._hashes(line, length)) + b"\n")
            self._is_failing = False
        except Exception as error:
            self._written.clear()
            self._fail(error)
        finally:
            self._room.release()

    def _hashes(self, line: TokenKeys, length: int) -> dict[str, Any]:
        pages, tokens = [], {}
        for start in range(0, length, KEY_TOKENS):
            end = min(length, start + KEY_TOKENS)
            pages.append(name := self._hash(digest := line.digest(end)))
            if digest not in self._written:
                hasher, hashes = blake2b(line.digest(start), key=self._key, digest_size=2), []
                for token in line.ids[start:end].tolist():
                    hasher.update(token.to_bytes(4, "little", signed=True))
                    hashes.append(hasher.hexdigest())
                tokens[name] = "".join(hashes)
            self._written[digest] = None
            self._written.move_to_end(digest)
        while len(self._written) > _REMEMBERED_PAGES:
            self._written.popitem(last=False)
        salt = self._hash(line.digest(0))
        return {"salt": salt, "tokens": length, "hash_ids": pages, "token_hashes": tokens}

    def _hash(self, digest: bytes) -> str:
        return blake2b(digest, key=self._key, digest_size=8).hexdigest()

    def _fail(self, cause: object) -> None:
        if not self._is_failing:
            log.warning("Lines of --trace-log are being lost: %s", cause)
        self._is_failing = True
