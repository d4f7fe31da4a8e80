"""Quantised weights: a small code for each, and a bfloat16 scale for each group of a row.

`encode` adds only whole numbers, so it gives the same on any machine. Stored state depends on the
codes and on each matrix's `Precision`, so a change to either needs a new `scheme`.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

GROUP = 32  # as in csrc/product.h
_GRID = 1016  # steps from zero to a group's largest weight
_REACHES = range(100, 164, 2)  # the levels that are tried for that weight
_ENCODED_AT_ONCE = 1 << 13  # groups


@dataclass(frozen=True)
class Coding:
    """A weight is its scale times its level. Without `levels`, a code is a signed byte."""

    name: str
    levels: tuple[int, ...] = ()
    scheme: str = ""  # its name in fingerprints
    terms: int = 1  # bytes into which the native kernels cut each activation

    @property
    def bits(self) -> float:
        return (4 if self.levels else 8) + 16 / GROUP


INT8 = Coding("int8", scheme="int8")
# Fitted to Gaussian weights whose largest is made the most negative. One must be 0: beside an
# outlier all others round to the least level, and one such group can ruin a trained model.
INT4 = Coding(
    "int4", (-127, -98, -78, -61, -46, -33, -21, -10, 0, 12, 25, 38, 53, 69, 88, 111), "int4z"
)
# Twice its values. The user did not ask for less precision, so activations get 16 bits.
MXFP4 = Coding("mxfp4", (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), terms=2)
CODINGS: dict[str | None, Coding] = {coding.name: coding for coding in (INT8, INT4)}  # to choose


@dataclass(frozen=True)
class Codes:
    """Some rows of a matrix, whose last group is padded."""

    coding: Coding
    codes: Tensor  # int8 as [row, group, GROUP]
    scales: Tensor  # bfloat16 as [row, group]

    def __len__(self) -> int:
        return len(self.codes)

    def decode(self) -> Tensor:
        levels = self.codes
        if self.coding.levels:
            levels = torch.tensor(self.coding.levels, device=levels.device)[levels.int()]
        return (levels * self.scales.float()[..., None]).flatten(1)


def encode(rows: Tensor, coding: Coding) -> Codes:
    groups = F.pad(rows, (0, -rows.shape[1] % GROUP)).reshape(-1, GROUP)
    method = _to_levels if coding.levels else _to_bytes
    parts = [method(part.float(), coding) for part in groups.split(_ENCODED_AT_ONCE)]
    codes, scales = map(torch.cat, zip(*parts, strict=True))
    return Codes(coding, codes.view(len(rows), -1, GROUP), scales.view(len(rows), -1))


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> Codes:
    """A byte has two codes, the low one first. An exponent is biased by 127, and 255 is NaN."""
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2).to(torch.int8)
    halves = (exponents.to(torch.int16) << 7).view(torch.bfloat16) / 2
    return Codes(MXFP4, codes, halves)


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
