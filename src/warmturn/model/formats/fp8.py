"""FP8 weights with a scale for each tensor, row or block, as DeepSeek and Qwen publish them.

Beside them, DeepSeek V4 has experts in MXFP4, and NVIDIA's copies of it have them in NVFP4.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.kernels.coding import Codes, Coding
from warmturn.model.formats import scales
from warmturn.model.formats.fp4 import mxfp4_matrix, unpack_nvfp4
from warmturn.model.settings import Settings
from warmturn.model.stored import FLOAT_DTYPES, Index, Stored, Tensors

_USUAL_BLOCK = (128, 128)
_EXPONENTS = ("U8", "F8_E8M0")


def check(scheme: Settings) -> None:
    scales.require(scheme, "fmt", "e4m3", "float8_e4m3fn")
    scales.require(scheme, "moe_quant_algo", "nvfp4")


def unpack(layer: Tensors, scheme: Settings) -> None:
    for name, packed in list(layer.items()):
        if packed.dtype in ("I8", "U8") and f"{name}_scale_inv" in layer:
            exponents = scales.take(layer, f"{name}_scale_inv", packed, _EXPONENTS)
            layer[name] = mxfp4_matrix(packed, exponents)
    unpack_nvfp4(layer)
    unpack_fp8(layer, [scheme.get("weight_block_size")])


def unpack_fp8(layer: Tensors, block_sizes: Sequence[Sequence[int] | None] = ()) -> None:
    """Joins each FP8 matrix of the layer with its scales. `block_sizes` are the rows and columns
    that the config says may share a scale."""
    for name, weight in list(layer.items()):
        # Despite its name, a `scale_inv` multiplies the weights, as a `scale` does.
        names = [each for each in (f"{name}_scale_inv", f"{name}_scale") if each in layer]
        if weight.dtype == "F8_E4M3" and len(weight.shape) > 1 and "scale" not in name:
            dtypes = [*FLOAT_DTYPES, *_EXPONENTS]
            scale = scales.take(layer, names[0] if names else "weight_scale", weight, dtypes)
            sizes = [*filter(None, block_sizes), _USUAL_BLOCK]
            layer[name] = _matrix(weight, scale, sizes)
            if len(weight.shape) == len(scale.shape) == 3:  # Qwen3-VL's experts are transposed.
                turned = [each[::-1] for each in sizes]
                transposed = partial(_matrix, _transposed(weight), _transposed(scale), turned)
                layer[name] = replace(layer[name], transposed=transposed)


def _transposed(stack: Stored) -> Stored:
    def fetch(index: Index) -> Tensor:
        return stack.read(index[0], slice(None), *index[1:]).mT

    experts, rows, columns = stack.shape
    return replace(stack, shape=(experts, columns, rows), fetch=fetch)


def _matrix(weight: Stored, scale: Stored, block_sizes: list[Sequence[int]]) -> Stored:
    outputs, inputs = weight.shape[-2:]
    grid, (rows_each, columns_each) = _grid(weight, scale, block_sizes)
    block = scales.block_for(weight, inputs, columns_each)
    scale_dtype = FLOAT_DTYPES.get(scale.dtype, torch.bfloat16)
    coding = Coding("FP8", 8, is_float=True, block=block, scale_dtype=scale_dtype)

    def read_scales(index: Index) -> Tensor:
        values = scale.read(*index[:-1])
        values = scales.from_e8m0(values) if scale.dtype in _EXPONENTS else values
        own = values.reshape(grid)[torch.arange(outputs)[index[-1]] // rows_each]
        return scales.by_block(own, inputs, columns_each, block)

    def fetch(index: Index) -> Codes:
        codes = scales.without_nan(weight, weight.read(*index))
        return Codes(coding, scales.padded(codes, block), read_scales(index)[..., None])

    return replace(weight, dtype=coding.name, fetch=fetch, coding=coding)


def _grid(
    weight: Stored, scale: Stored, block_sizes: list[Sequence[int]]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the shape of one matrix's scales, and that of the weights that share each scale."""
    *stack, outputs, inputs = weight.shape
    own = scale.shape[len(stack) :]
    if len(own) == 4:  # ModelOpt keeps a dimension of one for each side of a block.
        own = own[::2]
    grid = (own[0], own[1]) if len(own) == 2 else (math.prod(own), 1)
    if list(scale.shape[: len(stack)]) == stack and all(grid):
        for rows, columns in block_sizes:
            if grid == (-(-outputs // rows), -(-inputs // columns)):
                return grid, (rows, columns)
        if outputs % grid[0] == inputs % grid[1] == 0:
            return grid, (outputs // grid[0], inputs // grid[1])
    raise SetupError(f"{scale.key} is {scale.shape}, which does not fit weights of {weight.shape}")
