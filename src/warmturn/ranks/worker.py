"""The process of each rank but the first: `python -m warmturn.ranks.worker RANK FD FD FD`.

It has three private socket pairs to rank 0. Its main thread takes commands from the first, and a
second thread moves pages to and from the tiers on another. A third reports its progress, and ends
the process as soon as rank 0 has gone.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from warmturn.errors import SetupError

if TYPE_CHECKING:
    from warmturn.ranks.rank import Rank, Setup

REPORT_S = 0.2


class Channels(NamedTuple):
    """One end of each of a worker's socket pairs."""

    commands: Connection
    transfers: Connection
    reports: Connection


class Progress(NamedTuple):
    """How many of each a rank has begun, or for transfers finished."""

    commands: int = 0
    collectives: int = 0
    transfers: int = 0


class Worker:
    """Imports the rest of warmturn only once it is reporting, since that takes seconds."""

    def __init__(self, number: int, channels: Channels):
        self._number = number
        self._channels = channels
        self._rank: Rank | None = None
        self._error: str | None = None
        self._begun_commands = 0
        self._done_commands = 0
        self._done_transfers = 0
        self._has_done_command = threading.Condition()

    def run(self) -> None:
        logging.disable(logging.WARNING)  # Rank 0 has logged the same.
        threading.Thread(target=self._report, daemon=True).start()
        with self._reporting_errors():
            setup: Setup = self._channels.commands.recv()
            rank = self._load(setup)
            threading.Thread(target=self._serve_transfers, args=(setup, rank), daemon=True).start()
            self._serve_commands(rank)

    def _load(self, setup: "Setup") -> "Rank":
        from warmturn.kernels.memory import release_free_heap
        from warmturn.ranks.rank import Rank

        setup.use_device(self._number)
        backend = setup.backend(setup.device_name, setup.threads)
        source, blocks, capacity = self._channels.commands.recv()
        self._rank = Rank(self._number, backend, setup.read_sharding(source), blocks)
        self._rank.load(capacity)
        release_free_heap()
        self._channels.transfers.send(backend.numerics_id)
        return self._rank

    def _serve_commands(self, rank: "Rank") -> None:
        while True:
            name, arguments = self._channels.commands.recv()
            self._begun_commands += 1
            result = getattr(rank, name)(*arguments)
            if name == "submit":
                result()
            with self._has_done_command:
                self._done_commands += 1
                self._has_done_command.notify()

    def _serve_transfers(self, setup: "Setup", rank: "Rank") -> None:
        with self._reporting_errors():
            setup.use_device(self._number)
            while True:
                name, pages, after_commands = self._channels.transfers.recv()
                with self._has_done_command:
                    while self._done_commands < after_commands:
                        self._has_done_command.wait()
                self._channels.transfers.send(getattr(rank, name)(pages, rank.blocks.fence()))
                self._done_transfers += 1

    def _report(self) -> None:
        reports = self._channels.reports
        with suppress(OSError):
            while not self._error:
                collectives = self._rank.collectives.counts["collectives"] if self._rank else 0
                reports.send((self._begun_commands, collectives, self._done_transfers))
                time.sleep(REPORT_S)
            reports.send(self._error)
        os._exit(1)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """After an error, the thread waits for `_report` or rank 0 to end the process. A collective
        that fails is not reported, so that rank 0 names only the rank that caused it."""
        try:
            yield
        except EOFError:
            os._exit(0)
        except SetupError as error:
            self._error = str(error)
        except Exception as error:
            from warmturn.ranks.collectives import CollectiveError

            if not isinstance(error, CollectiveError | ConnectionError):
                logging.exception("Rank %d has failed", self._number)
                self._error = repr(error)
        threading.Event().wait()


if __name__ == "__main__":
    number, *descriptors = map(int, sys.argv[1:])
    Worker(number, Channels(*map(Connection, descriptors))).run()
