"""The server's own log, which is exact to the token and has the replies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending, Stop
from warmturn.cache.keys import KEY_TOKENS
from warmturn.cache.tree import Ids
from warmturn.workload.jsonfile import Record
from warmturn.workload.trace import ServerGeometry, Trace, TraceEntry, TraceEvent
from warmturn.workload.traces.reader import ReaderOptions, Seconds, Tokens, shaped

_VERSION = 1


class _LogLine(Struct):
    """One line of the log, as the file has it."""

    warmturn_trace: int
    kind: Literal["request", "idle", "retire", "hint", "reset"]
    t: Seconds
    n: int
    salt: str
    tokens: Tokens
    hash_ids: list[str]
    token_hashes: dict[str, str]
    conversation: int | None = None
    served_s: Seconds = 0.0
    prompt_tokens: Tokens = 0
    computed_tokens: Tokens = 0
    boundaries: list[tuple[Tokens, Rank]] = []
    is_scored: bool = False
    lacked_room: bool = False
    stop_points: list[Tokens] = []
    stop: Stop = "unknown"
    has_text: bool = False
    reply_tokens: Tokens = 0
    retired_after: Tokens = 0
    return_in_s: Annotated[float, Meta(ge=0)] = 0.0
    server: ServerGeometry | None = None


class _LoggedPages:
    """The pages that a log names. It numbers them, and keeps an id for each of their tokens."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._known: dict[int, Ids] = {}
        self.table: Ids

    def add(self, line: _LogLine) -> Ids:
        if len(line.hash_ids) != -(-line.tokens // KEY_TOKENS):
            raise ValueError(f"{len(line.hash_ids)} hash_ids do not make {line.tokens} tokens")
        for name, hashes in line.token_hashes.items():
            ids = np.frombuffer(bytes.fromhex(hashes)[: 2 * KEY_TOKENS], "<u2")
            self._known[self._number(name)] = ids.astype(np.int32)
        return np.array([self._number(name) for name in line.hash_ids], np.int32)

    def close(self) -> int:
        """Builds `table`. Returns how many pages had no token hashes, and so match only whole."""
        count = len(self._numbers)
        self.table = np.repeat(~np.arange(count, dtype=np.int32)[:, None], KEY_TOKENS, axis=1)
        for number, ids in self._known.items():
            self.table[number, : len(ids)] = ids
        return count - len(self._known)

    def _number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))


@dataclass(eq=False, slots=True, kw_only=True)
class _LoggedEntry(TraceEntry):
    """An entry whose `ids` are page numbers. As tokens, long histories would not fit in memory."""

    pages: _LoggedPages
    tokens: int

    @property
    def all_ids(self) -> Ids:
        return self.pages.table[self.ids].ravel()[: self.tokens]


def read(records: Iterable[Record], options: ReaderOptions) -> Trace:
    pages = _LoggedPages()
    found = []
    for record in records:
        with record.blamed():
            line = _checked(record)
            found.append((line, _entry(line, pages)))
            line.hash_ids = []
            line.token_hashes = {}
        options.progress(line.kind == "request")
    notes = []
    if unknown := pages.close():
        notes.append(f"{unknown:,} pages were first logged elsewhere, and match only whole.")
    found.sort(key=lambda each: (each[0].t, each[0].n))
    entries: list[TraceEntry] = []
    events: dict[TraceEntry, list[TraceEvent]] = {}
    waiting: list[TraceEvent] = []
    latest: dict[tuple[str, int | None], TraceEntry] = {}  # of each conversation
    for line, entry in found:
        if line.kind != "request":
            waiting.append(TraceEvent(line.kind, entry, line.retired_after, line.return_in_s))
            continue
        earlier = latest.get(key := (line.salt, line.conversation))
        entry.conversation = earlier.conversation if earlier else len(latest)
        latest[key] = entry
        if earlier and (pause_s := entry.time_s - earlier.time_s - earlier.served_s) >= 0:
            entry.after = (earlier,)
            entry.pause_s = pause_s
        entries.append(entry)
        if waiting:
            events[entry] = waiting
            waiting = []
    servers = {line.server for line, _ in found if line.server}
    server = servers.pop() if len(servers) == 1 else None
    return Trace("warmturn log", 1, entries, tuple(notes), events, server)


def _checked(record: Record) -> _LogLine:
    version = record.value.get("warmturn_trace") if isinstance(record.value, dict) else None
    if version is not None and str(version) != str(_VERSION):
        raise ValueError(f"this release reads version {_VERSION} of the log, not {version!r}")
    line = shaped(record.value, _LogLine)
    is_run = line.kind in ("request", "idle")
    if is_run and (
        max(line.prompt_tokens, line.computed_tokens) != line.tokens or not line.prompt_tokens
    ):
        raise ValueError("tokens must be the larger of prompt_tokens and computed_tokens")
    if any(at > line.prompt_tokens for at, _ in line.boundaries):
        raise ValueError("a boundary lies beyond the prompt")
    return line


def _entry(line: _LogLine, pages: _LoggedPages) -> TraceEntry:
    return _LoggedEntry(
        line.t,
        pages.add(line),
        line.prompt_tokens,
        line.prompt_tokens,
        line.reply_tokens,
        line.salt,
        ending=Ending(line.stop, line.has_text, line.reply_tokens),
        boundaries=dict(line.boundaries),
        duration_s=line.served_s,
        served_s=line.served_s,
        undone_ids=line.tokens - line.computed_tokens,
        is_scored=line.is_scored,
        lacked_room=line.lacked_room,
        stop_points=tuple(line.stop_points),
        pages=pages,
        tokens=line.tokens,
    )
