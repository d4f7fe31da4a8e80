"""Writes quantised checkpoints with the libraries that define their formats.

Each function takes a float matrix, and gives its tensors and the weights that they stand for.
"""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import models


def fine_grained_fp8(weight, scale_fmt=None):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = SimpleNamespace(weight_block_size=(16, 64), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scale = Fp8Quantize(quantizer)._quantize_one("x.weight", weight).values()
    decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.float32)
    return {"weight": codes, "weight_scale_inv": scale}, decoded


def compressed(weight, name, **weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, (rows, columns) = QuantizationArgs(**weights), weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    height = rows if args.strategy == "tensor" else height
    blocks = weight.view(rows // height, height, -1, width)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    whole = generate_gparam(weight.min(), weight.max()) if name.startswith("nvfp4") else None
    scale, zero = calculate_qparams(low, high, args, global_scale=whole)
    if args.strategy == "tensor":
        scale, zero = scale.reshape(1), zero.reshape(1)
    if whole is None:
        scale = scale.bfloat16().float()
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    state |= {} if whole is None else {"weight_global_scale": whole}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    tensors = BaseCompressor.get_value_from_registry(name).compress(state, scheme)
    if tensors["weight_scale"].dtype == torch.float32:
        tensors["weight_scale"] = scale.bfloat16()
    codes = quantize(weight, scale, zero, args, global_scale=whole)
    decoded = dequantize(codes, scale, zero, args, torch.float32, global_scale=whole)
    return tensors | {"input_scale": torch.ones(1)}, decoded


def modelopt_nvfp4(weight):
    NVFP4QTensor = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scale, whole = NVFP4QTensor.quantize(weight, 16)
    decoded = packed.dequantize(
        torch.float32, scale=scale, double_scale=whole, block_sizes={-1: 16}
    )
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": whole}
    return tensors, decoded


def modelopt_fp8(weight):
    FP8QTensor = pytest.importorskip("modelopt.torch.quantization.qtensor").FP8QTensor
    packed, scale = FP8QTensor.quantize(weight)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale.reshape(())}
    return tensors, packed.dequantize(torch.float32, scale=scale)


def _with_zero_points(weight, bits, group_size):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.clone()
    groups = weight.view(len(weight), -1, group_size)
    scale = ((groups.amax(2) - groups.amin(2)) / (2**bits - 3)).half().float()
    return linear, scale, (-groups.amin(2) / scale).round() + 1


def gptq(weight, bits=4, group_size=32, act_order=False):
    QuantLinear = pytest.importorskip("auto_round_extension.torch.qlinear_torch_zp").QuantLinear
    columns = weight.shape[1]
    groups = torch.arange(columns, dtype=torch.int32) // group_size
    groups = groups[torch.randperm(columns)] if act_order else groups
    parts, decoded = [], []
    for rows in weight.split(columns):  # With g_idx it cannot run more outputs than inputs.
        layer = QuantLinear(bits, group_size, columns, len(rows), bias=False)
        layer.pack(*_with_zero_points(rows, bits, group_size), device="cpu")
        parts.append({name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")})
        layer.g_idx, layer.scales = groups, layer.scales.float()
        decoded.append(layer(torch.eye(columns)).T)
    tensors = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
    return tensors | {"g_idx": groups}, torch.cat(decoded)


def awq(weight, group_size=64):
    utils = pytest.importorskip("auto_round.export.export_to_awq.utils")
    linear, scale, zeros = _with_zero_points(weight, 4, group_size)
    layer = utils.WQLinear_GEMM.from_linear(
        linear, 4, group_size, scales=scale.T.contiguous(), zeros=zeros.T.contiguous(), device="cpu"
    )
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    decoded = utils.dequantize_gemm(
        layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size
    )
    return tensors, decoded.T


def _compressed(name, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}
    return partial(compressed, name=name, **weights), config


_INT4, _FP8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "float"}
_FP4 = {"num_bits": 4, "type": "float"}
FORMATS = {  # Each with its quantization_config.
    "fp8": (fine_grained_fp8, {"quant_method": "fp8", "weight_block_size": [16, 64]}),
    "fp8 with powers of two": (
        partial(fine_grained_fp8, scale_fmt="ue8m0"),
        {"quant_method": "fp8", "weight_block_size": [16, 64], "scale_fmt": "ue8m0"},
    ),
    "fp8 by row": _compressed("float-quantized", **_FP8, strategy="channel"),
    "fp8 by tensor": _compressed("float-quantized", **_FP8, strategy="tensor"),
    "fp8 by block": _compressed(
        "float-quantized", **_FP8, strategy="block", block_structure=[16, 128]
    ),
    "w4a16": _compressed("pack-quantized", **_INT4, strategy="group", group_size=128),
    "w4a16 with zero points": _compressed(
        "pack-quantized", **_INT4, strategy="group", group_size=32, symmetric=False
    ),
    "w8a16": _compressed("pack-quantized", num_bits=8, type="int", strategy="channel"),
    "w8a8 with zero points": _compressed(
        "int-quantized", num_bits=8, type="int", strategy="channel", symmetric=False
    ),
    "nvfp4": _compressed(
        "nvfp4-pack-quantized",
        **_FP4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype="torch.float8_e4m3fn",
    ),
    "mxfp4": _compressed(
        "mxfp4-pack-quantized", **_FP4, strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
    "modelopt nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt fp8": (modelopt_fp8, {"quant_algo": "FP8"}),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "gptq int8": (partial(gptq, bits=8), {"quant_method": "gptq", "bits": 8, "group_size": 32}),
    "gptq with act order": (
        partial(gptq, act_order=True),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
}


def save_quantised(
    model, name, folder, multiple=128, skips=("embed", "lm_head", "gate.", "0.self_attn.k_")
):
    """Saves the model in `folder / "quantised"`, and its decoded weights in `folder / "decoded"`.

    One matrix stays as floats beside the quantised ones that it is multiplied together with.
    """
    quantise, scheme = FORMATS[name]
    torch.manual_seed(0)
    paths = [models.save(model, folder / each) for each in ("quantised", "decoded")]
    decoded = load_file(paths[0] / "model.safetensors")
    stored = dict(decoded)
    for key, weight in list(decoded.items()):
        fits = weight.ndim == 2 and weight.shape[0] % 32 == weight.shape[1] % multiple == 0
        if fits and not any(each in key for each in skips):
            tensors, decoded[key] = quantise(stored.pop(key))
            stored |= {key.removesuffix("weight") + last: each for last, each in tensors.items()}
    for path, tensors in zip(paths, (stored, decoded), strict=True):
        own = {key: each.detach().contiguous().clone() for key, each in tensors.items()}
        save_file(own, path / "model.safetensors", {"format": "pt"})
    config = json.loads((paths[0] / "config.json").read_text())
    (paths[0] / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return paths
