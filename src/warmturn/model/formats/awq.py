"""AWQ's GEMM layout. Tensors are [input, output], with eight outputs to a word."""

from functools import partial

from torch import Tensor

from warmturn.model.formats import scales
from warmturn.model.formats.integers import IntegerMatrix, take_qweight
from warmturn.model.settings import Settings
from warmturn.model.stored import FLOAT_DTYPES, Stored, Tensors

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # AWQ interleaves the outputs within a word.


def check(scheme: Settings) -> None:
    for field in ("bits", "w_bit"):
        scales.require(scheme, field, 4)
    for field in ("version", "format"):
        scales.require(scheme, field, "gemm")
    scales.require(scheme, "zero_point", True, False)


def unpack(layer: Tensors, scheme: Settings) -> None:
    if "qweight" not in layer:
        return
    packed, zeros, scale = take_qweight(layer)
    groups, outputs = scale.shape
    inputs = packed.shape[0]
    scales.check_shape(packed, (inputs - inputs % groups, outputs // 8))
    scales.check_shape(zeros, (groups, outputs // 8))
    layer["weight"] = IntegerMatrix(
        "AWQ int4",
        (outputs, inputs),
        4,
        inputs // groups,
        read_codes=partial(_read_outputs, packed),
        read_scales=lambda rows: scale.read(slice(None), rows).T,
        read_zero_points=partial(_read_outputs, zeros),
    ).stored(packed, FLOAT_DTYPES[scale.dtype])


def _read_outputs(packed: Stored, rows: slice) -> Tensor:
    """Returns [output, input], having read only the words that hold those outputs."""
    start, stop, step = rows.indices(8 * packed.shape[1])
    words = packed.read(slice(None), slice(start // 8, -(-stop // 8)))
    nibbles = scales.unpack_bits(words, 4).view(len(words), -1, 8)[..., _NIBBLE_OF_OUTPUT]
    return nibbles.flatten(1).T[start % 8 : start % 8 + stop - start : step]
