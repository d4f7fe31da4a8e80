"""Prints a plan as tables for a terminal."""

from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmturn.plan import tables
from warmturn.plan.summary import PlanSummary
from warmturn.plan.tables import Columns

_GAP = 2
_POLICY_WIDTH = 24


def show(summary: PlanSummary) -> None:
    """Prints the plan. What a user wrote is printed as `Text`, so it is not read as markup."""
    console = Console(highlight=False)
    console.print(_pairs(tables.facts(summary).items()))
    for table in tables.tables(summary):
        console.print(Text(f"\n{table.title}", "bold"))
        for index, values in enumerate(_fitted(table, console.width)):
            console.line(int(index > 0))
            console.print(_table(table.keys, values))
    if targets := summary.targets:
        console.print(Text(f"\n{tables.question(targets[0])}", "bold"))
        console.print(_pairs((tables.printable(t.policy), tables.answer(t)) for t in targets))
    if fleets := summary.fleets:
        console.print(Text(f"\n{tables.fleet_question(fleets[0])}", "bold"))
        console.print(_pairs((tables.printable(f.policy), tables.fleet_answer(f)) for f in fleets))
    console.line()
    console.print(_pairs([("Hit rate", tables.HIT_RATE), *(("Note", n) for n in summary.notes)]))


def _pairs(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", overflow="fold", max_width=_POLICY_WIDTH)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _fitted(table: tables.RunTable, width: int) -> Iterator[Columns]:
    """Splits the columns into groups that fit the width, so that no figure is cut short."""
    values: Columns = {}
    for heading, cells in table.values.items():
        columns = table.keys | values | {heading: cells}
        if values and sum(_width(*each) + _GAP for each in columns.items()) - _GAP > width:
            yield values
            values = {}
        values[heading] = cells
    yield values


def _width(heading: str, cells: list[str]) -> int:
    return min(_POLICY_WIDTH, max(map(cell_len, [*heading.split(), *cells])))


def _table(keys: Columns, values: Columns) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading, cells in (keys | values).items():
        table.add_column(
            heading,
            justify="left" if heading == "Policy" else "right",
            overflow="fold",
            width=_width(heading, cells),
        )
    above: list[str] = []
    for row in zip(*keys.values(), *values.values(), strict=True):
        sizes = list(row[: len(keys) - 1])
        rest = row[len(keys) - 1 :]
        table.add_row(*map(Text, [""] * len(sizes) if sizes == above else sizes), *map(Text, rest))
        above = sizes
    return table
