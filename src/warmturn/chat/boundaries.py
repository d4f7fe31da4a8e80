"""The token positions at which another prompt with the same first messages would depart.

Templates are opaque, so this renders probes: with a mark for each content, a rendering shows the
markup between the contents.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix

from warmturn.cache.checkpoint import Rank, add_offer
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import SYSTEM_ROLES, Message
from warmturn.request import Extent

Render = Callable[[Sequence[Message], bool], str]  # with or without the generation prompt

MARK = "\ue000{}\ue001"  # private-use characters
_MARKS = re.compile(MARK.format("([0-9]{1,9})"))


@dataclass
class Rendered:
    """A rendered prompt, in which message boundaries are being marked."""

    messages: Sequence[Message]
    contents: Sequence[str]  # of each, as the text would have it
    text: str
    ids: list[int]
    ends: list[int]  # of each token, in the text
    boundaries: dict[int, Rank] = field(default_factory=dict)
    extents: list[Extent] = field(default_factory=list)
    generation_tokens: int = 0

    def position(self, offset: int) -> int:
        """How many tokens lie wholly before that offset in the text."""
        return bisect_right(self.ends, offset)

    def offer(self, position: int, rank: Rank) -> None:
        add_offer(self.boundaries, position, rank)


def markup_before(messages: Sequence[Message], render: Render) -> dict[int, str]:
    """The template's markup before each message whose content it shows, by the message's index."""
    marked = [  # text beside calls would change their markup
        each if each.calls and not each.content.strip() else replace(each, content=MARK.format(i))
        for i, each in enumerate(messages)
    ]
    pieces = _MARKS.split(render(marked, False))
    pairs = zip(map(int, pieces[1::2]), pieces[:-1:2], strict=True)
    return {index: markup for index, markup in pairs if index < len(messages)}


def find_boundaries(
    prompt: Rendered, markups: dict[int, str], render: Render, tokenizer: Tokenizer
) -> None:
    """Marks where each message begins in `prompt`. `render` need not list the tools."""
    question = [Message("user", "?")]
    asked = render(question, True)
    text = prompt.text
    generation = asked[len(commonprefix([asked, render(question, False)])) :]
    _between_messages(prompt, markups, tokenizer.encode(generation, False))
    if generation and text.endswith(generation):
        start = prompt.position(len(text) - len(generation))
        prompt.generation_tokens = len(prompt.ids) - start
        prompt.offer(start, Rank.LAST_MESSAGE)
        prompt.offer(start + 1, Rank.MESSAGE)
        # Where the template will rewrite this turn, the next prompt departs there and not at the
        # end of the reply.
        later = [Message("assistant", "."), *question]
        rewritten = len(asked) - len(commonprefix([asked, render(question + later, False)]))
        if rewritten:
            prompt.offer(prompt.position(len(text) - rewritten), Rank.END)


def _between_messages(prompt: Rendered, markups: dict[int, str], generation: list[int]) -> None:
    messages = prompt.messages
    ids = prompt.ids
    header = generation[:-1]
    after_system = next((i for i, m in enumerate(messages) if m.role not in SYSTEM_ROLES), 0)
    cursor = 0
    unplaced = 0
    for index, markup in markups.items():
        found = prompt.text.find(markup, cursor)
        if found < 0:
            continue
        cursor = found + len(markup)
        first = prompt.position(found)
        content = prompt.position(cursor)
        prompt.offer(content, Rank.FORK if index == after_system > 0 else Rank.MESSAGE)
        if prompt.text.startswith(body := prompt.contents[index], cursor):
            cursor += len(body)

        # The markup also holds any messages before this one that are only calls.
        openers = [at for at in range(first, content) if [ids[at]] == generation[:1]]
        starts = dict(zip(range(index, unplaced - 1, -1), reversed(openers), strict=False))
        for each, start in reversed(starts.items()):
            if each:
                # Another role departs after the opening token, and a regenerate where the
                # generation prompt does.
                prompt.offer(start + 1, Rank.MESSAGE)
                shared = commonprefix([header, ids[start : start + len(header)]])
                prompt.offer(start + len(shared), Rank.MESSAGE)
            if each < index:
                prompt.extents.append(Extent(messages[each].origin, start, range(0)))
        own = range(content, prompt.position(cursor) + 1)
        prompt.extents.append(Extent(messages[index].origin, starts.get(index, content), own))
        unplaced = index + 1
