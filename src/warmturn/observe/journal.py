"""Recent turns, and who may see what of them."""

import hashlib
import math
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
        makes that from `X-Request-Id`.

        Each turn ends later than the one before, so that a reader can ask for those after a time.
        """
        change = turn.change
        turn = replace(
            turn,
            request_id=cut(turn.request_id),
            client_request_id=turn.client_request_id and cut(turn.client_request_id),
            name=turn.name and cut(turn.name),
            salt=_digest(turn.salt),
            change=change and replace(change, role=change.role and cut(change.role)),
        )
        with self._lock:
            if self._turns and turn.ended_at <= (last := self._turns[-1].ended_at):
                turn = replace(turn, ended_at=math.nextafter(last, math.inf))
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


def cut(text: str) -> str:
    """As much of a client's text as the journal keeps."""
    return text if len(text) <= _NAME_CHARACTERS else text[:_NAME_CHARACTERS] + "…"


def _digest(salt: str | None) -> str | None:
    return salt and hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


def _without_text(turn: TurnRecord) -> TurnRecord:
    """Removes the excerpts, the client's own id, and the name. The last two may name a user, or be
    the salt itself."""
    if not (turn.name or turn.change or turn.client_request_id):
        return turn
    return replace(
        turn,
        client_request_id=None,
        name=None,
        is_name_hidden=bool(turn.name),
        change=turn.change and replace(turn.change, excerpts=None),
    )
