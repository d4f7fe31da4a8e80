"""One sequence of tokens, as the scheduler and the cache manager see it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self

import numpy as np

from warmturn.cache.checkpoint import Offers, Rank, prompt_offers, turn_start
from warmturn.cache.keys import TokenKeys
from warmturn.cache.prefix_cache import Lease
from warmturn.cache.report import Report
from warmturn.cache.tree import Ids
from warmturn.cache.turn import Turn
from warmturn.kernels.step import Ring
from warmturn.offload.load import LoadRequest
from warmturn.pool.pages import RequestState


class Priority(IntEnum):
    """Why a sequence runs, the most urgent first. From `PREFETCH` on it is background work."""

    REQUEST = 0
    PART = 1  # A content part that a request with CacheBlend is waiting for.
    PREFETCH = 2  # It only loads, so it may be under way beside requests.
    IDLE_PREFILL = 3
    HEAD_REBUILD = 4  # The model runs cached tokens again, for a head that lacks their state.
    AUDIT = 5

    @property
    def fills_cache(self) -> bool:
        """Whether it is background work that computes state in order to keep it."""
        return self in (Priority.IDLE_PREFILL, Priority.HEAD_REBUILD)


@dataclass(slots=True)
class Allocation:
    """What a sequence holds from its admission until it ends or is pre-empted."""

    state: RequestState  # Its page tables.
    lease: Lease | None  # None when prefix caching is off.
    resumed_at: int
    replay_tokens: int  # It is still rebuilding its window from this far before `resumed_at`.
    is_loading: bool
    writable_end: int = 0  # It has pages of its own up to this position.
    new_checkpoints: dict[int, Rank] = field(default_factory=dict)  # These are not yet committed.
    ring: Ring | None = None  # The ring buffer that its last chunk used. See `rings.py`.
    awaits_drafter: bool = False  # Its drafter's state is being loaded.
    awaits_blend: bool = False  # CacheBlend is filling its pages.
    exact_end: int | None = None  # Its state past here is blended, and must never be cached.


class Sequence:
    """A prompt and the tokens generated after it.

    There are no prefill and decode phases: each step lets `computed` catch up with `length`.
    `boundaries` are the prompt's message boundaries, where checkpoints may be taken.
    """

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
        self.keys = TokenKeys(self._tokens, salt)
        self.salt = salt
        self.prompt_length = len(prompt)
        self.length = len(prompt)
        self.max_length = max_length
        self.scores_prompt = score_prompt
        self.priority = Priority.REQUEST
        self.conversation: int | None = None
        self.is_blending = False  # It uses CacheBlend, or is a part for it. See `blend/`.

        # Its progress.
        self.computed = 0
        self.furthest = 0  # The most that `computed` has been. A pre-emption does not lower it.
        self.logits_from = 0 if score_prompt else len(prompt) - 1  # It can resume no later.
        self.resume_limit = max_length  # Nor later than this, for a drafter's sake.
        self.allocation: Allocation | None = None
        self.load = LoadRequest()
        self.leader: tuple[Sequence, int] | None = None  # It waits for that one to get there.
        self.awaits_mask = False  # Its grammar has yet to say which tokens may come next.
        self.arrived_s = 0.0
        self.waiting_since_s = 0.0
        self.report: Report | None = None
        self.draft_counts: Counter[str] = Counter()

        # What the prefix cache needs to place its checkpoints, and to evict.
        self.boundaries = boundaries or {}
        self.offers = prompt_offers(len(prompt), self.boundaries)
        # The end of its system prompt, and other boundaries that many prompts may share.
        self.shared_ends = {at for at, rank in self.boundaries.items() if rank == Rank.FORK}
        self.turn_start = turn_start(self.offers)  # The next prompt may differ from here on.
        self.turn: Turn  # It is set by `CacheManager.begin`.
        self.may_end_here = False  # Its last token may be the start of a stop string.
        self.stop_points: list[int] = []  # The positions at which that has been so.
        self.lacked_room = False  # It is background work that ended for lack of room.
        self.worth = math.inf  # It evicts only what the policy values less than this.

    @classmethod
    def background(cls, priority: Priority, ids: Ids, salt: str | None, boundaries: Offers) -> Self:
        """A sequence that generates nothing. Only an audit needs its last logits."""
        sequence = cls(ids, len(ids), salt, boundaries)
        sequence.priority = priority
        sequence.offers = dict(boundaries)
        sequence.shared_ends = set()
        sequence.logits_from = len(ids) - (priority is Priority.AUDIT)
        return sequence

    def for_drafter(self, extra_tokens: int) -> Self:
        """A sequence that shares this one's tokens and keys, for the drafter's own cache. Its page
        tables have room for some tokens past this one's end."""
        max_length = self.max_length + extra_tokens
        twin = type(self)(self.tokens[: self.prompt_length], max_length, self.salt)
        twin.logits_from = max_length
        twin._tokens = self._tokens
        twin.keys = self.keys
        twin.length = self.length
        twin.priority = self.priority
        twin.offers = dict(self.offers)
        twin.shared_ends = self.shared_ends
        twin.turn_start = self.turn_start
        return twin

    @property
    def tokens(self) -> Ids:
        return self._tokens[: self.length]

    @property
    def latest_resume(self) -> int:
        return min(self.logits_from, self.resume_limit)

    @property
    def remaining(self) -> int:
        return self.length - self.computed

    @property
    def has_started(self) -> bool:
        """Whether a step has computed any of this request, even if it has since been pre-empted."""
        return self.furthest > 0

    @property
    def is_decoding(self) -> bool:
        return self.length - self.computed == 1 and self.length > self.prompt_length

    @property
    def is_blocked(self) -> bool:
        """Whether it has been admitted, but waits for a load, a blend or its grammar."""
        allocation = self.allocation
        return allocation is not None and (
            allocation.is_loading
            or allocation.awaits_drafter
            or allocation.awaits_blend
            or self.awaits_mask
        )

    @property
    def runnable(self) -> int:
        """The most tokens that the next step may compute."""
        if self.allocation is None or self.is_blocked:
            return 0
        end = self.allocation.resumed_at if self.allocation.replay_tokens else self.length
        return end - self.computed

    @property
    def is_following(self) -> bool:
        """Whether its leader has yet to compute the prefix that they share."""
        if not self.leader:
            return False
        leader, position = self.leader
        return bool(leader.allocation) and leader.computed < position

    def slice(self, start: int, end: int) -> Ids:
        return self._tokens[start:end]

    def append(self, token_id: int) -> None:
        self._tokens[self.length] = token_id
        self.length += 1
