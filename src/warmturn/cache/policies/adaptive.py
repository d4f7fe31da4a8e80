"""The default: take every checkpoint while there is room, and give up the lower ranks first."""

from collections import OrderedDict

from warmturn.cache.checkpoint import Checkpoint, Rank

# How fast each rank ages. In strict order of rank, a pool full of the ends of abandoned
# conversations would never again take another rank, so an end that is this many times older
# goes first. The ranks that are left out go before all of these.
_AGEING = {Rank.END: 1, Rank.LAST_MESSAGE: 8, Rank.REGENERATE: 16, Rank.FORK: 16}


class Adaptive:
    def __init__(self) -> None:
        self._turns = 0  # the measure of age
        self._queues: dict[Rank, OrderedDict[Checkpoint, int]] = {r: OrderedDict() for r in Rank}

    def wants(self, position_tokens: int, rank: Rank) -> bool:
        return True

    def add(self, checkpoint: Checkpoint) -> None:
        self._turns += checkpoint.rank is Rank.END and not checkpoint.resumes
        self._queues[checkpoint.rank][checkpoint] = self._turns

    def remove(self, checkpoint: Checkpoint) -> None:
        del self._queues[checkpoint.rank][checkpoint]

    def supersede(self, checkpoint: Checkpoint) -> None:
        if checkpoint.rank < Rank.FORK:
            self.remove(checkpoint)
            # Where one request has resumed, its parent or its sibling may.
            checkpoint.rank = Rank.FORK if checkpoint.resumes else Rank.MESSAGE
            self.add(checkpoint)

    def victim(self, rank: Rank) -> Checkpoint | None:
        oldest = [next(iter(queue.items())) for queue in self._queues.values() if queue]
        weights = {c: _weight(c.rank, self._turns - turn) for c, turn in oldest}
        victim = max(weights, key=weights.__getitem__, default=None)
        return victim if victim and weights[victim] >= _weight(rank, 0) else None


def _weight(rank: Rank, age: int) -> tuple[float, Rank]:
    """The heaviest goes first."""
    return (age + 1) * _AGEING.get(rank, float("inf")), rank
