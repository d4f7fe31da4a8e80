"""NVIDIA's ModelOpt: FP8, MXFP8 and NVFP4, which one checkpoint may mix."""

from warmturn.model.formats import scales
from warmturn.model.formats.fp4 import unpack_nvfp4
from warmturn.model.formats.fp8 import unpack_fp8
from warmturn.model.settings import Settings
from warmturn.model.stored import Tensors

_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
    *("nvfp4", "w4a16_nvfp4", "mixed_precision"),
)


def check(scheme: Settings) -> None:
    layers = scheme.get("quantized_layers")
    for each in [scheme, *(layers.values() if isinstance(layers, dict) else ())]:
        scales.require(each, "quant_algo", *_ALGORITHMS)


def unpack(layer: Tensors, scheme: Settings) -> None:
    unpack_nvfp4(layer)
    unpack_fp8(layer)
