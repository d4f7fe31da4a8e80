"""Tells the cache what is known of each conversation: which state has served, and which will."""

import math
from dataclasses import dataclass
from itertools import product
from weakref import WeakKeyDictionary

from warmturn.cache.checkpoint import Rank
from warmturn.cache.forecast import latest_s
from warmturn.cache.keys import TokenKeys
from warmturn.cache.policies.hinted import Promise
from warmturn.cache.tree import Ids, common_prefix
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine.cache_manager import CacheManager
from warmturn.observe.comparison import Comparison
from warmturn.observe.conversations import Conversations, Tip
from warmturn.observe.faults import explaining
from warmturn.request import Hint, Output, Request

LONGEST_PAUSE_S = 600


@dataclass(frozen=True)
class Arrival:
    tip: Tip
    earlier: Tip | None
    comparison: Comparison


class ConversationTracker:
    def __init__(self, residencies: list[CacheManager], excerpts_from: Tokenizer | None):
        self._residencies, self._tokenizer = residencies, excerpts_from
        self._conversations = Conversations()
        self._until_s: WeakKeyDictionary[Tip, float] = WeakKeyDictionary()

    def begin(self, request: Request, ids: Ids, now_s: float) -> Arrival:
        self._expire(now_s)
        tip, earlier, comparison = self._conversations.begin(request, ids)
        if earlier and comparison.goes_on:  # what it has not come back with is of no more use
            self._withdraw(earlier)
            for residency, line in product(self._residencies, earlier.lines):
                residency.retire(
                    TokenKeys(line, request.cache_salt), common_prefix(line, ids), now_s
                )
        if (tokenizer := self._tokenizer) and earlier:
            with explaining():
                comparison = comparison.with_excerpts(
                    earlier.lines[0], ids, lambda each: tokenizer.decode(each.tolist())
                )
        return Arrival(tip, earlier, comparison)

    def end(self, tip: Tip, request: Request, line: Ids, reply: Output) -> None:
        self._conversations.end(tip, line, reply)
        report = reply.report
        if tip.conversation.shared_tokens is None and report:
            forks = [at for at, rank in request.prompt.boundaries.items() if rank == Rank.FORK]
            found = len(request.prompt.token_ids) - report.computed.get("new", 0)
            tip.conversation.shared_tokens = max([found, *forks])

    def foresee(self, tip: Tip, line: Ids) -> None:
        """The line has been computed for the conversation's next turn."""
        self._conversations.update(tip, [*tip.lines, line])
        if tip in self._until_s:
            self._promise(tip)

    def supersede(self, tip: Tip, after: int, now_s: float) -> None:
        """Its last turn will come back rewritten past that position, so the device can spare it."""
        line = TokenKeys(tip.lines[0], tip.conversation.salt)
        for residency in self._residencies:
            residency.retire(line, after, now_s, everywhere=False)

    def named(self, salt: str | None, name: str) -> list[Tip]:
        return self._conversations.named(salt, name)

    def hint(self, tip: Tip, hint: Hint, now_s: float) -> None:
        lines = [TokenKeys(ids, tip.conversation.salt) for ids in tip.lines]
        is_finished = hint.return_in_s == math.inf
        if not is_finished:
            for residency, line in product(self._residencies, lines):
                residency.expect(line, hint.return_in_s, now_s)
        if hint.return_in_s <= LONGEST_PAUSE_S:
            self._until_s[tip] = now_s + latest_s(hint.return_in_s)
            self._promise(tip)
            return
        self._until_s.pop(tip, None)
        self._withdraw(tip)
        after = tip.conversation.shared_tokens or 0
        for residency, line in product(self._residencies, lines):
            residency.retire(line, after, now_s, everywhere=is_finished)

    def clear(self) -> None:
        self._conversations.clear()
        self._expire(math.inf)

    def _promise(self, tip: Tip) -> None:
        salt, after = tip.conversation.salt, tip.outline.settled - 1
        for residency in self._residencies:
            cache, device = residency.cache, residency.device
            found = [c for line in tip.lines for c in cache.checkpoints(device, line, salt, after)]
            if ends := list(dict.fromkeys(c for c in found if c.rank <= Rank.LAST_MESSAGE)):
                size_bytes = residency.held_bytes(tip.lines, len(ends))
                residency.policy.promise(tip, Promise(ends, self._until_s[tip], size_bytes))

    def _withdraw(self, tip: Tip) -> None:
        for residency in self._residencies:
            residency.policy.withdraw(tip)

    def _expire(self, now_s: float) -> None:
        for residency in self._residencies:
            residency.policy.expire(now_s)
