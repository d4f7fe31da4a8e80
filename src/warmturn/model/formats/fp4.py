"""Floats of 4 bits, two to a byte with the low one first: MXFP4 and NVFP4."""

from dataclasses import replace

import torch

from warmturn.kernels.coding import GROUP, Codes, Coding, Scaling
from warmturn.model.formats import scales
from warmturn.model.stored import FLOAT_DTYPES, Index, Stored, Tensors

# The levels are twice FP4's values, so that they are whole. Every scale is halved to match.
LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = Coding("MXFP4", 4, LEVELS, terms=scales.ACTIVATION_TERMS)
_NVFP4_GROUP = 16


def mxfp4_matrix(packed: Stored, exponents: Stored) -> Stored:
    """A power of two scales every 32 columns. `packed` may have a dimension for those groups."""
    *leading, groups = exponents.shape
    scales.check_shape(packed, (*leading, groups * GROUP // 2), (*leading, groups, GROUP // 2))

    def fetch(index: Index) -> Codes:
        codes = scales.unpack_bits(packed.read(*index).flatten(1), 4).view(torch.int8)
        return Codes(MXFP4, codes, scales.from_e8m0(exponents.read(*index))[..., None] / 2)

    shape = (*leading, groups * GROUP)
    return replace(packed, shape=shape, dtype=MXFP4.name, fetch=fetch, coding=MXFP4)


def unpack_nvfp4(layer: Tensors) -> None:
    """Joins each packed matrix of the layer with its scales, as ModelOpt names them."""
    for name, packed in list(layer.items()):
        if packed.dtype == "U8" and "scale" not in name:
            factors = scales.take(layer, f"{name}_scale", packed, ["F8_E4M3"])
            scale = scales.take(layer, f"{name}_scale_2", packed, FLOAT_DTYPES)
            layer[name] = nvfp4_matrix(packed, factors, scale, divides=False)


def nvfp4_matrix(packed: Stored, factors: Stored, scale: Stored, divides: bool) -> Stored:
    """An FP8 factor scales every 16 columns, and one float multiplies the whole matrix.

    With `divides` that float is a divisor instead, as compressed-tensors stores it.
    """
    *stack, outputs, inputs = *packed.shape[:-1], 2 * packed.shape[-1]
    scales.check_shape(factors, (*stack, outputs, inputs // _NVFP4_GROUP))
    scales.check_shape(scale, (*stack,), (*stack, 1))
    block = scales.block_for(packed, inputs, inputs)
    coding = replace(
        MXFP4,
        name="NVFP4",
        group=_NVFP4_GROUP,
        block=block,
        scale_dtype=torch.float32,
        scaling=Scaling.E4M3_OVER_SCALE if divides else Scaling.E4M3,
    )

    def fetch(index: Index) -> Codes:
        codes = scales.padded(scales.unpack_bits(packed.read(*index), 4), block)
        per_block = block // _NVFP4_GROUP
        own = scales.padded(scales.without_nan(factors, factors.read(*index)), per_block)
        own = own.view(len(codes), -1, per_block)
        whole = scale.read(*index[:-1]).float().reshape(1, 1, 1) * (2 if divides else 0.5)
        return Codes(coding, codes, whole.expand(*own.shape[:2], 1), own)

    shape = (*stack, outputs, inputs)
    return replace(packed, shape=shape, dtype=coding.name, fetch=fetch, coding=coding)
