"""Recognises which conversation a prompt belongs to, by its name or else by its messages."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from warmturn.cache.tree import Ids, common_prefix
from warmturn.observe.comparison import CHANCE_TOKENS, Comparison, Outline, compare
from warmturn.observe.faults import explaining
from warmturn.request import Output, Prompt, Request

REMEMBERED_IDS = 1 << 24
_TIP_COST_IDS = 1024  # a tip's own memory, and that of one message in it
_MESSAGE_COST_IDS = 32
_ID_BYTES = 4
_TIPS_FOR_A_KEY = 8
_CHANCE_MESSAGES = 2  # Strangers can share a greeting and the reply to it.

_Key = tuple[str | None, str | None, int | None]  # a salt, a name, and a message's digest


@dataclass(eq=False)
class Conversation:
    """The identity that all the turns of one conversation share."""

    number: int
    salt: str | None
    name: str | None
    shared_tokens: int | None = None  # others may resume up to here; known after its first turn


@dataclass(eq=False)
class Tip:
    """The latest turn on one branch of a conversation. It holds no text."""

    conversation: Conversation
    outline: Outline
    lines: list[Ids]  # the prompt with its reply, then any predictions of the next prompt
    awaits_tool: bool = False
    is_blended: bool = False  # it used CacheBlend, so its prompt was not cached
    cost_ids: int = field(default=0, init=False)


class Conversations:
    """The latest turns of recent conversations, within a bound on their memory."""

    def __init__(self, remembered_ids: int = REMEMBERED_IDS):
        self._room_ids = remembered_ids
        self._numbers = count(1)
        self._tips: OrderedDict[Tip, None] = OrderedDict()  # oldest first
        self._index: dict[_Key, list[Tip]] = {}

    def begin(self, request: Request, ids: Ids) -> tuple[Tip, Tip | None, Comparison]:
        """The request's tip, the one that it is most like, and how the two compare."""
        salt = request.cache_salt
        name = request.conversation
        prompt = request.prompt
        # After a fault it passes for a prompt without messages, or for a new conversation.
        outline = Outline.of(Prompt(prompt.token_ids))
        earlier = None
        comparison = Comparison()
        with explaining():
            outline = Outline.of(prompt)
            if like := self._most_like(salt, name, outline, ids):
                old_ids = like.lines[0]
                comparison = compare(like.outline, old_ids, like.awaits_tool, outline, prompt, ids)
                if name is None:
                    comparison = _without_a_name(comparison, like.outline, outline)
                earlier = like
            else:
                comparison = Comparison.without_earlier_turn(prompt)
        if earlier and comparison.goes_on:
            self._forget(earlier)
        may_be_first = name is None and outline.is_opening
        if earlier and (not may_be_first or outline.extends(earlier.outline)):
            known = earlier.conversation
        else:  # Many conversations begin alike.
            known = Conversation(next(self._numbers), salt, name)
        tip = Tip(known, outline, [ids])
        if name is not None or outline.spoken:
            self._tips[tip] = None
            self._file(tip)
            self.update(tip, tip.lines)
        return tip, earlier, comparison

    def end(self, tip: Tip, ids: Ids, reply: Output) -> None:
        tip.awaits_tool = bool(reply.calls)
        with explaining():
            tip.outline.add_reply(reply)
        if tip in self._tips:
            self._file(tip)
        self.update(tip, [ids])

    def update(self, tip: Tip, lines: list[Ids]) -> None:
        tip.lines = lines
        if tip in self._tips:
            cost = sum(map(len, lines)) + _TIP_COST_IDS + _MESSAGE_COST_IDS * tip.outline.size
            names = tip.conversation.salt, tip.conversation.name
            cost += sum(map(sys.getsizeof, names)) // _ID_BYTES
            self._room_ids = self._room_ids + tip.cost_ids - cost
            tip.cost_ids = cost
            while self._room_ids < 0:
                self._forget(next(iter(self._tips)))

    def named(self, salt: str | None, name: str) -> list[Tip]:
        """The latest branches of the conversation with that name, oldest first."""
        return list(self._index.get((salt, name, None), ()))

    def clear(self) -> None:
        for tip in list(self._tips):
            self._forget(tip)

    def _most_like(
        self, salt: str | None, name: str | None, outline: Outline, ids: Ids
    ) -> Tip | None:
        """The earlier turn with the longest common prefix. Among those within `CHANCE_TOKENS` of
        the longest, the one that shares the most messages wins, and of those one that this prompt
        follows."""
        keys = [(salt, name, digest) for digest in (None, *outline.spoken)]
        candidates = {tip: None for key in keys for tip in self._index.get(key, ())}
        if name is None:
            candidates = {tip: None for tip in candidates if outline.resembles(tip.outline)}
        shared = {tip: common_prefix(ids, tip.lines[0]) for tip in reversed(candidates)}
        least = max(shared.values(), default=0) - CHANCE_TOKENS
        close = [tip for tip in shared if shared[tip] >= least]

        def likeness(tip: Tip) -> tuple[int, bool, int]:
            follows = outline.follows(tip.outline)
            unseen_reply = follows and not tip.outline.knows_reply
            return outline.shares(tip.outline) + unseen_reply, follows, shared[tip]

        return max(close, key=likeness, default=None)

    def _file(self, tip: Tip) -> None:
        for key in _keys(tip):
            if tip not in (tips := self._index.get(key, [])):
                self._index[key] = [*tips[1 - _TIPS_FOR_A_KEY :], tip]

    def _forget(self, tip: Tip) -> None:
        del self._tips[tip]
        self._room_ids += tip.cost_ids
        for key in _keys(tip):
            if others := [each for each in self._index.pop(key, ()) if each is not tip]:
                self._index[key] = others


def _without_a_name(comparison: Comparison, old: Outline, new: Outline) -> Comparison:
    """Allows for the earlier turn being someone else's, if little ties the two together."""
    if new.shares(old) > _CHANCE_MESSAGES:
        return comparison
    return replace(
        comparison,
        goes_on=comparison.goes_on and new.follows(old),  # or else the earlier one may continue
        change=comparison.change and replace(comparison.change, is_guess=True),
    )


def _keys(tip: Tip) -> Iterator[_Key]:
    """The keys to index a tip by. A later turn keeps its first messages, or else its last."""
    salt = tip.conversation.salt
    name = tip.conversation.name
    outline = tip.outline
    spoken = [digest for digest in outline.digests if digest in outline.spoken]
    if name is not None:
        yield salt, name, None
    yield from ((salt, name, digest) for digest in {*spoken[:2], *spoken[-2:], *outline.replies})
