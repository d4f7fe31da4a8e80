"""Compares a prompt with an earlier one of its conversation, and says what changed."""

import json
from bisect import bisect_right
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Self

from warmturn.cache.report import Divergence, Report
from warmturn.cache.tree import Ids, common_prefix
from warmturn.dialogue import SYSTEM_ROLES, Dialogue, Message
from warmturn.observe.turn import Change
from warmturn.request import Prompt


@dataclass(frozen=True)
class Outline:
    """Digests of a prompt's parts. They only explain, so a collision can do no harm."""

    digests: list[int]  # of its messages
    roles: list[int]
    spoken: set[int]  # the digests of all but system messages
    tools: list[int]
    options: int
    settled: int  # its tokens before the generation prompt

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        dialogue = prompt.dialogue or Dialogue(())
        messages, digests = dialogue.messages, list(map(_digest, dialogue.messages))
        return cls(
            digests,
            [hash(message.role) for message in messages],
            {d for d, m in zip(digests, messages, strict=True) if m.role not in SYSTEM_ROLES},
            [hash(json.dumps(tool)) for tool in dialogue.listed_tools],
            hash(repr(sorted(dialogue.variables.items()))),
            len(prompt.token_ids) - prompt.generation_tokens,
        )

    @property
    def size(self) -> int:
        return len(self.digests) + len(self.tools)

    def resembles(self, other: "Outline") -> bool:
        """Whether they share half the messages of the shorter."""
        return 2 * len(self.spoken & other.spoken) >= min(len(self.spoken), len(other.spoken))


@dataclass(frozen=True)
class Comparison:
    goes_on: bool = False  # it is the earlier one's next turn, so that one's state has served
    at: Divergence | None = None
    change: Change | None = None
    history_end: int = 0  # up to here it says again what was said before

    def attribute(self, report: Report, length: int) -> Report:
        """History that looks new to the cache has diverged."""
        if not (self.at and (tokens := self.repeated(report, length))):
            return report
        causes = {"diverged": tokens, "new": report.computed["new"] - tokens}
        return replace(report, computed=report.computed | causes, diverged_at=self.at)

    def repeated(self, report: Report, length: int) -> int:
        new = report.computed.get("new", 0)
        return min(new, max(0, self.history_end - (length - new)))


def compare(
    old: Outline, line: Ids, awaits_tool: bool, new: Outline, prompt: Prompt, ids: Ids
) -> Comparison:
    """`line` is the earlier prompt with its reply."""
    token = common_prefix(line, ids)
    departs = token < min(old.settled, new.settled)
    if prompt.dialogue is None or not old.digests:
        if departs:
            return Comparison(False, Divergence(token, None), Change(kind="prompt"), len(line))
        return Comparison(goes_on=len(ids) > old.settled)

    messages = prompt.dialogue.messages
    same = len(commonprefix([old.digests, new.digests]))
    edited = same < min(len(old.digests), len(messages))
    # After a call, anything but its result may be a sub-agent, and the parent is yet to come.
    after = [message.role for message in messages[same + 1 : same + 2]]
    goes_on = same == len(old.digests) and bool(after) and (after == ["tool"] or not awaits_tool)
    if not departs:
        rewritten = goes_on and token < len(line) - 1
        end = min(len(line), _start_of(prompt, messages[same + 1])) if rewritten else 0
        return Comparison(goes_on, history_end=end)

    known = [index for index, digest in enumerate(new.digests) if digest in old.spoken]
    # Agents ask for a title under the same name, with the user's message and without tools.
    replied = any(messages[index].role == "assistant" for index in known)
    unrelated = edited and not replied and bool(old.tools) != bool(new.tools)
    forks = edited and old.roles[same] != new.roles[same] and max(known, default=-1) < same
    if unrelated or (forks and known):
        return Comparison()
    last = max([*known, same if edited else 0])
    last += [message.role for message in messages[last + 1 : last + 2]] == ["assistant"]
    if not known:
        last = max(last, len(old.digests) - 1)
    end = _start_of(prompt, messages[last + 1]) if last + 1 < len(messages) else len(ids)
    message, change = _change(old, new, prompt, token, messages[same] if edited else None)
    return Comparison(goes_on, Divergence(token, message), change, end)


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
