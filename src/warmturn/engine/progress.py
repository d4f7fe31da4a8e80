"""Logs the progress of what takes long: the steps of start-up, and prefills."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmturn.engine.scheduler import Batch
from warmturn.engine.sequence import Sequence

log = logging.getLogger(__name__)

INTERVAL_S = 3.0


@contextmanager
def logging_progress(
    task: str,
    share_done: Callable[[], float] | None = None,
    other_task: Callable[[], str | None] = lambda: None,
) -> Iterator[None]:
    """Writes a line every few seconds, for as long as the block runs. While `other_task` gives a
    name, the line has that instead."""
    has_ended = threading.Event()
    began_s = time.monotonic()

    def report() -> None:
        while not has_ended.wait(INTERVAL_S):
            other = other_task()
            done = f"{min(share_done(), 1):.0%} after " if share_done and not other else ""
            log.info("%s: %s%.0f s", other or task, done, time.monotonic() - began_s)

    thread = threading.Thread(target=report, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


class ProgressLog:
    """Writes a line every few seconds for each request that is still being prefilled."""

    def __init__(self, clock: Callable[[], float], request_id: Callable[[Sequence], str]):
        self._clock = clock
        self._request_id = request_id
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
                        f"Prefill: {done:,} of {sequence.length:,} tokens, {speed:,.0f} tokens/s%s",
                        f", id={name}" if (name := self._request_id(sequence)) else "",
                    )
                    self._last[sequence] = now_s, done

    def remove(self, sequence: Sequence) -> None:
        self._last.pop(sequence, None)
