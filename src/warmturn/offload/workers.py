"""Threads for what may block, and the way back to the engine's."""

import os
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

Task = Callable[[], object]

_NICENESS = 10
_CLOSE_S = 1.0


class Workers:
    """A pool of daemon threads, so that a store that hangs cannot keep the process from ending. A
    pool of one runs its tasks in order."""

    def __init__(self, name: str, count: int):
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run, name=f"warmturn {name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def lower_priority(self) -> None:
        """Lowers the priority of a pool of one, so that it runs when other threads leave a gap."""
        if sys.platform == "linux":  # elsewhere the whole process would
            self.submit(lambda: os.nice(_NICENESS))

    def close(self) -> None:
        """Ends the threads, and waits up to `_CLOSE_S` for them, since native code that returns
        while Python exits can crash the process."""
        for _ in self._threads:
            self._tasks.put(None)
        until_s = time.monotonic() + _CLOSE_S
        for thread in self._threads:
            thread.join(until_s - time.monotonic())

    def _run(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # it may hold records


class Mailbox:
    """Carries the workers' results to the engine's thread, where all bookkeeping is done."""

    def __init__(self) -> None:
        self._posted: SimpleQueue[Task] = SimpleQueue()
        self._has_delivered = False
        self.wake: Task = lambda: None

    def post(self, task: Task, wakes: bool = True) -> None:
        """Unless it `wakes` the engine, the task waits for the next poll."""
        self._posted.put(task)
        if wakes:
            self.wake()

    def deliver(self) -> bool:
        """Runs all that has been posted. Returns whether anything has run since the last call."""
        for _ in range(self._posted.qsize()):
            self.wait(0)
        has_delivered = self._has_delivered
        self._has_delivered = False
        return has_delivered

    def wait(self, timeout_s: float) -> None:
        """Runs the next task that is posted, if it comes in time."""
        try:
            task = self._posted.get(timeout=timeout_s)
        except Empty:
            return
        self._has_delivered = True
        task()
