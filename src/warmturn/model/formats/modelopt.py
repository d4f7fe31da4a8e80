"""NVIDIA's ModelOpt: FP8, MXFP8 and NVFP4, which one checkpoint may mix."""

from warmturn.model.formats import scales
from warmturn.model.formats.fp4 import nvfp4_matrix
from warmturn.model.formats.fp8 import unpack_fp8
from warmturn.model.settings import Settings
from warmturn.model.stored import FLOAT_DTYPES, Tensors

_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
    *("nvfp4", "w4a16_nvfp4", "mixed_precision"),
)


def check(scheme: Settings) -> None:
    layers = scheme.get("quantized_layers")
    for each in [scheme, *(layers.values() if isinstance(layers, dict) else ())]:
        scales.require(each, "quant_algo", *_ALGORITHMS)


def unpack(layer: Tensors, scheme: Settings) -> None:
    for name, packed in list(layer.items()):
        if packed.dtype == "U8" and "scale" not in name:
            factors = scales.take(layer, f"{name}_scale", packed, ["F8_E4M3"])
            scale = scales.take(layer, f"{name}_scale_2", packed, FLOAT_DTYPES)
            layer[name] = nvfp4_matrix(packed, factors, scale, divides=False)
    unpack_fp8(layer)
