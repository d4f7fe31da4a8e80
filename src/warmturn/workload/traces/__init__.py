"""Reads a trace, whose format is told by its content."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from warmturn.errors import SetupError
from warmturn.workload.trace import Trace
from warmturn.workload.traces import files, log, messages, mooncake, weka
from warmturn.workload.traces.reader import Options, Record
from warmturn.workload.traces.timeline import lay_out

__all__ = ["read_trace"]


class _Format(NamedTuple):
    name: str
    key: str  # a value is of the first format whose key it has
    read: Callable[[Iterable[Record], Options], Trace]  # is given at least one record
    concurrency: int | None = None  # by default, if it records no times


_FORMATS = (
    _Format("a warmturn log", "warmturn_trace", log.read),
    _Format("WEKA or AgentX", "requests", weka.read),
    _Format("Mooncake", "hash_ids", mooncake.read),
    _Format("OpenAI messages", "messages", messages.read, messages.CONCURRENCY),
)


def read_trace(
    path: Path | None,
    *,
    tokenizer: str | None = None,
    concurrency: int | None = None,
    seed: int = 0,
    progress: Callable[[int], None] = lambda requests: None,
) -> Trace:
    """With no path, the built-in workload. `progress` hears how many more requests were read."""
    if concurrency is not None and concurrency < 1:
        raise SetupError("--concurrency must be at least 1")
    options = Options(tokenizer, seed, progress)
    default: int | None
    if path is None:
        trace, default = messages.built_in(options), messages.CONCURRENCY
    else:
        trace, default = _read(path, options)
    lanes = concurrency or default
    return lay_out(trace, lanes) if lanes else trace


def _read(path: Path, options: Options) -> tuple[Trace, int | None]:
    records = (each for record in files.records(path) for each in _items(record))
    if first := next(records, None):
        if not (found := _format(first.value)):
            known = ", ".join(f'"{each.key}" ({each.name})' for each in _FORMATS)
            raise SetupError(f"{first}: not a known trace; expected an object with one of {known}")
        trace = found.read(_all_of(found, chain([first], records)), options)
        if trace.entries:
            return trace, found.concurrency
    raise SetupError(f"{path} holds no requests")


def _items(record: Record) -> Iterator[Record]:
    """One JSON array may stand for the lines of a file."""
    if isinstance(record.value, list) and (not record.value or any(map(_format, record.value))):
        for number, item in enumerate(record.value, 1):
            yield Record(record.file, f"item {number} of the array on {record.place}", item)
    else:
        yield record


def _format(value: Any) -> _Format | None:
    keys = value if isinstance(value, dict) else ["messages"] if isinstance(value, list) else []
    return next((each for each in _FORMATS if each.key in keys), None)


def _all_of(expected: _Format, records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        if (found := _format(record.value) or expected) is not expected:
            raise SetupError(
                f"{record}: this is {found.name}, but what came before is {expected.name}; "
                "one trace has one format"
            )
        yield record
