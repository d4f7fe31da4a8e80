"""Guesses that a sequence goes on as it did the last time that it ended like this."""

import numpy as np

from warmturn.cache.tree import Ids
from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.proposer import Outlook, Proposer


class NgramProposer(Proposer):
    """Prompt lookup, with matches of between `shortest` and `longest` tokens."""

    def __init__(self, shortest: int, longest: int):
        self._shortest = shortest
        self._longest = longest

    def outlook(self, sequence: Sequence, most: int) -> Outlook:
        guess, match_length = look_up(sequence.tokens, self._shortest, self._longest, most)
        return Outlook(len(guess), match_length, guess.tolist())


def look_up(tokens: Ids, least: int, most: int, count: int) -> tuple[Ids, int]:
    """What followed the latest of the longest matches, and that match's length."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while len(ends) and length < min(most, len(tokens)):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends = longer
        length += 1
    if not len(ends) or length < least:
        return tokens[:0], 0
    # If fewer than `count` tokens follow the match, the sequence is repeating them, so they repeat.
    return np.resize(tokens[ends[-1] + 1 :][:count], count), length
