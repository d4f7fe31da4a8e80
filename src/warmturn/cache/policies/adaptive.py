"""The default: take every checkpoint while there is room, and give up the lower ranks first."""

from collections import OrderedDict

from warmturn.cache.checkpoint import Checkpoint, Rank


class Adaptive:
    def __init__(self) -> None:
        # The lowest rank first, and in each the least recently used.
        self._queues = {rank: OrderedDict[Checkpoint, None]() for rank in reversed(Rank)}

    def wants(self, position_tokens: int, rank: Rank) -> bool:
        return True

    def add(self, checkpoint: Checkpoint) -> None:
        self._queues[checkpoint.rank][checkpoint] = None

    def remove(self, checkpoint: Checkpoint) -> None:
        del self._queues[checkpoint.rank][checkpoint]

    def supersede(self, checkpoint: Checkpoint) -> None:
        if checkpoint.rank < Rank.FORK:
            self.remove(checkpoint)
            # If it was a sub-agent that resumed there, its parent will too.
            checkpoint.rank = Rank.FORK if checkpoint.resumes else Rank.MESSAGE
            self.add(checkpoint)

    def victim(self, rank: Rank) -> Checkpoint | None:
        queues = (queue for each, queue in self._queues.items() if each >= rank)
        return next((checkpoint for queue in queues for checkpoint in queue), None)
