"""GPTQ. Tensors are [input, output]. Codes are packed along inputs, zero points along outputs."""

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.model.formats import scales
from warmturn.model.formats.integers import IntegerMatrix, take_qweight
from warmturn.model.settings import Settings
from warmturn.model.stored import FLOAT_DTYPES, Tensors

_ALL = slice(None)
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def check(scheme: Settings) -> None:
    scales.require(scheme, "bits", 4, 8)
    scales.require(scheme, "is_marlin_format", False)
    scales.require(scheme, "pack_dtype", "int32")
    for field in ("checkpoint_format", "format"):
        scales.require(scheme, field, "gptq", "gptq_v2")


def unpack(layer: Tensors, scheme: Settings) -> None:
    """The bits and the size of a group come from the shapes, since layers may differ in them."""
    if "qweight" not in layer:
        return
    packed, zeros, scale = take_qweight(layer)
    groups, outputs = scale.shape
    bits = 32 * zeros.shape[-1] // outputs
    if bits not in _ONE_IN_EACH_FIELD:
        raise SetupError(
            f"{packed.key} has {bits} bits for each weight, and only 4 and 8 are served"
        )
    inputs = packed.shape[0] * 32 // bits
    scales.check_shape(packed, (packed.shape[0], outputs))
    scales.check_shape(zeros, (groups, outputs * bits // 32))
    group_size = scheme.get("group_size")
    if not (isinstance(group_size, int) and -(-inputs // (group_size or 1)) == groups):
        group_size = -(-inputs // groups)
    # The first version subtracts one from each zero point after packing them, so a zero borrows
    # from its neighbour. Adding the ones to the whole word undoes that.
    is_v2 = "gptq_v2" in (scheme.get("checkpoint_format"), scheme.get("format"))
    correction = 0 if is_v2 else _ONE_IN_EACH_FIELD[bits]

    def read_zero_points(rows: slice) -> Tensor:
        words = (zeros.read().long() + correction).to(torch.int32)
        return scales.unpack_bits(words, bits).T[rows]

    layer["weight"] = IntegerMatrix(
        f"GPTQ int{bits}",
        (outputs, inputs),
        bits,
        group_size,
        read_codes=lambda rows: scales.unpack_bits(packed.read(_ALL, rows).T, bits),
        read_scales=lambda rows: scale.read(_ALL, rows).T,
        read_zero_points=read_zero_points,
        group_indexes=layer.pop("g_idx", None),
    ).stored(packed, FLOAT_DTYPES[scale.dtype])
