"""Quantised checkpoints in safetensors. `gguf/` reads GGUF files.

A format is a module with two functions, and a line in `FORMATS`. Their `scheme` is the checkpoint's
`quantization_config`, and a layer here is one module, such as a `q_proj`.

- `check(scheme)` raises `SetupError` for a scheme that it cannot honour.
- `unpack(layer, scheme)` takes the tensors of one layer, by the last part of their names. It
  replaces those that make up a quantised matrix with one `Stored` that has a `Coding`.

`fp4.py`, `integers.py` and `scales.py` are not formats. They hold what several formats share.
"""

from collections import defaultdict
from typing import Protocol

from warmturn.errors import SetupError
from warmturn.model.formats import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from warmturn.model.settings import Settings
from warmturn.model.stored import Tensors


class Format(Protocol):
    """What a format's module defines."""

    def check(self, scheme: Settings) -> None: ...

    def unpack(self, layer: Tensors, scheme: Settings) -> None: ...


FORMATS: dict[str, Format] = {  # By `quant_method`.
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
}
# These say how to round activations and KV, which are kept more precisely than that.
_UNUSED = {
    *("input_scale", "input_global_scale", "input_zero_point", "output_scale", "activation_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point"),
}


def format_of(scheme: Settings) -> Format:
    """Raises `SetupError` if weights with that `quantization_config` are not served."""
    # Only ModelOpt and MLX leave the method out.
    method = str(scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else "MLX"))
    if not (found := FORMATS.get(method.lower())):
        raise SetupError(
            f"the quantization method {method} is not supported; "
            f"these methods are: {', '.join(FORMATS)}"
        )
    found.check(scheme)
    return found


def unpack(tensors: Tensors, scheme: Settings | None) -> Tensors:
    """Gives each quantised matrix as one tensor, under the name that a plain one would have."""
    if not scheme:
        return tensors
    stored_format = format_of(scheme)
    layers: dict[str, Tensors] = defaultdict(dict)
    for name, stored in tensors.items():
        last = name.rpartition(".")[2]
        if last not in _UNUSED:
            layers[name.removesuffix(last)][last] = stored
    for prefix, layer in layers.items():
        try:
            stored_format.unpack(layer, scheme)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise SetupError(
                f"the tensors of {prefix[:-1]} do not have their format's shapes"
            ) from error
    return {prefix + last: each for prefix, layer in layers.items() for last, each in layer.items()}
