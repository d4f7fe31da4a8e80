"""Recent turns, and who may see what of them."""

import hashlib
import threading
from collections import deque
from dataclasses import dataclass, replace

from warmturn.observe.turn import TurnRecord

KEPT_TURNS = 4096
_NAME_CHARACTERS = 200


@dataclass(frozen=True)
class Viewer:
    """Who is asking to see the journal."""

    salt: str | None = None
    confined: bool = False  # a tenant, who sees only the turns of that salt


class Journal:
    """The most recent turns. It is thread-safe."""

    def __init__(self, kept_turns: int = KEPT_TURNS):
        self._turns: deque[TurnRecord] = deque(maxlen=kept_turns)
        self._lock = threading.Lock()

    def add(self, turn: TurnRecord) -> None:
        """Adds a turn, with its texts cut short. Even its id may be a client's text, since vLLM
        makes that from `X-Request-Id`."""
        change = turn.change
        turn = replace(
            turn,
            request_id=_cut(turn.request_id),
            name=turn.name and _cut(turn.name),
            salt=_digest(turn.salt),
            change=change and replace(change, role=change.role and _cut(change.role)),
        )
        with self._lock:
            self._turns.append(turn)

    def seen_by(self, viewer: Viewer) -> list[TurnRecord]:
        """The turns that a viewer may see, oldest first. Those of other salts lack the client's
        text."""
        with self._lock:
            turns = list(self._turns)
        salt = _digest(viewer.salt)
        if viewer.confined:
            return [turn for turn in turns if turn.salt == salt]
        return [turn if turn.salt == salt else _without_text(turn) for turn in turns]


def _cut(text: str) -> str:
    return text if len(text) <= _NAME_CHARACTERS else text[:_NAME_CHARACTERS] + "…"


def _digest(salt: str | None) -> str | None:
    return salt and hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


def _without_text(turn: TurnRecord) -> TurnRecord:
    """Removes the excerpts and the name, which is often a session's id and may be the salt
    itself."""
    if not (turn.name or turn.change):
        return turn
    return replace(turn, name=None, change=turn.change and replace(turn.change, excerpts=None))
