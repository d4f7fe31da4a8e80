"""The forms in which the kernels hold quantised weights, and the quantiser for `--quantization`.

A checkpoint's format is unpacked into one of these forms without changing any weight. Each weight
is a small code, which stands for a level. Each row is cut into blocks, which have a scale, and each
block into groups, which may have a further factor. `Scaling` says how those make the weight.

The sums in `encode` are of whole numbers, so their order does not matter, and it gives the same
codes on any machine. Offloaded state depends on those codes and on each matrix's `Precision`
(`model/weights.py`), so a change to either needs a new `Coding.scheme`.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

GROUP = 32  # as in csrc/coded.h
LARGEST_BLOCK = 256
# `_to_levels` rounds a group's weights to a grid, so that their errors can be looked up. It tries a
# scale for each reach, which is the magnitude of the level at which the largest weight is put.
_GRID = 1016  # steps from zero to a group's largest weight
_REACHES = range(100, 164, 2)
_ENCODED_AT_ONCE = 1 << 13  # groups


class Scaling(IntEnum):
    """How a level becomes a weight. A block has the scale `s`, and perhaps a second number `t`.
    Each of its groups may have a small factor `f`, and a second one `g`."""

    PLAIN = 0  # s * level
    MINIMUM = 1  # s * level - t
    ZERO_POINT = 2  # s * (level - t)
    FACTORS = 3  # (s * f) * level, for a signed byte f
    FACTOR_PAIRS = 4  # (s * f) * level - t * g, for two bytes f and g
    FACTOR_NIBBLES = 5  # the same, with f in the low half of one byte and g in the high
    E4M3 = 6  # (f * s) * level, for an FP8 f
    E4M3_OVER_SCALE = 7  # (f / s) * level


_WITH_SECOND = (Scaling.MINIMUM, Scaling.ZERO_POINT, Scaling.FACTOR_PAIRS, Scaling.FACTOR_NIBBLES)


@dataclass(frozen=True)
class Coding:
    """One form of quantised weights. Each weight has a code, which stands for a level.

    A code of 8 bits is its own level, as a signed byte or else as FP8. A shorter one indexes
    `levels`, or else its level is the code less `zero`. `packing.py` lists the pairs of `bits`
    and `group` that the native kernels run.
    """

    name: str
    bits: int
    levels: tuple[int, ...] = ()
    zero: int = 0
    is_float: bool = False
    group: int = GROUP  # columns that share a factor
    block: int = GROUP  # columns that share a scale
    scale_dtype: torch.dtype = torch.bfloat16
    scaling: Scaling = Scaling.PLAIN
    terms: int = 1  # bytes to which the native kernels round each activation
    scheme: str = ""  # its name in fingerprints, if `encode` makes it

    @property
    def bits_per_weight(self) -> float:
        """The size of a weight, with its share of the scales and factors."""
        scales = 1 + (self.scaling in _WITH_SECOND)
        factors = 2 if self.scaling is Scaling.FACTOR_PAIRS else self.scaling >= Scaling.FACTORS
        scale_bits = 8 * scales * self.scale_dtype.itemsize
        return self.bits + scale_bits / self.block + 8 * factors / self.group


INT8 = Coding("int8", 8, scheme="int8")
# These levels are fitted to Gaussian weights, scaled so that the largest in magnitude is negative.
# One level must be 0. Beside an outlier, all other weights round to the level nearest to 0, and if
# that is not 0 then one such group can ruin a trained model.
_INT4_LEVELS = (-127, -98, -78, -61, -46, -33, -21, -10, 0, 12, 25, 38, 53, 69, 88, 111)
INT4 = Coding("int4", 4, _INT4_LEVELS, scheme="int4z")
# The choices of `--quantization`.
CODINGS: dict[str | None, Coding] = {coding.name: coding for coding in (INT8, INT4)}


@dataclass(frozen=True)
class Codes:
    """Some rows of a quantised matrix, whose last block is padded."""

    coding: Coding
    codes: Tensor  # int8 as [row, column]
    scales: Tensor  # [row, block, 1 or 2]
    factors: Tensor | None = None  # int8 as [row, block, factor]
    order: Tensor | None = None  # Column `i` here is the matrix's column `order[i]`.

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor) -> "Codes":
        factors = None if self.factors is None else self.factors[rows]
        return Codes(self.coding, self.codes[rows], self.scales[rows], factors, self.order)

    def decode(self) -> Tensor:
        """The weights in float32, with the columns in the matrix's own order."""
        coding = self.coding
        if coding.is_float:
            levels = self.codes.view(torch.float8_e4m3fn).float()
        elif coding.levels:
            table = torch.tensor(coding.levels, dtype=torch.float32, device=self.codes.device)
            levels = table[self.codes.int()]
        else:
            levels = self.codes.float() - coding.zero
        by_group = levels.view(len(self), -1, coding.block // coding.group, coding.group)
        weights = self._scaled(by_group).flatten(1)
        if self.order is None:
            return weights
        return torch.zeros_like(weights).scatter_(
            1, self.order.long().expand(len(self), -1), weights
        )

    def _scaled(self, levels: Tensor) -> Tensor:
        scaling = self.coding.scaling
        scale = self.scales[..., :1, None].float()
        second = self.scales[..., -1:, None].float()
        if self.factors is None:
            if scaling is Scaling.ZERO_POINT:
                return scale * (levels - second)
            return scale * levels - second if scaling is Scaling.MINIMUM else scale * levels
        factors = self.factors[..., None]
        if scaling is Scaling.FACTORS:
            return scale * factors * levels
        if scaling is Scaling.FACTOR_PAIRS:
            return scale * factors[:, :, ::2] * levels - second * factors[:, :, 1::2]
        if scaling is Scaling.FACTOR_NIBBLES:
            return scale * (factors & 15) * levels - second * (factors >> 4 & 15)
        factors = factors.view(torch.float8_e4m3fn).float()
        return (factors * scale if scaling is Scaling.E4M3 else factors / scale) * levels


def encode(rows: Tensor, coding: Coding) -> Codes:
    """Quantises rows of floats to one of `CODINGS`."""
    groups = F.pad(rows, (0, -rows.shape[1] % GROUP)).reshape(-1, GROUP)
    method = _to_levels if coding.levels else _to_bytes
    parts = [method(part.float(), coding) for part in groups.split(_ENCODED_AT_ONCE)]
    codes, scales = map(torch.cat, zip(*parts, strict=True))
    return Codes(coding, codes.view(len(rows), -1), scales.view(len(rows), -1, 1))


def _to_bytes(groups: Tensor, _: Coding) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(1, keepdim=True) / 127).bfloat16()
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(-127, 127)
    return codes.to(torch.int8), scales


def _to_levels(groups: Tensor, coding: Coding) -> tuple[Tensor, Tensor]:
    """Each group takes the scale that leaves it the least squared error."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peaks = torch.where(high > -low, -high, -low)  # so that the largest becomes negative
    steps = (groups / peaks).nan_to_num_(0).mul_(_GRID).round_().int() + _GRID
    nearest, errors = _tables(coding)
    best = F.embedding_bag(steps, errors, mode="sum").argmin(1, keepdim=True).int()
    scales = peaks / (_REACHES.start + _REACHES.step * best)
    codes = nearest.flatten().index_select(0, (steps * len(_REACHES) + best).flatten())
    return codes.view_as(steps), scales.bfloat16()


@cache
def _tables(coding: Coding) -> tuple[Tensor, Tensor]:
    """The nearest code and its squared error, as [step, reach]."""
    steps = torch.arange(-_GRID, _GRID + 1, dtype=torch.float64)[:, None, None]
    levels = torch.tensor(coding.levels, dtype=torch.float64) * _GRID
    errors, nearest = (steps - levels / torch.tensor(_REACHES)[:, None]).square().min(-1)
    return nearest.to(torch.int8), errors.round().float()
