"""The parts of pages in which sparse attention keeps its entries, as `ops.Part` lays them out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels import ops
from warmturn.kernels.gpu.buffers import Rows, read, row_count
from warmturn.kernels.gpu.context import LaunchContext, lower_op
from warmturn.kernels.gpu.device import Launch
from warmturn.kernels.gpu.kv import PAGE, quantise
from warmturn.kernels.gpu.metadata import FULL_TABLE, REPLAYS, WINDOW_TABLE, StepMetadata, header_of
from warmturn.kernels.gpu.weights import from_e4m3
from warmturn.kernels.step import PAGE_TOKENS

_TILE_CELLS = 1024
_MOST_RUN = 16  # A run must fit in a tile of entries, which has at least this many columns.


class PartKv(NamedTuple):
    """A `Part` as a kernel's argument. Sizes count the pool's elements."""

    pool: Tensor  # Codes are int8, even those of FP8.
    page_blocks: int
    offset_bytes: int  # It is always a multiple of 16, so one compiled kernel serves every layer.
    table: tl.constexpr  # The field of a chunk's header that points to the page table.
    value_bytes: tl.constexpr
    block_size: tl.constexpr
    entry_width: tl.constexpr
    width: tl.constexpr
    rate: tl.constexpr
    window: tl.constexpr
    first: tl.constexpr
    run: tl.constexpr  # Values are read so many at a time, all from one slice and one block.
    is_fp8: tl.constexpr


def part_kv(part: ops.Part | None, context: LaunchContext) -> PartKv | None:
    if part is None:
        return None
    kv_format = context.kv_format
    pool = context.pool.view(torch.int8) if kv_format.is_quantised else context.pool
    # A page has 32 tokens, so the sizes of parts and of blocks are all multiples of 32 bytes.
    run = math.gcd(part.width, PAGE_TOKENS // pool.itemsize, _MOST_RUN)
    sizes = (pool.itemsize, pool.shape[1], part.entry_width, part.width, part.rate, part.window)
    return PartKv(
        pool,
        context.bucket.window_blocks if part.window else context.bucket.full_blocks,
        part.offset,
        WINDOW_TABLE if part.window else FULL_TABLE,
        *map(tl.constexpr, (*sizes, part.first, run, kv_format.dtype == "fp8")),
    )


@triton.jit
def _places(
    part: PartKv, table: tl.tensor, positions: tl.tensor, within: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Where in the pool the elements `within` the part are, for the pages of those positions."""
    in_page = part.offset_bytes // part.value_bytes + within
    page = table + positions // PAGE * part.page_blocks
    blocks = tl.load(page + in_page // part.block_size, mask, other=0)
    return blocks.to(tl.int64) * part.block_size + in_page % part.block_size


@triton.jit
def _scales(part: PartKv, table: tl.tensor, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Pointers to the scales of those positions' slices."""
    places = _places(part, table, positions, PAGE * part.width + positions % PAGE * 2, mask)
    return (part.pool + places).to(tl.pointer_type(tl.bfloat16))


@lower_op.register
def _store(op: ops.Store, context: LaunchContext) -> Iterator[Launch]:
    columns = triton.next_power_of_2(op.part.width)
    rows = max(1, _TILE_CELLS // columns)
    arguments = {
        "x": context.rows(op.x),
        "part": part_kv(op.part, context),
        "step": context.step,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    yield Launch(store_slices, (triton.cdiv(context.bucket.rows, rows),), arguments)


@triton.jit
def store_slices(
    x: Rows, part: PartKv, step: StepMetadata, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_row = rows < row_count(x)
    positions = tl.load(step.positions + rows, is_row, other=0)
    headers = header_of(step, tl.load(step.chunks + rows, is_row, other=0))
    if part.table == FULL_TABLE:
        is_row &= tl.load(headers + REPLAYS) == 0
    table = step.data + tl.load(headers + part.table)
    mask = is_row & (columns < part.width)
    in_entry = (positions + 1) % part.rate * part.width + columns
    values = read(x, rows, in_entry, mask & (in_entry < part.entry_width))
    if part.value_bytes == 1:
        values, scales = quantise(values, part.is_fp8)
        tl.store(_scales(part, table, positions, is_row), scales, is_row)
    places = _places(part, table, positions, positions % PAGE * part.width + columns, mask)
    tl.store(part.pool + places, values, mask)


@triton.jit
def entries_seen(part: PartKv, step: StepMetadata, row: tl.tensor) -> tl.tensor:
    """The number of the first entry that a row's token sees, and how many it sees."""
    end = (tl.load(step.positions + row) + 1) // part.rate
    count = tl.minimum(end, part.window) if part.window > 0 else end
    if part.first > 0:
        count = tl.minimum(count, tl.maximum(end - part.first, 1))
    return end - count, count


@triton.jit
def source_of(part: PartKv, step: StepMetadata, row: tl.tensor) -> tl.tensor:
    """The `source` for `read_entries`: the row, its page table and its newest entry's number."""
    header = header_of(step, tl.load(step.chunks + row))
    last = (tl.load(step.positions + row) + 1) // part.rate - 1
    return row, step.data + tl.load(header + part.table), last


@triton.jit
def read_entries(
    part: PartKv,
    latest: Rows,
    source: tl.tensor,
    numbers: tl.tensor,
    is_entry: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Reads `COLUMNS` columns, from `start` on, of the entries with those numbers. The result is
    [entry, column], with zeros past an entry's end and where `is_entry` is false. The page table is
    read once for each run, which is loaded whole."""
    row, table, last = source
    runs = start + tl.arange(0, COLUMNS // part.run)[None, :, None] * part.run
    within = tl.arange(0, part.run)[None, None, :]
    numbers = numbers[:, None, None]
    is_entry = is_entry[:, None, None]
    is_stored = is_entry & (runs < part.entry_width)
    if latest is not None:
        is_stored &= numbers != last
    positions = (numbers + 1) * part.rate - 1
    if part.rate > 1:
        positions = positions + runs // part.width
    in_part = positions % PAGE * part.width + runs % part.width
    places = _places(part, table, positions, in_part, is_stored)
    places = places // part.run * part.run  # It changes nothing, but shows that runs are aligned.
    values = tl.load(part.pool + places + within, is_stored, other=0)
    if part.value_bytes == 1:
        has_scale = is_stored if part.rate > 1 else is_entry
        scales = tl.load(_scales(part, table, positions, has_scale), has_scale, other=0.0)
        values = from_e4m3(values) if part.is_fp8 else values
        values = values.to(tl.float32) * scales.to(tl.float32)
    if latest is not None:
        own = read(latest, row, runs + within, runs + within < part.entry_width)
        values = tl.where(is_entry & (numbers == last), own.to(values.dtype), values)
    return tl.reshape(values, (numbers.shape[0], COLUMNS))
