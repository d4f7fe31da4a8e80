"""Mooncake: a request on each line, with no conversations. Hash ids are global."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from warmturn.workload.jsonfile import Record
from warmturn.workload.trace import Trace, TraceEntry
from warmturn.workload.traces.ids import HashNumbering
from warmturn.workload.traces.reader import (
    BlockSize,
    Milliseconds,
    ReaderOptions,
    Tokens,
    same_block_size,
    shaped,
)


class _MooncakeRequest(Struct):
    """A request, as the file has it."""

    timestamp: Milliseconds
    input_length: Tokens
    output_length: Tokens
    hash_ids: Any
    block_size: BlockSize = 512


def read(records: Iterable[Record], options: ReaderOptions) -> Trace:
    numbering = HashNumbering()
    block_size = None
    found: list[tuple[str, TraceEntry]] = []
    for record in records:
        with record.blamed():
            request = shaped(record.value, _MooncakeRequest)
            block_size = same_block_size(request.block_size, block_size)
            found.append((record.file, _entry(request, numbering)))
        options.progress(1)
    assert block_size
    found.sort(key=lambda each: (each[1].time_s, each[0]))
    return Trace("Mooncake", block_size, [entry for _, entry in found])


def _entry(request: _MooncakeRequest, numbering: HashNumbering) -> TraceEntry:
    ids = numbering.ids(request.hash_ids)
    tokens = request.input_length
    if abs(len(ids) * request.block_size - tokens) >= request.block_size:
        raise ValueError(
            f"{len(ids)} hash_ids of {request.block_size} tokens do not make an input_length of "
            f'{tokens}; if the blocks are of another size, give each line a "block_size"'
        )
    return TraceEntry(request.timestamp / 1000, ids, len(ids), tokens, request.output_length)
