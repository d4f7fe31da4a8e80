"""Lays a matrix out in memory as the native kernels read it."""

import ctypes
from collections.abc import Callable
from ctypes import Structure, byref, c_int64, c_void_p
from itertools import chain

import numpy as np
import torch

from warmturn.kernels.coding import Codes, Coding
from warmturn.kernels.ops import Matrix
from warmturn.kernels.step import Bytes

# These numbers are those of the enum of formats in csrc/vec.h.
FLOAT_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_PAIRS = 3  # bfloat16, with two columns in the place of each float32
_FLOAT8 = 5
_WITH_LEVELS = {32: 6, 16: 7}  # By the size of a group.
# By the bits of a code and the size of a group.
_WITHOUT_LEVELS = {(8, 32): 4, (2, 16): 8, (3, 16): 9, (4, 32): 10, (5, 32): 11, (6, 16): 12}
_WIDEST_VECTOR_BYTES = 64

Allocate = Callable[[int], Bytes]  # It gives that many zeroed bytes, and keeps them alive.


class PackedMatrix(Structure):
    """The `matrix` of csrc/step.h."""

    _fields_ = [
        (name, c_int64)
        for name in (
            *("data", "rows", "columns", "format"),
            *("levels", "zero", "block", "scale_format", "scaling", "terms", "order"),
        )
    ]


def pack(
    functions: ctypes.CDLL, matrix: Matrix, allocate: Allocate, rounds_inputs: bool
) -> PackedMatrix:
    """Reads and packs the weights. With `rounds_inputs`, products may round activations to
    bfloat16. Of the result's fields only `data`, `levels` and `order` are addresses."""
    parts = matrix.read()
    first = next(parts)
    packed = PackedMatrix(rows=matrix.rows, columns=matrix.columns)
    orders = None
    if isinstance(first, Codes):
        _describe_coding(packed, first.coding, allocate)
        if first.order is not None:
            orders = allocate(4 * matrix.experts * matrix.columns).view(np.int32)
            packed.order = orders.ctypes.data
    elif rounds_inputs and first.dtype == torch.bfloat16 and matrix.columns % 2 == 0:
        packed.format = _PAIRS
        packed.columns //= 2
    else:
        packed.format = FLOAT_FORMATS[first.dtype]
    packed.data = allocate(matrix.experts * functions.packed_bytes(byref(packed))).ctypes.data
    done = 0
    for part in chain([first], parts):
        expert, row = divmod(done, matrix.rows)
        row += expert * functions.packed_rows(byref(packed))
        is_coded = isinstance(part, Codes)
        tensors = [part.codes, part.scales, part.factors] if isinstance(part, Codes) else [part]
        tensors = [each if each is None else each.contiguous() for each in tensors]
        sources = (None if each is None else c_void_p(each.data_ptr()) for each in tensors)
        copy = functions.pack_codes if is_coded else functions.pack_rows
        copy(byref(packed), *sources, c_int64(row), c_int64(len(part)))
        if orders is not None and isinstance(part, Codes) and part.order is not None:
            orders.reshape(matrix.experts, -1)[expert] = part.order.numpy()
        done += len(part)
    return packed


def _describe_coding(packed: PackedMatrix, coding: Coding, allocate: Allocate) -> None:
    if coding.levels:
        levels = allocate(_WIDEST_VECTOR_BYTES).view(np.int8)
        levels[:] = coding.levels * 4  # The table of 16 is repeated to fill a vector.
        packed.levels = levels.ctypes.data
        packed.format = _WITH_LEVELS[coding.group]
    else:
        packed.format = _FLOAT8 if coding.is_float else _WITHOUT_LEVELS[coding.bits, coding.group]
    packed.zero = coding.zero
    packed.block = coding.block
    packed.scale_format = FLOAT_FORMATS[coding.scale_dtype]
    packed.scaling = coding.scaling
    packed.terms = coding.terms
