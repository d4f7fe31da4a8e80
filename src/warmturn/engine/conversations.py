"""Follows conversations from turn to turn, to tell the cache which state will be needed again."""

import math
from dataclasses import dataclass
from itertools import product
from weakref import WeakKeyDictionary

from warmturn.cache.checkpoint import Rank
from warmturn.cache.forecast import latest_s
from warmturn.cache.keys import TokenKeys
from warmturn.cache.tree import Ids, common_prefix
from warmturn.chat.tokenizer import Tokenizer
from warmturn.engine.retention import Retention
from warmturn.observe.comparison import Comparison
from warmturn.observe.conversations import Conversations, Tip
from warmturn.observe.faults import explaining
from warmturn.request import Hint, Output, Request

LONGEST_PAUSE_S = 600  # A conversation that will be away for longer gives up its place.


@dataclass(frozen=True)
class Arrival:
    """A request's place in its conversation. A `Tip` is the latest turn of one branch."""

    tip: Tip  # This request's own.
    earlier: Tip | None  # The turn that it is most like.
    comparison: Comparison


class ConversationTracker:
    """Retires state that a conversation has left behind, and protects state that a hint asks for.

    There is one `Retention` for the model, and one for any drafter. With `excerpts_from`, an
    explanation includes the text around a change.
    """

    def __init__(self, retentions: list[Retention], excerpts_from: Tokenizer | None):
        self._retentions = retentions
        self._tokenizer = excerpts_from
        self._conversations = Conversations()
        self._protected_until_s: WeakKeyDictionary[Tip, float] = WeakKeyDictionary()

    def begin(self, request: Request, ids: Ids, now_s: float) -> Arrival:
        """Finds the request's conversation, and what has changed since its last turn."""
        for retention in self._retentions:
            retention.expire(now_s)
        tip, earlier, comparison = self._conversations.begin(request, ids)
        if earlier and comparison.goes_on:  # What it has not come back with is of no more use.
            for retention in self._retentions:
                retention.unprotect(earlier)
                for history in earlier.lines:
                    keys = TokenKeys(history, request.cache_salt)
                    retention.retire(keys, common_prefix(history, ids), now_s)
        if (tokenizer := self._tokenizer) and earlier:
            with explaining():
                comparison = comparison.with_excerpts(
                    earlier.lines[0], ids, lambda each: tokenizer.decode(each.tolist())
                )
        return Arrival(tip, earlier, comparison)

    def end(self, tip: Tip, request: Request, history: Ids, reply: Output) -> None:
        """Notes the end of a turn. `history` is its prompt followed by its reply."""
        self._conversations.end(tip, history, reply)
        report = reply.report
        if tip.conversation.shared_tokens is None and report:
            forks = [at for at, rank in request.prompt.boundaries.items() if rank == Rank.FORK]
            found = len(request.prompt.token_ids) - report.computed.get("new", 0)
            tip.conversation.shared_tokens = max([found, *forks])

    def add_prediction(self, tip: Tip, ids: Ids) -> None:
        """Notes that idle prefill has computed those tokens for the conversation's next turn."""
        self._conversations.update(tip, [*tip.lines, ids])
        if tip in self._protected_until_s:
            self._protect(tip)

    def supersede(self, tip: Tip, after: int, now_s: float) -> None:
        """The template will rewrite the last turn past that position, so the device can drop it."""
        keys = TokenKeys(tip.lines[0], tip.conversation.salt)
        for retention in self._retentions:
            retention.retire(keys, after, now_s, every_tier=False)

    def named(self, salt: str | None, name: str) -> list[Tip]:
        return self._conversations.named(salt, name)

    def apply_hint(self, tip: Tip, hint: Hint, now_s: float) -> None:
        """Protects the conversation's state if it will be back soon, and retires it if not."""
        histories = [TokenKeys(ids, tip.conversation.salt) for ids in tip.lines]
        is_finished = hint.return_in_s == math.inf
        if not is_finished:
            for retention, keys in product(self._retentions, histories):
                retention.expect(keys, hint.return_in_s, now_s)
        if hint.return_in_s <= LONGEST_PAUSE_S:
            self._protected_until_s[tip] = now_s + latest_s(hint.return_in_s)
            self._protect(tip)
            return
        self._protected_until_s.pop(tip, None)
        shared_tokens = tip.conversation.shared_tokens or 0
        for retention in self._retentions:
            retention.unprotect(tip)
            for keys in histories:
                retention.retire(keys, shared_tokens, now_s, every_tier=is_finished)

    def clear(self) -> None:
        self._conversations.clear()
        for retention in self._retentions:
            retention.expire(math.inf)

    def _protect(self, tip: Tip) -> None:
        salt = tip.conversation.salt
        after = tip.outline.settled - 1
        for retention in self._retentions:
            retention.protect(tip, tip.lines, salt, after, self._protected_until_s[tip])
