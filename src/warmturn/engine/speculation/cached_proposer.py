"""What the proposers of draft models and of heads have in common."""

from collections.abc import Collection, Iterable

from warmturn.cache.ending import Ending
from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Sequence
from warmturn.engine.speculation.draft_cache import DraftCache
from warmturn.engine.speculation.proposer import Outlook, Proposer


class CachedProposer(Proposer):
    """A proposer that has state, which its `DraftCache` keeps in step with the model's."""

    def __init__(self, cache: DraftCache):
        self._cache = cache

    def outlook(self, sequence: Sequence, most: int) -> Outlook:
        return Outlook(most if self._cache.can_draft(sequence) else 0)

    def attach(self, admitted: Iterable[Sequence], now_s: float) -> None:
        self._cache.attach(admitted, now_s)

    def rereads(self, batch: Batch) -> Batch:
        return self._cache.rereads(batch)

    def follow(self, batch: Batch, can_wait: Collection[Sequence]) -> None:
        self._cache.follow(batch, can_wait)

    def remove(self, sequence: Sequence, ending: Ending | None, now_s: float) -> None:
        self._cache.end(sequence, ending, now_s, offloads=True)
