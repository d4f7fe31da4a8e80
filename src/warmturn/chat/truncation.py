"""Drops the oldest messages of a dialogue that is too long for the context."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise, takewhile

from warmturn.chat.template import ChatTemplate
from warmturn.dialogue import SYSTEM_ROLES, Dialogue, Message
from warmturn.errors import ContextFullError
from warmturn.request import Prompt

_STEP_CHARACTERS_PER_TOKEN = 1  # of the context, which makes a step about a quarter of it
_HEADER_CHARACTERS = 16


def render_truncated(template: ChatTemplate, dialogue: Dialogue, max_tokens: int) -> Prompt:
    """The system prompt, the user's last message and the last reply with its results are kept.

    Each cut costs the whole cached history. So cuts are far apart, and measured from the start of
    the dialogue: the next turns are cut at the same place, and hit.
    """
    messages = dialogue.messages
    head = len(list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages)))
    last_user = max((i for i, each in enumerate(messages) if each.role == "user"), default=head)
    cuts = _cuts(messages, head, max(1, max_tokens * _STEP_CHARACTERS_PER_TOKEN))

    @cache
    def render(cut: int) -> Prompt:
        task = messages[last_user : last_user + 1] if last_user < cut else ()
        return template.render(replace(dialogue, messages=messages[:head] + task + messages[cut:]))

    def fits(cut: int) -> bool:
        try:
            return len(render(cut).token_ids) <= max_tokens
        except ContextFullError:
            return False

    first_to_fit = 0 if fits(cuts[0]) else bisect_left(cuts, True, 1, key=fits)
    return render(cuts[min(first_to_fit, len(cuts) - 1)])


def _cuts(messages: tuple[Message, ...], head: int, step_characters: int) -> list[int]:
    """Where what is kept may begin: never between a call and its result."""
    offsets = [0, *accumulate(map(_characters, messages))]
    places = [i for i in range(head + 1, len(messages)) if messages[i].role != "tool"]
    spaced = [
        place
        for before, place in pairwise([head, *places])
        if offsets[place] // step_characters > offsets[before] // step_characters
    ]
    return sorted({head, *spaced, *places[-1:]})


def _characters(message: Message) -> int:
    arguments = sum(len(call.arguments_text) for call in message.calls)
    return _HEADER_CHARACTERS + len(message.content) + arguments
