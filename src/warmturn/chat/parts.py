"""Finds a dialogue's content parts among its prompt's tokens, for CacheBlend.

A part is cached by its tokens, so one that is missed or misplaced here costs only its reuse. The
prompt itself is never changed.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from warmturn.chat.tokenizer import Tokenizer
from warmturn.request import Blend, ContentPart

_LEAST_TOKENS = 16  # A shorter part is not worth a sequence of its own.
# The parts that lie within the last so many tokens are computed in place, or else that much of the
# last part. They are usually the question, which has to see everything before it.
_LAST_TOKENS = 64
# A part's first and last words may merge with the text around them, or be tokenised in another way
# after a space. So they are computed in place too.
_EDGE_WORD = re.compile(r"\S{1,16}")


def find_parts(share: float, contents: Iterable[str], text: str, tokenizer: Tokenizer) -> Blend:
    """`contents` are the parts in order, escaped as they are in the rendered `text`."""
    ids, ends = tokenizer.encode_prompt(text)
    # A model sends spare attention to its first token, which should not be one of the part's own.
    opener = [each for each in ids[:1] if each in tokenizer.special_ids]
    offsets = list(_offsets(contents, text))
    parts = []
    for start, stop in offsets:
        first = _EDGE_WORD.match(text, start, stop)
        last = _EDGE_WORD.match(text[start:stop][::-1])
        if first and last:
            positions = range(
                bisect_right(ends, first.end()), bisect_right(ends, stop - last.end())
            )
            if len(positions) >= _LEAST_TOKENS:
                lead = (*opener, *tokenizer.encode_prompt(first[0])[0])
                parts.append(ContentPart(positions, lead))
    tail = bisect_right(ends, offsets[-1][1]) - _LAST_TOKENS if offsets else 0
    starts = (bisect_right(ends, start) for start, _ in offsets)
    return Blend(share, tuple(parts), next((at for at in starts if at >= tail), tail))


def _offsets(contents: Iterable[str], text: str) -> Iterator[tuple[int, int]]:
    """Where each part is in the text. A template may trim a part, write it as JSON or drop it."""
    cursor = 0
    for content in filter(None, map(str.strip, contents)):
        for form in (content, json.dumps(content, ensure_ascii=False)[1:-1]):
            if (start := text.find(form, cursor)) >= 0:
                cursor = start + len(form)
                yield start, cursor
                break
