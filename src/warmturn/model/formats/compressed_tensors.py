"""compressed-tensors, which llm-compressor writes: FP8, NVFP4, MXFP4, and integers of 4 or 8 bits.

Each layer's form is told from its tensors, so the config's targets need not be matched.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from warmturn.errors import SetupError
from warmturn.model.formats import scales
from warmturn.model.formats.fp4 import mxfp4_matrix, nvfp4_matrix
from warmturn.model.formats.fp8 import unpack_fp8
from warmturn.model.formats.integers import IntegerMatrix
from warmturn.model.settings import Settings
from warmturn.model.stored import FLOAT_DTYPES, Stored, Tensors

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def check(scheme: Settings) -> None:
    scales.require(scheme, "format", *_FORMATS)
    scales.require(scheme, "transform_config", {})  # Its rotations would have to run too.
    scales.require(scheme.get("sparsity_config") or {}, "format", "dense")
    for weights in _weight_schemes(scheme):
        scales.require(weights, "num_bits", 4, 8)


def unpack(layer: Tensors, scheme: Settings) -> None:
    packed = layer.pop("weight_packed", None) or layer.get("weight")
    if not packed:
        return
    if packed.dtype in ("I32", "I8"):
        layer["weight"] = _integer_matrix(layer, packed, scheme)
    elif packed.dtype == "U8" and "weight_global_scale" in layer:
        factors = scales.take(layer, "weight_scale", packed, ["F8_E4M3"])
        scale = scales.take(layer, "weight_global_scale", packed, FLOAT_DTYPES)
        layer["weight"] = nvfp4_matrix(packed, factors, scale, divides=True)
    elif packed.dtype == "U8":
        layer["weight"] = mxfp4_matrix(packed, scales.take(layer, "weight_scale", packed, ["U8"]))
    else:
        layer["weight"] = packed
        unpack_fp8(layer, [each.get("block_structure") for each in _weight_schemes(scheme)])


def _weight_schemes(scheme: Settings) -> Iterator[Settings]:
    groups = (scheme.get("config_groups") or {}).values()
    return (each["weights"] for each in groups if isinstance(each, dict) and each.get("weights"))


def _integer_matrix(layer: Tensors, packed: Stored, scheme: Settings) -> Stored:
    """Codes and zero points are signed. Packed into words, they have the middle code added."""
    scale = scales.take(layer, "weight_scale", packed, FLOAT_DTYPES)
    if len(packed.shape) != 2:
        raise SetupError(
            f"{packed.key} is {packed.shape}: integer experts must be stored one by one"
        )
    outputs, inputs = packed.shape
    bits = 8
    if packed.dtype == "I32":
        words = inputs
        inputs = int(scales.take(layer, "weight_shape", packed, ["I64", "I32"]).read()[-1])
        bits = 4 if words == -(-inputs // 8) else 8
        scales.check_shape(packed, (outputs, -(-inputs * bits // 32)))
    groups = scale.shape[1] if len(scale.shape) == 2 else 1
    scales.check_shape(scale, (outputs, groups), (outputs,), (1,), ())
    stated = [each.get("group_size") or 0 for each in _weight_schemes(scheme)]
    fitting = [size for size in stated if size > 0 and -(-inputs // size) == groups]
    zero_points = layer.pop("weight_zero_point", None)

    def unsigned(values: Tensor) -> Tensor:
        if values.dtype == torch.int32:
            return scales.unpack_bits(values, bits)
        return (values.short() + (1 << bits - 1)).to(torch.uint8)

    def read_zero_points(rows: slice) -> Tensor:
        assert zero_points
        by_group = unsigned(zero_points.read().reshape(-1, groups).T)  # It is packed along outputs.
        return by_group.T[:outputs].expand(outputs, -1)[rows]

    return IntegerMatrix(
        f"int{bits}",
        (outputs, inputs),
        bits,
        fitting[0] if fitting else -(-inputs // groups),
        read_codes=lambda rows: unsigned(packed.read(rows)),
        read_scales=lambda rows: scale.read().reshape(-1, groups).expand(outputs, -1)[rows],
        read_zero_points=read_zero_points if zero_points else None,
        group_indexes=layer.pop("weight_g_idx", None),
    ).stored(packed, FLOAT_DTYPES[scale.dtype])
