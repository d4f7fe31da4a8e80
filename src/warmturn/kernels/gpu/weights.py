"""Matrices on the device. Quantised ones stay packed, and a kernel decodes each tile that it
uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from warmturn.kernels.coding import Codes, Coding, Scaling
from warmturn.kernels.ops import Matrix

DEPTH = 64  # The columns in a tile. Rows are padded with zeros to a multiple of it.

_MINIMUM = tl.constexpr(int(Scaling.MINIMUM))
_ZERO_POINT = tl.constexpr(int(Scaling.ZERO_POINT))
_FACTORS = tl.constexpr(int(Scaling.FACTORS))
_FACTOR_PAIRS = tl.constexpr(int(Scaling.FACTOR_PAIRS))
_FACTOR_NIBBLES = tl.constexpr(int(Scaling.FACTOR_NIBBLES))
_E4M3 = tl.constexpr(int(Scaling.E4M3))


class CodingConstants(NamedTuple):
    """A `Coding`, as constants that a kernel is compiled for."""

    has_nibbles: tl.constexpr
    is_float: tl.constexpr
    zero: tl.constexpr
    first_levels: tl.constexpr  # Eight signed bytes in one integer, or 0 without a table.
    last_levels: tl.constexpr
    group: tl.constexpr
    block: tl.constexpr
    scaling: tl.constexpr


class Weight(NamedTuple):
    """A matrix as a kernel's argument. Each tensor has a row for each row of each expert."""

    data: Tensor  # Floats, or codes: a byte each, or two to a byte with the earlier one low.
    scales: Tensor | None
    factors: Tensor | None
    order: Tensor | None  # [expert, column]: the input's column for each stored one.
    rows: int  # of one expert
    columns: int  # with the padding
    scales_in_row: int
    factors_in_row: int
    form: CodingConstants | None


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix's tensors, by the names of `Weight`'s fields."""

    tensors: dict[str, Tensor]
    rows: int
    columns: int
    coding: Coding | None

    @property
    def size_bytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    @property
    def argument(self) -> Weight:
        found = [self.tensors.get(name) for name in ("scales", "factors", "order")]
        widths = [0 if each is None else each.shape[1] for each in found[:2]]
        form = self.coding and _form(self.coding)
        return Weight(self.tensors["data"], *found, self.rows, self.columns, *widths, form)  # type: ignore[call-arg,arg-type]


def pack(matrix: Matrix, device: torch.device, is_precise: bool) -> PackedMatrix:
    """Reads a matrix onto a device. Unless `is_precise`, floats are rounded to bfloat16."""
    tensors: dict[str, Tensor] = {}
    coding = None
    row = 0
    for part in matrix.read():
        coding = part.coding if isinstance(part, Codes) else None
        columns = padded_columns(matrix.columns, coding)
        for name, tensor, width in _tensors(part, columns, is_precise):
            if name not in tensors:
                shape = (matrix.experts * matrix.rows, width)
                tensors[name] = torch.zeros(shape, dtype=tensor.dtype, device=device)
            tensors[name][row : row + len(part), : tensor.shape[1]] = tensor.to(device)
        if isinstance(part, Codes) and part.order is not None:
            if "order" not in tensors:  # Padding names a column that the input does not have.
                shape = (matrix.experts, columns)
                tensors["order"] = torch.full(shape, columns, dtype=torch.int32, device=device)
            tensors["order"][row // matrix.rows, : len(part.order)] = part.order.to(device)
        row += len(part)
    return PackedMatrix(tensors, matrix.rows, padded_columns(matrix.columns, coding), coding)


def padded_columns(columns: int, coding: Coding | None) -> int:
    """A row is a whole number of tiles, and of its coding's blocks."""
    return columns + -columns % max(DEPTH, coding.block if coding else 0)


def _tensors(
    part: Tensor | Codes, columns: int, is_precise: bool
) -> Iterator[tuple[str, Tensor, int]]:
    """Each tensor of some rows, with its name and its width once the rows have been padded."""
    if isinstance(part, Tensor):
        yield "data", part if is_precise else part.bfloat16(), columns
        return
    blocks = columns // part.coding.block
    if part.coding.bits <= 4:
        yield "data", part.codes[:, ::2] | part.codes[:, 1::2] << 4, columns // 2
    else:
        yield "data", part.codes, columns
    yield "scales", part.scales.flatten(1), blocks * part.scales.shape[2]
    if part.factors is not None:
        yield "factors", part.factors.flatten(1), blocks * part.factors.shape[2]


def _form(coding: Coding) -> CodingConstants:
    levels = np.array(coding.levels, np.int8).view("<i8").tolist() or [0, 0]
    sizes = (coding.group, coding.block, int(coding.scaling))
    return CodingConstants(
        *map(tl.constexpr, (coding.bits <= 4, coding.is_float, coding.zero, *levels, *sizes))
    )


@triton.jit
def weight_tile(
    weight: Weight, rows: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The weights of those rows, from column `start` on. It mirrors `Codes.decode`."""
    rows = rows.to(tl.int64)[:, None]
    if weight.form is None:
        tile = tl.load(weight.data + rows * weight.columns + start + tl.arange(0, COLUMNS))
    else:
        form: tl.constexpr = weight.form
        levels = _levels(weight, rows, start, COLUMNS)
        groups = start // form.group + tl.arange(0, COLUMNS // form.group)[None, :]
        blocks = groups // (form.block // form.group)
        scales = weight.scales + rows * weight.scales_in_row
        if form.scaling == _MINIMUM or form.scaling == _ZERO_POINT:
            scale = _spread(tl.load(scales + 2 * blocks).to(tl.float32), form.group)
            second = _spread(tl.load(scales + 2 * blocks + 1).to(tl.float32), form.group)
            tile = (
                scale * levels - second if form.scaling == _MINIMUM else scale * (levels - second)
            )
        elif form.scaling == _FACTOR_PAIRS or form.scaling == _FACTOR_NIBBLES:
            factors = weight.factors + rows * weight.factors_in_row
            if form.scaling == _FACTOR_PAIRS:
                factor = tl.load(factors + 2 * groups)
                least = tl.load(factors + 2 * groups + 1)
            else:
                both = tl.load(factors + groups)
                factor = both & 15
                least = both >> 4 & 15
            scale = tl.load(scales + 2 * blocks).to(tl.float32) * factor.to(tl.float32)
            second = tl.load(scales + 2 * blocks + 1).to(tl.float32) * least.to(tl.float32)
            tile = _spread(scale, form.group) * levels - _spread(second, form.group)
        else:
            scale = tl.load(scales + blocks).to(tl.float32)
            if weight.factors is not None:
                factor = tl.load(weight.factors + rows * weight.factors_in_row + groups)
                if form.scaling == _FACTORS:
                    scale *= factor.to(tl.float32)
                elif form.scaling == _E4M3:
                    scale *= from_e4m3(factor)
                else:  # E4M3_OVER_SCALE, where the padding's scale is zero.
                    scale = tl.where(scale == 0, 0.0, tl.div_rn(from_e4m3(factor), scale))
            tile = _spread(scale, form.group) * levels
    return tile


@triton.jit
def _levels(weight: Weight, rows: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    form: tl.constexpr = weight.form
    if form.has_nibbles:
        first = tl.multiple_of((rows * weight.columns + start) // 2, (COLUMNS // 2, COLUMNS // 2))
        pairs = tl.load(weight.data + first + tl.arange(0, COLUMNS // 2))
        codes = tl.interleave(pairs & 15, pairs >> 4 & 15)
    else:
        codes = tl.load(weight.data + rows * weight.columns + start + tl.arange(0, COLUMNS))
    if form.is_float:
        levels = from_e4m3(codes)
    elif form.first_levels != 0:
        eight = tl.where(codes < 8, tl.cast(form.first_levels, tl.int64), form.last_levels)
        levels = (eight >> (codes & 7).to(tl.int64) * 8).to(tl.int8).to(tl.float32)
    else:
        levels = codes.to(tl.float32) - form.zero
    return levels


@triton.jit
def _spread(by_group: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Repeats each group's number for each of its columns."""
    ROWS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    repeated = tl.broadcast_to(by_group[:, :, None], (ROWS, GROUPS, GROUP))
    return tl.reshape(repeated, (ROWS, GROUPS * GROUP))


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Widens FP8 that is held as int8. Its bits are those of a float16 that is 256 times smaller.
    Triton's own type for it is missing on sm_80."""
    bits = codes.to(tl.int16) << 7 & ~0x4000
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
