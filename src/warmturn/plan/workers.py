"""Runs each case in a fork, which shares the parsed trace and leaves nothing behind it."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from warmturn.errors import SetupError
from warmturn.plan.setup import Case
from warmturn.plan.simulator import Simulator
from warmturn.plan.totals import RunTotals

Advance = Callable[[int], None]  # hears how many more requests are done


def run_cases(
    simulator: Simulator, cases: Iterable[Case], jobs: int, advance: Advance
) -> dict[Case, RunTotals]:
    context = multiprocessing.get_context("fork")
    waiting = deque(cases)
    runs = {}
    working: dict[Connection, BaseProcess] = {}
    try:
        while waiting or working:
            while waiting and len(working) < jobs:
                reader, writer = context.Pipe(duplex=False)
                arguments = simulator, waiting.popleft(), writer, [reader, *working]
                (process := context.Process(target=_work, args=arguments)).start()
                working[reader] = process
                writer.close()
            ready = wait(working)
            for reader in [each for each in working if each in ready]:
                if isinstance(news := _receive(reader), RunTotals):
                    runs[news.case] = news
                    working.pop(reader).join()
                else:
                    advance(news)
    finally:
        for worker in working.values():
            worker.kill()
            worker.join()
    return runs


def _receive(reader: Connection) -> RunTotals | int:
    try:
        news: RunTotals | int | SetupError = reader.recv()
    except EOFError:
        raise SetupError("a replay ended early; if memory ran out, lower --jobs") from None
    if isinstance(news, SetupError):
        raise news
    return news


def _work(simulator: Simulator, case: Case, writer: Connection, readers: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it
    for reader in readers:  # so that the pipes break if the parent is killed
        reader.close()
    with suppress(BrokenPipeError):
        try:
            writer.send(simulator.run(case, writer.send))
        except SetupError as error:
            writer.send(error)
