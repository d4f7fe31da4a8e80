"""Compares a prompt with an earlier one of its conversation, and says what changed."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Self

from warmturn.cache.report import Divergence, Report
from warmturn.cache.tree import Ids, common_prefix
from warmturn.dialogue import SYSTEM_ROLES, Dialogue, Message
from warmturn.observe.turn import Change
from warmturn.request import Output, Prompt

# Two prompts can share a few more tokens by chance, such as the first digits of a timestamp.
CHANCE_TOKENS = 16
_EXCERPT_TOKENS = 12  # on each side
_WORD_WITH_DIGITS = re.compile(r"(?<![a-zA-Z-])[a-zA-Z-]*+\d[a-zA-Z\d-]*")  # a time or an id


@dataclass
class Outline:
    """Digests of a prompt's parts. They only explain, so a collision can do no harm."""

    digests: list[int]  # of its messages
    roles: list[int]
    spoken: set[int]  # the digests of all but system messages
    tools: list[int]
    options: int
    settled: int  # its tokens before the generation prompt
    system_characters: int
    system_wording: int  # the digest of its system messages without their times and ids
    is_opening: bool  # no message in it is a reply
    replies: set[int] = field(default_factory=set)  # the digests that its reply may come back with
    knows_reply: bool = False  # a router does not see the reply's text

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        dialogue = prompt.dialogue or Dialogue(())
        messages = dialogue.messages
        digests = list(map(_digest, dialogue.messages))
        system = "\n".join(each.content for each in messages if each.role in SYSTEM_ROLES)
        return cls(
            digests,
            [hash(message.role) for message in messages],
            {d for d, m in zip(digests, messages, strict=True) if m.role not in SYSTEM_ROLES},
            [hash(json.dumps(tool)) for tool in dialogue.listed_tools],
            hash(repr(sorted(dialogue.variables.items()))),
            len(prompt.token_ids) - prompt.generation_tokens,
            len(system),
            hash(_WORD_WITH_DIGITS.sub("", system)),
            bool(messages) and all(message.role != "assistant" for message in messages),
        )

    def add_reply(self, reply: Output) -> None:
        self.knows_reply = bool(reply.text)
        for reasoning in (reply.reasoning, ""):
            self.replies.add(
                _digest(Message("assistant", reply.text, reasoning, tuple(reply.calls)))
            )

    def shares(self, earlier: "Outline") -> int:
        return len(self.spoken & earlier.spoken) + bool(
            self.spoken & earlier.replies - earlier.spoken
        )

    def extends(self, earlier: "Outline") -> bool:
        """Whether it has all the earlier prompt's messages, and then more."""
        count = len(earlier.digests)
        return 0 < count < len(self.digests) and self.digests[:count] == earlier.digests

    def follows(self, earlier: "Outline") -> bool:
        """Whether it extends the earlier prompt with that prompt's reply, unchanged."""
        if not self.extends(earlier):
            return False
        return not earlier.knows_reply or self.digests[len(earlier.digests)] in earlier.replies

    @property
    def size(self) -> int:
        return len(self.digests) + len(self.tools)

    def resembles(self, earlier: "Outline") -> bool:
        """Whether they share half the messages of the shorter.

        Anyone may begin with "Hi". So a first turn must also have the same system prompt, but for
        its times and ids, and a later turn that shares only one message must have a system prompt
        of about the same length."""
        shared = self.shares(earlier)
        short, long = sorted((self.system_characters, earlier.system_characters))
        if self.is_opening:
            alike = self.system_wording == earlier.system_wording
        else:
            alike = shared > 1 or long <= 1.25 * short + 64
        return alike and 2 * shared >= min(len(self.spoken), len(earlier.spoken))


@dataclass(frozen=True)
class Comparison:
    """How a prompt differs from an earlier one of its conversation."""

    goes_on: bool = False  # it is the earlier one's next turn, so that one's state has served
    at: Divergence | None = None
    change: Change | None = None
    history_end: int = 0  # up to here it says again what was said before
    unseen_end: int = 0  # up to here it is history, of which no earlier turn is known

    @classmethod
    def without_earlier_turn(cls, prompt: Prompt) -> Self:
        """For a prompt whose conversation is not known, as after a restart."""
        messages = prompt.dialogue.messages if prompt.dialogue else ()
        reply = next((each for each in reversed(messages) if each.role == "assistant"), None)
        if not (reply and prompt.extents):
            return cls()
        return cls(unseen_end=_start_of(prompt, reply))

    def attribute(self, report: Report, length: int) -> Report:
        """Moves the tokens that repeat earlier history from the cause `new` to `diverged`."""
        if not (self.at and (tokens := self.repeated(report, length))):
            return report
        # If the hit runs well past the change, the change did not end it.
        if report.cached_tokens > self.at.token + CHANCE_TOKENS:
            return report
        at = replace(self.at, token=max(self.at.token, report.cached_tokens))
        causes = {"diverged": tokens, "new": report.computed["new"] - tokens}
        return replace(report, computed=report.computed | causes, diverged_at=at)

    def with_excerpts(self, was: Ids, now: Ids, decode: Callable[[Ids], str]) -> Self:
        if not (self.at and self.change):
            return self
        around = slice(max(0, self.at.token - _EXCERPT_TOKENS), self.at.token + _EXCERPT_TOKENS)
        excerpts = decode(was[around]), decode(now[around])
        return replace(self, change=replace(self.change, excerpts=excerpts))

    def repeated(self, report: Report, length: int) -> int:
        """The `new` tokens that say again what an earlier turn said."""
        return _new_before(self.history_end, report, length)

    def unseen(self, report: Report | None, length: int) -> int:
        """The `new` tokens that are history, of which no earlier turn is known."""
        return _new_before(self.unseen_end, report, length) if report else 0


def compare(
    old: Outline, old_ids: Ids, awaits_tool: bool, new: Outline, prompt: Prompt, ids: Ids
) -> Comparison:
    """Compares a prompt with an earlier one. `old_ids` is the earlier prompt with its reply."""
    token = common_prefix(old_ids, ids)
    departs = token < min(old.settled, new.settled)
    if prompt.dialogue is None or not old.digests:
        if departs:
            return Comparison(False, Divergence(token, None), Change(kind="prompt"), len(old_ids))
        return Comparison(goes_on=len(ids) > old.settled)

    messages = prompt.dialogue.messages
    same = len(commonprefix([old.digests, new.digests]))
    edited = same < min(len(old.digests), len(messages))
    # After a call, anything but its result may be a sub-agent, and the parent is yet to come.
    after = [message.role for message in messages[same + 1 : same + 2]]
    goes_on = same == len(old.digests) and bool(after) and (after == ["tool"] or not awaits_tool)
    if not departs:
        rewritten = goes_on and token < len(old_ids) - 1
        end = min(len(old_ids), _start_of(prompt, messages[same + 1])) if rewritten else 0
        return Comparison(goes_on, history_end=end)

    known = _known(old, new)
    # Agents ask for a title under the same name, with the user's message and without tools.
    replied = any(messages[index].role == "assistant" for index in known)
    unrelated = edited and not replied and bool(old.tools) != bool(new.tools)
    forks = edited and old.roles[same] != new.roles[same] and max(known, default=-1) < same
    removed = edited and (
        new.digests[same] in old.digests[same + 1 :]
        or (messages[same].role == "assistant" and old.roles[same] != new.roles[same])
    )
    if unrelated or (forks and known and not removed):
        return Comparison()
    last = max([*known, same if edited else 0])
    last += [message.role for message in messages[last + 1 : last + 2]] == ["assistant"]
    if not known:
        last = max(last, len(old.digests) - 1)
    end = _start_of(prompt, messages[last + 1]) if last + 1 < len(messages) else len(ids)
    message, change = _change(old, new, prompt, token, messages[same] if edited else None)
    if removed and change.kind == "message":
        change = Change(kind="removal", role=None if old.digests[same] in old.spoken else "system")
    elif change.kind == "message" and old.digests[same] in new.digests[same + 1 :]:
        change = replace(change, is_added=True)
    return Comparison(goes_on, Divergence(token, message), change, end)


def _new_before(end: int, report: Report, length: int) -> int:
    new = report.computed.get("new", 0)
    return min(new, max(0, end - (length - new)))


def _known(old: Outline, new: Outline) -> list[int]:
    """The indices of messages that were there before. One said again counts as new."""
    left = Counter(digest for digest in old.digests if digest in old.spoken) + Counter(old.replies)
    known = []
    for index, digest in enumerate(new.digests):
        if left[digest]:
            left[digest] -= 1
            known.append(index)
    return known


def _change(
    old: Outline, new: Outline, prompt: Prompt, token: int, edited: Message | None
) -> tuple[int, Change]:
    assert prompt.dialogue
    extents = prompt.extents
    here = max(0, bisect_right(extents, token, key=lambda extent: extent.start) - 1)
    origin = extents[here].origin if extents else 0
    if edited:
        there = max(0, bisect_right(extents, edited.origin, key=lambda each: each.origin) - 1)
        inside = bool(extents) and token in extents[there].content
        # It can show first in the markup that ends the message before.
        alone = (old.tools, old.options) == (new.tools, new.options) and here >= there - 1
        if inside or alone:
            return edited.origin, Change(kind="message", role=edited.role)
    if old.tools != new.tools:
        reordered = sorted(old.tools) == sorted(new.tools)
        return origin, Change(kind="tool_order" if reordered else "tools")
    role = next((m.role for m in prompt.dialogue.messages if m.origin == origin), None)
    return origin, Change(kind="template" if old.options == new.options else "options", role=role)


def _start_of(prompt: Prompt, message: Message) -> int:
    starts = (extent.start for extent in prompt.extents if extent.origin >= message.origin)
    return next(starts, len(prompt.token_ids))


def _digest(message: Message) -> int:
    calls = json.dumps([[call.name, call.arguments] for call in message.calls], default=repr)
    return hash((message.role, message.content, message.reasoning, calls))
