"""Starts the workers' processes, talks to them, and finds out when a rank has died or hung.

The answer to any failure is to kill them all. That also ends whatever rank 0 was waiting for.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Any

from warmturn.errors import FirstRankHungError, RankError
from warmturn.ranks.collectives import CollectiveError
from warmturn.ranks.worker import REPORT_S, Channels, Progress

_LOADING_TIMEOUT_S = 600  # At the least, since an import or a slow disk can stall all its threads.
_DIAGNOSIS_S = 5


def start_process(number: int, channels: Channels) -> "subprocess.Popen[bytes]":
    """It is in a process group of its own, so that Ctrl-C leaves rank 0 time to stop."""
    descriptors = [each.fileno() for each in channels]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "warmturn.ranks.worker", *map(str, (number, *descriptors))],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        process_group=0,
    )


@dataclass
class _Process:
    """One worker, as rank 0 sees it. Its times count checks, so a pause of rank 0 adds nothing."""

    number: int
    handle: "subprocess.Popen[bytes]"
    channels: Channels
    progress: Progress = field(default_factory=Progress)
    silent_s: float = 0.0
    behind_s: float = 0.0  # That it has lagged rank 0 without any progress.
    error: str | None = None

    def check(self, expected: Progress) -> None:
        is_behind = any(own < wanted for own, wanted in zip(self.progress, expected, strict=True))
        self.behind_s = self.behind_s + REPORT_S if is_behind else 0.0
        self.silent_s += REPORT_S
        with suppress(EOFError, OSError):
            while self.channels.reports.poll():
                report = self.channels.reports.recv()
                self.silent_s = 0.0
                if isinstance(report, str):
                    self.error = report
                elif report != self.progress:
                    self.progress = Progress(*report)
                    self.behind_s = 0.0


class Workers:
    """The processes of ranks 1 and up. `failure` gets a `RankError` when one dies or hangs."""

    def __init__(self, size: int, timeout_s: float, count_collectives: Callable[[], int]):
        self.failure = Future[RankError]()
        self.sent_commands = 0
        self._timeout_s = timeout_s
        self._count_collectives = count_collectives
        self._is_loading = True
        self._own_error: str | None = None
        self._own_collectives = 0
        self._own_behind_s = 0.0
        self._asked_transfers = 0
        self._transfer_lock = threading.Lock()
        self._is_closed = threading.Event()
        self._processes = [_start(number) for number in range(1, size)]
        self._watcher = threading.Thread(target=self._watch, name="ranks", daemon=True)
        self._watcher.start()

    @property
    def pids(self) -> list[int]:
        return [each.handle.pid for each in self._processes]

    def send(self, message: object) -> None:
        """Sends the same message to all. Only the engine's thread may call it."""
        self.sent_commands += not self._is_loading
        data = pickle.dumps(message)
        with self.naming_failures():
            for each in self._processes:
                each.channels.commands.send_bytes(data)

    def wait_until_loaded(self) -> list[str]:
        """Returns the `numerics_id` of each. Call it once rank 0 has loaded its own share."""
        with self.naming_failures():
            for each in self._processes:
                if not each.channels.transfers.poll(self._limit_s):
                    raise RankError(self._describe_hang(each.number))
            numerics_ids = self._receive()
        self._is_loading = False
        return numerics_ids

    def transfer(self, name: str, pages: list[Any], after_commands: int) -> list[Any]:
        """Has each call `read_pages` or `write_pages` on its own entry of `pages`, once it has done
        so many commands. Any thread may call it."""
        with self._transfer_lock, self.naming_failures():
            self._asked_transfers += 1
            try:
                for each, own in zip(self._processes, pages, strict=True):
                    each.channels.transfers.send((name, own, after_commands))
                return self._receive()
            except MemoryError as error:  # The next transfer would take the pages left unread.
                self._own_error = repr(error)
                self._kill()
                raise

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Turns the error of a socket or a collective into one that names the rank at fault.

        It also raises that after a block that had none, since an aborted NCCL leaves wrong values.
        """
        try:
            yield
        except (OSError, EOFError, CollectiveError) as error:
            if self._is_closed.is_set() or not wait([self.failure], _DIAGNOSIS_S).done:
                raise RankError(f"the ranks have lost touch: {error!r}") from error
        if self.failure.done():
            raise RankError(*self.failure.result().args)

    def close(self) -> None:
        self._is_closed.set()
        self._watcher.join()
        self._kill()
        for each in self._processes:
            for channel in each.channels:
                channel.close()

    @property
    def _limit_s(self) -> float:
        return max(self._timeout_s, _LOADING_TIMEOUT_S if self._is_loading else 0)

    def _receive(self) -> list[Any]:
        return [each.channels.transfers.recv() for each in self._processes]

    def _watch(self) -> None:
        while not self._is_closed.wait(REPORT_S):
            expected = Progress(
                self.sent_commands, self._count_collectives(), self._asked_transfers
            )
            if failure := self._find_failure(expected):
                self._kill()
                self.failure.set_result(failure)
                return

    def _find_failure(self, expected: Progress) -> RankError | None:
        for each in self._processes:
            status = each.handle.poll()  # This comes first, so that its last report is read.
            each.check(expected)
            if self._own_error:
                return RankError(f"rank 0 failed: {self._own_error}")
            if each.error:
                return RankError(f"rank {each.number} failed: {each.error}")
            if status is not None:
                return RankError(f"rank {each.number} has died, {_describe_exit(status)}")
        if self._has_rank_0_hung(expected.collectives):
            return FirstRankHungError(self._describe_hang(0))
        # A rank that waits for a hung one lags too, but it still reports, and it has got further.
        silent = [each for each in self._processes if each.silent_s >= self._limit_s]
        behind = [each for each in self._processes if each.behind_s >= self._limit_s]
        hung = silent or sorted(behind, key=lambda each: each.progress)
        return RankError(self._describe_hang(hung[0].number)) if hung else None

    def _has_rank_0_hung(self, collectives: int) -> bool:
        """Whether all the others have waited for it in one collective for too long."""
        is_behind = all(each.progress.collectives > collectives for each in self._processes)
        is_stalled = is_behind and collectives == self._own_collectives
        self._own_behind_s = self._own_behind_s + REPORT_S if is_stalled else 0.0
        self._own_collectives = collectives
        return self._own_behind_s >= self._limit_s

    def _describe_hang(self, number: int) -> str:
        return (
            f"rank {number} has hung: it made no progress for {self._limit_s:g} s "
            "(--distributed-timeout-seconds)"
        )

    def _kill(self) -> None:
        for each in self._processes:
            each.handle.kill()
        for each in self._processes:
            with suppress(subprocess.TimeoutExpired):  # A driver can hold on to a process.
                each.handle.wait(_DIAGNOSIS_S)


def _start(number: int) -> _Process:
    ours, theirs = (Channels(*ends) for ends in zip(Pipe(), Pipe(), Pipe(), strict=True))
    handle = start_process(number, theirs)
    for each in theirs:
        each.close()
    return _Process(number, handle, ours)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"with the exit status {status}"
    advice = ", which is also how a lack of memory ends it" if status == -signal.SIGKILL else ""
    return f"of signal {-status} ({signal.strsignal(-status)}){advice}"
