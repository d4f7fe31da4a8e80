"""A user's own policy. It only orders checkpoints, so no fault in it can give a wrong answer."""

import math
import runpy
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from warmturn.cache import policy
from warmturn.cache.checkpoint import Checkpoint, Rank
from warmturn.cache.policies.queue import PriorityQueue
from warmturn.cache.turn import Turn
from warmturn.errors import SetupError


@dataclass(frozen=True, slots=True)
class Candidate:
    """A checkpoint, and the last turn that ran through it."""

    tokens: int  # before it
    rank: Rank
    resumes: int  # how often requests have gone on from it
    is_past: bool  # whether it lies in the history that the turn came with
    now_s: float
    turns: int  # of its conversation, before this one
    stop: str | None  # None while the turn runs
    reply_tokens: int
    due_s: float | None  # when its client has said it will be back


class Policy:
    """The base class of a user's eviction policy. Each tier makes one, with no arguments."""

    def wants(self, tokens: int, rank: Rank) -> bool:
        """Whether to take a checkpoint that is on offer after so many tokens."""
        return rank <= Rank.FORK

    def priority(self, candidate: Candidate) -> float:
        """The lowest goes first. Asked when it is taken or used, and when its turn has news."""
        return candidate.now_s


class Custom(policy.EvictionPolicy):
    """Adapts a user's `Policy` to `EvictionPolicy`."""

    def __init__(self, name: str, on_fault: Callable[[SetupError], None]):
        """After `on_fault`, if that returns, the base class answers for the user's."""
        self._name = name
        self._on_fault = on_fault
        self._own = _load(name)()
        self._queue = PriorityQueue[Checkpoint]()
        self._by_turn: dict[Turn, dict[Checkpoint, None]] = {}
        self._turns: dict[Checkpoint, Turn] = {}

    def wants(self, turn: Turn, position: int, rank: Rank) -> bool:
        return self._ask("wants", _truth, position * self.view.layout.tokens_per_id, rank) > 0

    def add(self, checkpoint: Checkpoint) -> None:
        self._enter(checkpoint)
        self._rank(checkpoint)

    def remove(self, checkpoint: Checkpoint) -> None:
        self._queue.discard(checkpoint)
        turn = self._turns.pop(checkpoint)
        del self._by_turn[turn][checkpoint]
        if not self._by_turn[turn]:
            del self._by_turn[turn]

    def revise(self, turn: Turn, taken: list[Checkpoint]) -> None:
        for checkpoint in taken:
            self.remove(checkpoint)
            self._enter(checkpoint)
        for checkpoint in sorted(taken or self._by_turn.get(turn, {}), key=lambda c: c.position):
            self._rank(checkpoint)

    def victim(self, below: float = math.inf) -> Checkpoint | None:
        return self._queue.first()[1] if self._queue and below == math.inf else None

    def _enter(self, checkpoint: Checkpoint) -> None:
        self._turns[checkpoint] = checkpoint.turn
        self._by_turn.setdefault(checkpoint.turn, {})[checkpoint] = None

    def _rank(self, checkpoint: Checkpoint) -> None:
        turn = checkpoint.turn
        candidate = Candidate(
            tokens=checkpoint.position * self.view.layout.tokens_per_id,
            rank=checkpoint.rank,
            resumes=checkpoint.resumes,
            is_past=checkpoint.position < turn.start,
            now_s=self.forecast.now_s,
            turns=turn.habit.returns,
            stop=turn.ending.stop if turn.habit.wait else None,
            reply_tokens=turn.ending.reply_tokens,
            due_s=turn.due_s and turn.due_s[0],
        )
        self._queue.put(checkpoint, self._ask("priority", _number, candidate))

    def _ask(self, method: str, convert: Callable[[Any], float], *arguments: object) -> float:
        try:
            return convert(getattr(self._own, method)(*arguments))
        except (Exception, SystemExit) as error:
            self._on_fault(_fault(self._name, f"failed in {method}()", error))
            self._own = Policy()
            return self._ask(method, convert, *arguments)


def _truth(value: Any) -> bool:
    if value is None:
        raise ValueError("it returned None")
    return bool(value)


def _number(value: Any) -> float:
    if math.isnan(value):
        raise ValueError("it returned NaN")
    return float(value)


@cache
def _load(name: str) -> type[Policy]:
    file, _, class_name = name.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise SetupError(f"--policy {name}: there is no file {file}")
    try:
        found = runpy.run_path(str(path)).get(class_name)
        if isinstance(found, type) and issubclass(found, Policy):
            found()
            return found
    except (Exception, SystemExit) as error:
        raise _fault(name, "could not be loaded", error) from error
    raise SetupError(f"--policy {name}: {class_name} is not a subclass of warmturn.policy.Policy")


def _fault(name: str, what: str, error: BaseException) -> SetupError:
    file = Path(name.rpartition(":")[0]).name
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == file]
    where = f" on line {lines[-1]}" if lines else ""
    return SetupError(f"--policy {name} {what}{where}: {type(error).__name__}: {error}")
