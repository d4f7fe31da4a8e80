"""Reads a trace, whose format is told by its content."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from warmturn.errors import SetupError
from warmturn.workload import jsonfile
from warmturn.workload.jsonfile import Record
from warmturn.workload.recorded import ReadAs
from warmturn.workload.trace import Trace
from warmturn.workload.traces import files, log, messages, mooncake, weka
from warmturn.workload.traces.reader import ReaderOptions
from warmturn.workload.traces.timeline import lay_out
from warmturn.workload.transcript import is_transcript

__all__ = ["read_trace"]


class _TraceFormat(NamedTuple):
    """A format of trace: how it is recognised, and its reader."""

    name: str
    key: str  # a value is of the first format whose key it has
    read: Callable[[Iterable[Record], ReaderOptions], Trace]  # is given at least one record


_MESSAGES = _TraceFormat("a conversation or a request's body", "messages", messages.read)
_FORMATS = (
    _TraceFormat("a warmturn log", "warmturn_trace", log.read),
    _TraceFormat("WEKA or AgentX", "requests", weka.read),
    _TraceFormat("Mooncake", "hash_ids", mooncake.read),
    _MESSAGES,
)


def read_trace(
    path: Path | None,
    *,
    tokenizer: str | None = None,
    concurrency: int | None = None,
    seed: int = 0,
    read_as: ReadAs = "auto",
    progress: Callable[[int], None] = lambda requests: None,
) -> Trace:
    """Reads the trace at `path`, or with None makes the built-in workload.

    `progress` hears how many more requests were read.
    """
    if concurrency is not None and concurrency < 1:
        raise SetupError("--concurrency must be at least 1")
    options = ReaderOptions(tokenizer, seed, read_as, progress)
    if path is None:
        trace = messages.built_in(options)
    else:
        with jsonfile.in_memory(path):
            trace = _read(path, options)
    lanes = concurrency or trace.concurrency
    return lay_out(trace, lanes) if lanes else trace


def _read(path: Path, options: ReaderOptions) -> Trace:
    cut: list[str] = []
    records = jsonfile.limited(files.records(path, cut.append))
    if first := next(records, None):
        if not (found := _format(first.value)):
            known = ", ".join(f'"{each.key}" ({each.name})' for each in _FORMATS)
            raise SetupError(f"{first}: not a known trace; expected an object with one of {known}")
        trace = found.read(_all_of(found, chain([first], records)), options)
        if cut:
            others = f", as are {len(cut) - 1:,} more" if cut[1:] else ""
            note = f"{cut[0]} was cut short, and is passed over{others}."
            trace = replace(trace, notes=(note, *trace.notes))
        if trace.entries:
            return trace
    raise SetupError(f"{path} holds no requests")


def _format(value: Any) -> _TraceFormat | None:
    keys = value if isinstance(value, dict) else ()
    found = next((each for each in _FORMATS if each.key in keys), None)
    return found or (_MESSAGES if is_transcript(value) else None)


def _all_of(expected: _TraceFormat, records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        if (found := _format(record.value) or expected) is not expected:
            raise SetupError(
                f"{record}: this is {found.name}, but what came before is {expected.name}; "
                "one trace has one format"
            )
        yield record
