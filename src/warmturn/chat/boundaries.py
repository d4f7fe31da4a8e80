"""The token positions at which another prompt with the same first messages would depart.

Templates are opaque, so this renders probes: with a mark for each content, a rendering shows the
markup between the contents.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from warmturn.cache.checkpoint import Rank
from warmturn.chat.tokenizer import Tokenizer

Message = Mapping[str, Any]
Render = Callable[[Sequence[Message], bool], str]  # with or without the generation prompt

_MARK = "\ue000{}\ue001"  # private-use characters
_MARKS = re.compile(_MARK.format("([0-9]{1,9})"))
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Rendered:
    messages: Sequence[Message]
    text: str
    ids: list[int]
    ends: list[int]  # of each token, in the text

    def position(self, offset: int) -> int:
        """How many tokens lie wholly before that offset in the text."""
        return bisect_right(self.ends, offset)


def markup_before(messages: Sequence[Message], render: Render) -> dict[int, str]:
    """By index, for each message whose content the template shows."""
    marked = [{**message, "content": _MARK.format(i)} for i, message in enumerate(messages)]
    pieces = _MARKS.split(render(marked, False))
    pairs = zip(map(int, pieces[1::2]), pieces[:-1:2], strict=True)
    return {index: markup for index, markup in pairs if index < len(messages)}


def find_boundaries(
    prompt: Rendered, markups: dict[int, str], render: Render, tokenizer: Tokenizer
) -> Iterator[tuple[int, Rank]]:
    question = [{"role": "user", "content": "?"}]
    asked, text = render(question, True), prompt.text
    generation = asked[len(commonprefix([asked, render(question, False)])) :]
    yield from _between_messages(prompt, markups, tokenizer.encode(generation, False))
    if generation and text.endswith(generation):
        start = prompt.position(len(text) - len(generation))
        yield start, Rank.LAST_MESSAGE
        yield start + 1, Rank.MESSAGE
        # Where the template will rewrite this turn, the next prompt departs there and not at the
        # end of the reply.
        later = [{"role": "assistant", "content": "."}, *question]
        rewritten = len(asked) - len(commonprefix([asked, render(question + later, False)]))
        if rewritten:
            yield prompt.position(len(text) - rewritten), Rank.END


def _between_messages(
    prompt: Rendered, markups: dict[int, str], generation: list[int]
) -> Iterator[tuple[int, Rank]]:
    roles = [message["role"] for message in prompt.messages]
    after_system = next((i for i, role in enumerate(roles) if role not in _SYSTEM_ROLES), 0)
    cursor, ids = 0, prompt.ids
    for index, markup in markups.items():
        found = prompt.text.find(markup, cursor)
        if found < 0:
            continue
        cursor = found + len(markup)
        first, content = prompt.position(found), prompt.position(cursor)
        yield content, Rank.FORK if index == after_system > 0 else Rank.MESSAGE
        openers = [at for at in range(first, content) if [ids[at]] == generation[:1]]
        if openers and index:
            # Another role departs after the opening token, and a regenerate where the generation
            # prompt does.
            start, header = openers[-1], generation[:-1]
            yield start + 1, Rank.MESSAGE
            yield (
                start + len(commonprefix([header, ids[start : start + len(header)]])),
                Rank.MESSAGE,
            )
        if prompt.text.startswith(body := prompt.messages[index]["content"].strip(), cursor):
            cursor += len(body)
