"""Checkpoints, and the places where one can be taken."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from warmturn.cache.store import Span
from warmturn.cache.tree import Node
from warmturn.cache.turn import Turn

SPACING_TOKENS = 512


class Rank(IntEnum):
    """Why a later request might resume at a position, most valuable first."""

    END = 1  # of the reply, or where the request was stopped
    LAST_MESSAGE = 2  # its end, before the generation prompt
    REGENERATE = 3  # the prompt but for its last token
    FORK = 4  # the end of the system prompt, or a place where prompts were seen to part
    MESSAGE = 5  # any other message boundary
    SPACING = 6


Offers = Mapping[int, Rank]
"""Positions where a checkpoint could be taken."""


def add_offer(offers: dict[int, Rank], position: int, rank: Rank) -> None:
    """Offers a checkpoint at a position. If there is an offer already, the better rank stays."""
    offers[position] = min(rank, offers.get(position, rank))


def prompt_offers(length: int, boundaries: Offers) -> dict[int, Rank]:
    """The offers of a prompt: its message boundaries, its last token but one, and its end."""
    offers = dict(boundaries)
    add_offer(offers, length - 1, Rank.REGENERATE)
    add_offer(offers, length, Rank.MESSAGE)
    return offers


def turn_start(offers: Offers) -> int:
    """The position from which the next prompt is likely to differ from this one."""
    return min(at for at, rank in offers.items() if rank <= Rank.REGENERATE)


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The recurrent state and the window tail at the end of a node.

    Without either it is a mark of no size, which still says that the KV before it is worth keeping.
    """

    node: Node
    rank: Rank
    recurrent: Span | None
    resumes: int = 0

    @property
    def position(self) -> int:
        return self.node.end

    @property
    def turn(self) -> Turn:
        assert self.node.turn
        return self.node.turn
