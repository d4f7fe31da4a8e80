"""What the engine asks of anything that drafts tokens."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from warmturn.cache.ending import Ending
from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Sequence

Drafts = dict[Sequence, list[int]]


class Outlook(NamedTuple):
    """What a proposer can say about a sequence's next draft before spending time on it."""

    longest: int  # It can draft this many tokens.
    grade: int = 0  # Acceptance rates are learned for each grade, such as the length of a match.
    guess: list[int] | None = None  # The draft itself, if that costs nothing.


class Proposer:
    """Drafts tokens for sequences that decode. One without state overrides only `outlook`."""

    drafts_at_once = False  # A draft takes it the same time whatever its length.
    chooses_length = False  # It is asked for its longest draft or for none, and may make less.

    def outlook(self, sequence: Sequence, most: int) -> Outlook:
        return Outlook(most)

    def propose(self, lengths: dict[Sequence, int], token_cost: float) -> Drafts:
        """Makes the drafts that `outlook` did not. It is given every sequence that is about to
        decode, with the length that is wanted, which may be 0. `token_cost` is the time that one
        more drafted token takes, as a share of a plain token's."""
        return {}

    def attach(self, admitted: Iterable[Sequence], now_s: float) -> None:
        """Hears which sequences are admitted, before each step is scheduled."""

    def rereads(self, batch: Batch) -> Batch:
        """Chunks without outputs that the model must also run in this step, for `follow`."""
        return []

    def follow(self, batch: Batch, can_wait: Collection[Sequence]) -> None:
        """Hears what the model has just computed. It may catch up with `can_wait` later."""

    def remove(self, sequence: Sequence, ending: Ending | None, now_s: float) -> None:
        """Hears that a sequence has ended."""
