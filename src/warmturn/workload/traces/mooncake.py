"""Mooncake: a request on each line, with no conversations. Hash ids are global."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from warmturn.workload.jsonfile import Record
from warmturn.workload.trace import Entry, Trace
from warmturn.workload.traces.ids import Numbering
from warmturn.workload.traces.reader import (
    BlockSize,
    Milliseconds,
    Options,
    Tokens,
    same_block_size,
    shaped,
)


class _Request(Struct):
    timestamp: Milliseconds
    input_length: Tokens
    output_length: Tokens
    hash_ids: Any
    block_size: BlockSize = 512


def read(records: Iterable[Record], options: Options) -> Trace:
    numbering, block_size = Numbering(), None
    found: list[tuple[str, Entry]] = []
    for record in records:
        with record.blamed():
            request = shaped(record.value, _Request)
            block_size = same_block_size(request.block_size, block_size)
            found.append((record.file, _entry(request, numbering)))
        options.progress(1)
    assert block_size
    found.sort(key=lambda each: (each[1].time_s, each[0]))
    return Trace("Mooncake", block_size, [entry for _, entry in found])


def _entry(request: _Request, numbering: Numbering) -> Entry:
    ids, tokens = numbering.ids(request.hash_ids), request.input_length
    if abs(len(ids) * request.block_size - tokens) >= request.block_size:
        raise ValueError(
            f"{len(ids)} hash_ids of {request.block_size} tokens do not make an input_length of "
            f'{tokens}; if the blocks are of another size, give each line a "block_size"'
        )
    return Entry(request.timestamp / 1000, ids, len(ids), tokens, request.output_length)
