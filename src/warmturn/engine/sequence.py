"""One line of tokens, as the scheduler sees it."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from warmturn.cache.checkpoint import Offers, Rank, prompt_offers, turn_start
from warmturn.cache.ending import Ending
from warmturn.cache.keys import TokenKeys
from warmturn.cache.prefix_cache import Lease
from warmturn.cache.report import Report
from warmturn.cache.tree import Ids
from warmturn.cache.turn import Turn
from warmturn.kernels.step import Ring
from warmturn.offload.load import Load
from warmturn.offload.seeker import Seeker
from warmturn.pool.pages import RequestState
from warmturn.workload.tracing import Served


class Sequence(Seeker):
    """There are no phases: the computed tokens catch up with the known ones."""

    def __init__(
        self,
        prompt: Ids,
        max_length: int,
        salt: str | None = None,
        boundaries: Offers | None = None,
        score_prompt: bool = False,
    ):
        self._tokens = np.empty(max_length, np.int32)
        self._tokens[: len(prompt)] = prompt
        self.prompt_length, self.max_length, self.salt = len(prompt), max_length, salt
        self.is_scored, self.boundaries = score_prompt, boundaries or {}
        logits_from = 0 if score_prompt else len(prompt) - 1
        offers = prompt_offers(len(prompt), self.boundaries)
        super().__init__(TokenKeys(self._tokens, salt), len(prompt), logits_from, offers)
        # Where it is built to be shared, as at the end of its system prompt.
        self.joints = {at for at, rank in self.boundaries.items() if rank == Rank.FORK}
        self.turn_start, self.is_asked = turn_start(self.offers), True
        self.turn: Turn  # from when the cache is told of it
        self.arrived_s = 0.0
        self.conversation: int | None = None

        self.computed = 0
        self.furthest = 0  # that `computed` has been, before any pre-emption
        self.running: Allocation | None = None
        self.report: Report | None = None
        self.waiting_since_s = 0.0
        self.may_end_here = False  # its last token may begin a stop string
        self.stop_points: list[int] = []  # where that has been so
        self.leader: tuple[Sequence, int] | None = None  # is computing its prefix, up to there
        self.failed_until = 0
        # Work done ahead of a request evicts only what is worth less, as `Policy.victim` counts.
        self.is_optional, self.worth = False, math.inf

    @classmethod
    def unasked(
        cls, ids: Ids, salt: str | None, boundaries: Offers, with_logits: bool = False
    ) -> Self:
        """One that is no client's: it has no reply to regenerate, and is not a return."""
        sequence = cls(ids, len(ids), salt, boundaries)
        sequence.offers, sequence.joints, sequence.is_asked = dict(boundaries), set(), False
        sequence.outputs_from, sequence.is_optional = len(ids) - with_logits, not with_logits
        return sequence

    def twin(self) -> Self:
        """The same line for another model's state. It gets new tokens by taking its `length`."""
        twin = type(self)(self.tokens[: self.prompt_length], self.max_length, self.salt)
        twin._tokens, twin.line, twin.length = self._tokens, self.line, self.length
        twin.offers, twin.joints = dict(self.offers), self.joints
        twin.turn_start, twin.is_asked = self.turn_start, self.is_asked
        twin.is_optional = self.is_optional
        return twin

    @property
    def tokens(self) -> Ids:
        return self._tokens[: self.length]

    @property
    def remaining(self) -> int:
        return self.length - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.remaining == 1 and self.length > self.prompt_length

    @property
    def runnable(self) -> int:
        """How many tokens a step may take: none during a load, and a replay only to its end."""
        if self.running and self.running.is_waiting:
            return 0
        if self.running and self.running.replay_tokens:
            return self.running.resumed_at - self.computed
        return self.remaining

    @property
    def is_following(self) -> bool:
        """Whether its leader has yet to get there."""
        if not self.leader:
            return False
        leader, position = self.leader
        return bool(leader.running) and leader.computed < position

    def served(self, ending: Ending | None, now_s: float) -> Served:
        return Served(
            self.arrived_s,
            now_s,
            self.prompt_length,
            self.computed,
            ending,
            self.conversation,
            self.boundaries,
            self.is_scored,
            self.stop_points,
        )

    def append(self, token_id: int) -> None:
        self._tokens[self.length] = token_id
        self.length += 1


@dataclass
class Allocation:
    """What a sequence holds while it is admitted."""

    state: RequestState
    lease: Lease | None  # None when prefix caching is off
    resumed_at: int
    due: dict[int, Rank] = field(default_factory=dict)  # checkpoints in the step in flight
    load: Load | None = None  # until it has landed
    late_at_s: float = 0.0
    replay_tokens: int = 0  # until the replay is over
    writable: int = 0  # its pages are its own up to here
    ring: Ring | None = None  # of its last chunk
    is_held: bool = False  # for its drafter's state

    @property
    def is_waiting(self) -> bool:
        return bool(self.load) or self.is_held
