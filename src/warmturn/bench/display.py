"""A run as a person sees it: progress on standard error, and a table at the end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from warmturn.bench.load import LoadGenerator
from warmturn.bench.summary import Percentiles, Summary

_ERRORS_SHOWN = 10
_BASES = {
    "token_ids": "exact, from the server's token ids",
    "tokenizer": "an estimate: exact prompts, and replies tokenised again from their text",
    "lengths": "an estimate, from message and prompt lengths",
}


@contextmanager
def progress(total: int) -> Iterator[Callable[[LoadGenerator], None]]:
    """A bar on a terminal. A log gets a line for each tenth of the turns."""
    console = Console(stderr=True, highlight=False)
    columns = (BarColumn(), "{task.description}", TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("Sending a trial request", total=total)

    def on_turn(load: LoadGenerator) -> None:
        failed = load.errors.total()
        done = len(load.completed) + failed
        text = f"{done} of {total} turns, {failed} failed"
        bar.update(task, completed=done, description=text)
        if not console.is_terminal and 10 * done // total != 10 * (done - 1) // total:
            console.print(text)

    if console.is_terminal:
        with bar:
            yield on_turn
    else:
        yield on_turn


def show(summary: Summary) -> None:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in _rows(summary):
        table.add_row(name, Text(value))  # as Text, since a server's words are not markup
    Console().print(table)


def _rows(s: Summary) -> Iterator[tuple[str, str]]:
    yield "Model", str(s.model)
    yield "Turns", f"{s.turns:,} done, {s.failed_turns:,} failed, {s.unsent_turns:,} not sent"
    yield "Turns per second", f"{s.turns_per_s:.2f}, over {s.duration_s:.1f} s"
    yield "Hit rate", _figure(s.hit_rate, "{:.1%} of all prompt tokens were reused")
    of_ideal = "{:.1%} of what an infinite cache would have reused, after first turns"
    yield "Cross-turn hit rate", _figure(s.cross_turn_hit_rate, of_ideal)
    yield "Prompt tokens", _figure(s.prompt_tokens)
    over = f", {s.prefill_over_ideal:.3f} times the ideal" if s.prefill_over_ideal else ""
    yield "Prefill tokens", _figure(s.prefill_tokens) + over
    if s.computed:
        yield "  by cause", ", ".join(f"{cause} {count:,}" for cause, count in s.computed.items())
    if s.idle_prefill_tokens is not None:
        yield "  and in idle time", _figure(s.idle_prefill_tokens)
    basis = f" ({_BASES[s.ideal_basis]})" if s.ideal_basis else ""
    yield "Ideal prefill tokens", _figure(s.ideal_prefill_tokens) + basis
    yield "Time to first token", _times(s.ttft_s)
    yield "  after the first turn", _times(s.later_ttft_s)
    if s.turns and s.cached_tokens is None:
        yield "Note", "The server does not report cached tokens."
    if s.started_warm:
        yield "Note", "The cache held some of these prompts already. Empty it for a fair figure."
    errors = list(s.errors.items())
    for message, count in errors[:_ERRORS_SHOWN]:
        yield f"Failed, {count:,}", message
    if rest := sum(count for _, count in errors[_ERRORS_SHOWN:]):
        yield f"Failed, {rest:,}", "with other messages, which --json lists"


def _figure(value: float | None, form: str = "{:,}") -> str:
    return "unknown" if value is None else form.format(value)


def _times(waits: Percentiles | None) -> str:
    return ", ".join(f"{p} {s * 1000:,.0f} ms" for p, s in waits.items()) if waits else "unknown"
