"""Runs each case in a fork, which shares the parsed trace and leaves nothing behind it."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from warmturn.errors import SetupError
from warmturn.plan.replay import Replayer
from warmturn.plan.setup import Case
from warmturn.plan.tally import Run

Advance = Callable[[int], None]  # hears how many more requests are done


def run_cases(
    replayer: Replayer, cases: Iterable[Case], jobs: int, advance: Advance
) -> dict[Case, Run]:
    context, waiting, runs = multiprocessing.get_context("fork"), deque(cases), {}
    working: dict[Connection, BaseProcess] = {}
    try:
        while waiting or working:
            while waiting and len(working) < jobs:
                reader, writer = context.Pipe(duplex=False)
                arguments = replayer, waiting.popleft(), writer, [reader, *working]
                (process := context.Process(target=_work, args=arguments)).start()
                working[reader] = process
                writer.close()
            ready = wait(working)
            for reader in [each for each in working if each in ready]:
                if isinstance(news := _receive(reader), Run):
                    runs[news.case] = news
                    working.pop(reader).join()
                else:
                    advance(news)
    finally:
        for worker in working.values():
            worker.kill()
            worker.join()
    return runs


def _receive(reader: Connection) -> Run | int:
    try:
        news: Run | int | SetupError = reader.recv()
    except EOFError:
        raise SetupError("a replay ended early; if memory ran out, lower --jobs") from None
    if isinstance(news, SetupError):
        raise news
    return news


def _work(replayer: Replayer, case: Case, writer: Connection, readers: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it
    for reader in readers:  # so that the pipes break if the parent is killed
        reader.close()
    with suppress(BrokenPipeError):
        try:
            writer.send(replayer.run(case, writer.send))
        except SetupError as error:
            writer.send(error)
