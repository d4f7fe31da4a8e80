"""Recent turns, and who may see what of them."""

import threading
from collections import deque
from dataclasses import dataclass, replace

from warmturn.observe.turn import Turn

KEPT_TURNS = 4096
_NAME_CHARACTERS = 200


@dataclass(frozen=True)
class Viewer:
    salt: str | None = None
    confined: bool = False  # a tenant, who sees only the turns of that salt


class Journal:
    def __init__(self, kept_turns: int = KEPT_TURNS):
        self._turns: deque[Turn] = deque(maxlen=kept_turns)
        self._lock = threading.Lock()

    def add(self, turn: Turn) -> None:
        if turn.name and len(turn.name) > _NAME_CHARACTERS:
            turn = replace(turn, name=turn.name[:_NAME_CHARACTERS] + "…")
        if turn.change and (role := turn.change.role) and len(role) > _NAME_CHARACTERS:
            turn = replace(turn, change=replace(turn.change, role=role[:_NAME_CHARACTERS] + "…"))
        with self._lock:
            self._turns.append(turn)

    def seen_by(self, viewer: Viewer) -> list[Turn]:
        """Oldest first. Turns of other salts, if the viewer sees them, lack the client's text."""
        with self._lock:
            turns = list(self._turns)
        if viewer.confined:
            return [turn for turn in turns if turn.salt == viewer.salt]
        return [turn if turn.salt == viewer.salt else _without_text(turn) for turn in turns]


def _without_text(turn: Turn) -> Turn:
    """The name goes too: it is often a session's id, and may well be the salt itself."""
    if not (turn.name or turn.change):
        return turn
    return replace(turn, name=None, change=turn.change and replace(turn.change, excerpts=None))
