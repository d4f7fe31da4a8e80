"""MXFP4 as gpt-oss is published: `NAME_blocks` and `NAME_scales` for each stack of experts."""

from warmturn.model.formats import scales
from warmturn.model.formats.fp4 import mxfp4_matrix
from warmturn.model.settings import Settings
from warmturn.model.stored import Tensors


def check(scheme: Settings) -> None:
    """It has no options."""


def unpack(layer: Tensors, scheme: Settings) -> None:
    for name in [each.removesuffix("_blocks") for each in layer if each.endswith("_blocks")]:
        packed = scales.take(layer, f"{name}_blocks", layer[f"{name}_blocks"], ["U8"])
        layer[name] = mxfp4_matrix(packed, scales.take(layer, f"{name}_scales", packed, ["U8"]))
