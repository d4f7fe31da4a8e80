"""Unpacks GGUF's quantised types into `Codes`.

Each type has a function that takes blocks as [block, byte], and splits them as the type's struct in
llama.cpp's `ggml-common.h` does. A K-quant's super-block is a block here, and the scales of its
sub-blocks are factors.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from warmturn.kernels.coding import Codes, Coding, Scaling
from warmturn.model.formats.fp4 import LEVELS as FP4_LEVELS
from warmturn.model.formats.scales import from_e8m0

Unpacked = tuple[Tensor, Tensor, Tensor | None]  # The codes, the scales and any factors.

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Splits bytes into fields of `bits` bits. Within each `run` bytes, the lowest field of every
    byte comes first, then the next field of every byte, and so on."""
    # NumPy is several times faster at this than PyTorch, and moves a run as one element.
    data = np.ascontiguousarray(packed.numpy())
    runs = [(data >> shift & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return torch.from_numpy(np.stack(runs, -1).reshape(len(data), -1).view(np.uint8))


def _halves(packed: Tensor) -> Tensor:
    """Reads pairs of bytes as float16."""
    return packed.contiguous().view(torch.float16)


def _scale_and_minimum(packed: Tensor) -> Tensor:
    """These types add their second number, where `Scaling.MINIMUM` subtracts it."""
    return _halves(packed) * torch.tensor([1, -1], dtype=torch.float16)


def _q8_0(blocks: Tensor) -> Unpacked:
    return blocks[:, 2:], _halves(blocks[:, :2]), None


def _q4_0(blocks: Tensor) -> Unpacked:
    return _fields(blocks[:, 2:], 4, 16), _halves(blocks[:, :2]), None


def _q4_1(blocks: Tensor) -> Unpacked:
    return _fields(blocks[:, 4:], 4, 16), _scale_and_minimum(blocks[:, :4]), None


def _q5_0(blocks: Tensor) -> Unpacked:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _halves(scale), None


def _q5_1(blocks: Tensor) -> Unpacked:
    scales, high, low = blocks.split([4, 4, 16], 1)
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _scale_and_minimum(scales), None


def _q2_k(blocks: Tensor) -> Unpacked:
    factors, codes, scales = blocks.split([16, 64, 4], 1)
    return _fields(codes, 2, 32), _halves(scales), factors


def _q3_k(blocks: Tensor) -> Unpacked:
    high, low, low_factors, high_factors, scale = blocks.split([32, 64, 8, 4, 2], 1)
    factors = _fields(low_factors, 4, 8) | _fields(high_factors, 2, 4) << 4
    return _fields(low, 2, 32) | _fields(high, 1, 32) << 2, _halves(scale), factors - 32


def _six_bit_pairs(packed: Tensor) -> Tensor:
    """Unpacks twelve bytes into eight pairs of 6-bit factors, for the scale and the minimum.

    The first four pairs are the low six bits of bytes 0-3 and 4-7. The others take their top two
    bits from those same bytes, and their low four from bytes 8-11.
    """
    by_byte = np.ascontiguousarray(packed.numpy().T)
    first = by_byte[:8].reshape(2, 4, -1)
    rest = np.stack([by_byte[8:] & 15, by_byte[8:] >> 4]) | first >> 6 << 4
    return torch.from_numpy(np.concatenate([first & 63, rest], 1).T.reshape(-1, 16))


def _q4_k(blocks: Tensor) -> Unpacked:
    scales, factors, codes = blocks.split([4, 12, 128], 1)
    return _fields(codes, 4, 32), _halves(scales), _six_bit_pairs(factors)


def _q5_k(blocks: Tensor) -> Unpacked:
    scales, factors, high, low = blocks.split([4, 12, 32, 128], 1)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return codes, _halves(scales), _six_bit_pairs(factors)


def _q6_k(blocks: Tensor) -> Unpacked:
    low, high, factors, scale = blocks.split([128, 64, 16, 2], 1)
    return _fields(low, 4, 64) | _fields(high, 2, 32) << 4, _halves(scale), factors


def _iq4_xs(blocks: Tensor) -> Unpacked:
    scale, high, low, codes = blocks.split([2, 2, 4, 128], 1)
    factors = _fields(low, 4, 1) | _fields(high, 2, 1) << 4
    return _fields(codes, 4, 16), _halves(scale), factors - 32


def _mxfp4(blocks: Tensor) -> Unpacked:
    return _fields(blocks[:, 1:], 4, 16), from_e8m0(blocks[:, :1]) / 2, None


class BlockType(NamedTuple):
    """A quantised type: the form that it is held in, and how it gets there."""

    coding: Coding
    unpack: Callable[[Tensor], Unpacked]

    def read(self, rows: Tensor) -> Codes:
        """Takes whole rows as [row, byte]."""
        block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.coding.name]][1]
        codes, scales, factors = self.unpack(rows.view(-1, block_bytes))
        shape = len(rows), rows.shape[1] // block_bytes, -1
        return Codes(
            self.coding,
            codes.reshape(len(rows), -1).view(torch.int8),
            scales.reshape(shape),
            None if factors is None else factors.reshape(shape).view(torch.int8),
        )


# Activations are rounded to one byte, as llama.cpp does with these types.
_SMALL = Coding("", 4, scale_dtype=torch.float16)
_K = replace(_SMALL, block=256, scaling=Scaling.FACTORS)
_TYPES = [
    BlockType(replace(_SMALL, name="Q8_0", bits=8), _q8_0),
    BlockType(replace(_SMALL, name="Q4_0", zero=8), _q4_0),
    BlockType(replace(_SMALL, name="Q4_1", scaling=Scaling.MINIMUM), _q4_1),
    BlockType(replace(_SMALL, name="Q5_0", bits=5, zero=16), _q5_0),
    BlockType(replace(_SMALL, name="Q5_1", bits=5, scaling=Scaling.MINIMUM), _q5_1),
    BlockType(replace(_SMALL, name="IQ4_NL", levels=_IQ4_LEVELS), _q4_0),
    BlockType(replace(_K, name="Q2_K", bits=2, group=16, scaling=Scaling.FACTOR_NIBBLES), _q2_k),
    BlockType(replace(_K, name="Q3_K", bits=3, group=16, zero=4), _q3_k),
    BlockType(replace(_K, name="Q4_K", scaling=Scaling.FACTOR_PAIRS), _q4_k),
    BlockType(replace(_K, name="Q5_K", bits=5, scaling=Scaling.FACTOR_PAIRS), _q5_k),
    BlockType(replace(_K, name="Q6_K", bits=6, group=16, zero=32), _q6_k),
    BlockType(replace(_K, name="IQ4_XS", levels=_IQ4_LEVELS), _iq4_xs),
    BlockType(Coding("MXFP4", 4, FP4_LEVELS), _mxfp4),
]
BLOCK_TYPES = {each.coding.name: each for each in _TYPES}
