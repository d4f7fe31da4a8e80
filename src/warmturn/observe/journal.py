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
    salt: str | None = None
    confined: bool = False  # a tenant, who sees only the turns of that salt


class Journal:
    def __init__(self, kept_turns: int = KEPT_TURNS):
        self._turns: deque[TurnRecord] = deque(maxlen=kept_turns)
        self._lock = threading.Lock()

    def add(self, turn: TurnRecord) -> None:
        """All of its text may be a client's: vLLM makes a response's id from `X-Request-Id`."""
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
        """Oldest first. Turns of other salts, if the viewer sees them, lack the client's text."""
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
    """The name goes too: it is often a session's id, and may well be the salt itself."""
    if not (turn.name or turn.change):
        return turn
    return replace(turn, name=None, change=turn.change and replace(turn.change, excerpts=None))
