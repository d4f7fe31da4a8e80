"""Shows how far a plan has got, on standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from warmturn.plan.tables import counted
from warmturn.plan.workers import Advance

log = logging.getLogger(__name__)

_REFRESH_S = 0.1
_LOG_EVERY_S = 5
_MANY_REQUESTS = 1000  # A stage with fewer is logged only if it turns out to be slow.


def progress(doing: str, total: int | None) -> AbstractContextManager[Advance]:
    """Shows one stage, of `total` requests if that is known. A terminal gets a bar, and anything
    else gets lines in the log."""
    console = Console(stderr=True)
    if sys.stderr.isatty() and not console.is_dumb_terminal:
        return _bar(console, doing, total)
    return _lines(doing, total)


@contextmanager
def _bar(console: Console, doing: str, total: int | None) -> Iterator[Advance]:
    """No thread draws the bar, since that would make a fork unsafe."""
    bar = Progress(
        *(doing, BarColumn(), "{task.description}", TimeElapsedColumn()),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)
    done = 0
    drawn_s = 0.0

    def advance(requests: int) -> None:
        nonlocal done, drawn_s
        done += requests
        bar.update(task, completed=done, description=_amount(done, total))
        if time.monotonic() > drawn_s + _REFRESH_S:
            bar.refresh()
            drawn_s = time.monotonic()

    with bar:
        yield advance


@contextmanager
def _lines(doing: str, total: int | None) -> Iterator[Advance]:
    started_s = time.monotonic()
    logged_s = started_s
    done = 0
    has_logged = False

    def note() -> None:
        nonlocal logged_s, has_logged
        logged_s = time.monotonic()
        has_logged = True
        log.info("%s: %s, after %.0f s", doing, _amount(done, total), logged_s - started_s)

    def advance(requests: int) -> None:
        nonlocal done
        done += requests
        if time.monotonic() >= logged_s + _LOG_EVERY_S and done != total:
            note()

    if total and total >= _MANY_REQUESTS:
        note()
    yield advance
    if has_logged:
        note()


def _amount(done: int, total: int | None) -> str:
    requests = counted(total or done, "request")
    return f"{100 * done // total}% of {requests}" if total else requests
