"""Logs the progress of long prefills."""

import logging
from collections.abc import Callable

from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Sequence

log = logging.getLogger(__name__)

INTERVAL_S = 5.0


class ProgressLog:
    """Writes a line every few seconds for each request that is still being prefilled."""

    def __init__(self, clock: Callable[[], float]):
        self._clock = clock
        # The time and position of each sequence's last line.
        self._last: dict[Sequence, tuple[float, int]] = {}

    def note(self, batch: Batch, started_s: float) -> None:
        for sequence, chunk in batch:
            if sequence.computed < sequence.length:
                since_s, since = self._last.setdefault(sequence, (started_s, chunk.position))
                now_s = self._clock()
                done = sequence.computed
                if now_s - since_s >= INTERVAL_S:
                    speed = (done - since) / (now_s - since_s)
                    log.info(
                        f"Prefill: {done:,} of {sequence.length:,} tokens, {speed:,.0f} tokens/s"
                    )
                    self._last[sequence] = now_s, done

    def remove(self, sequence: Sequence) -> None:
        self._last.pop(sequence, None)
