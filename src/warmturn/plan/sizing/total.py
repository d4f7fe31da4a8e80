"""Adds a model's layers up, over all tensor-parallel ranks."""

import math
from dataclasses import dataclass
from fractions import Fraction

from warmturn.cache.kv_format import SCALE_BYTES, KvFormat
from warmturn.cache.layout import Layout, block_bytes_per_token
from warmturn.errors import SetupError
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.plan.sizing import depth, source, stack, vllm
from warmturn.plan.sizing.config import ConfigFields
from warmturn.plan.sizing.families import CONV_DTYPES
from warmturn.plan.sizing.mixers import DTYPE_BYTES, LayerSize

# The planner's plain `fp8` is vLLM's, which has no scale for each token. The server's has them.
_SERVED_AS = {"int8": "int8", "fp8_per_token_head": "fp8"}
_KV_BYTES = {"auto": 2, **DTYPE_BYTES, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_KV_BYTES |= dict.fromkeys(_SERVED_AS, 1)
_FP8_SCALES = (
    "fp8 is counted without scales, as vLLM keeps it. For the fp8 of warmturn serve, which has a "
    "scale for each token and head, give --kv-cache-dtype fp8_per_token_head."
)
_SSM_DTYPE = (
    "SSM state is counted in float32. The config names no dtype for it, so vLLM keeps it in "
    "16 bits by default, and vLLM's block size follows from that."
)


@dataclass(frozen=True)
class Sizing:
    """The size of a model's state, and what else the planner needs from its config."""

    model_type: str
    layout: Layout  # in bytes over all ranks
    replay_tokens: int | None  # that rebuild a window exactly, if any do
    vllm_block_tokens: int  # vLLM's checkpoints fall on multiples of this
    block_bytes: int  # to a multiple of which the server pads a page, or 1 if none needs it
    max_positions: int | None
    doubling_tokens: int | None  # the position at which a token costs twice as much to prefill
    notes: tuple[str, ...]  # what a user must know of how it was counted


def planned_dtype(served: str) -> str:
    """The planner's name for one of the server's KV dtypes."""
    return next((planned for planned, own in _SERVED_AS.items() if own == served), served)


def read_sizing(model: str, kv_cache_dtype: str = "auto", tensor_parallel_size: int = 1) -> Sizing:
    """`model` is a config file, a folder that holds `config.json`, or a Hugging Face id."""
    if kv_cache_dtype not in _KV_BYTES:
        raise SetupError(
            f"the KV cache dtype {kv_cache_dtype!r} is not one of {', '.join(_KV_BYTES)}"
        )
    if tensor_parallel_size < 1:
        raise SetupError(f"the tensor-parallel size must be 1 or more, not {tensor_parallel_size}")
    outer = ConfigFields(source.read_json(model))
    kv_bytes = _KV_BYTES[kv_cache_dtype]
    try:
        family, config = stack.text_config(outer)
        layers = stack.read_layers(family, config, tensor_parallel_size)
        conv_dtype = CONV_DTYPES.get(outer.get("model_type"), "bfloat16")
        layout = _layout(layers, kv_cache_dtype, conv_dtype, tensor_parallel_size)
        max_positions = _max_positions(config)
    except SetupError as error:
        raise SetupError(f"{model}: {error}") from None
    notes = [note for layer in layers for note in layer.notes]
    notes += [_SSM_DTYPE for layer in layers if layer.ssm and not layer.ssm_dtype]
    notes += [_FP8_SCALES] if kv_cache_dtype == "fp8" else []
    # Each sliding layer widens what the tail depends on. Recurrent state cannot go back at all.
    replay_tokens = sum(layer.window_tokens - 1 for layer in layers if layer.window_tokens)
    return Sizing(
        outer.get("model_type"),
        layout,
        replay_tokens=None if layout.recurrent_bytes else replay_tokens or None,
        vllm_block_tokens=vllm.block_tokens(layers, kv_bytes),
        block_bytes=tensor_parallel_size * _block_bytes(layers, kv_cache_dtype),
        max_positions=max_positions,
        doubling_tokens=depth.doubling_tokens(family, config),
        notes=tuple(dict.fromkeys(notes)),
    )


def _scale_bytes(layers: list[LayerSize], dtype: str) -> Fraction:
    """Each value's share of the scales of quantised KV."""
    head_dims = [layer.head_dim for layer in layers if layer.head_dim]
    if dtype not in _SERVED_AS or not head_dims:
        return Fraction(0)
    return Fraction(SCALE_BYTES, KvFormat.for_heads(_SERVED_AS[dtype], head_dims).values_per_scale)


def _layout(layers: list[LayerSize], kv_dtype: str, conv_dtype: str, ranks: int) -> Layout:
    value_bytes = _KV_BYTES[kv_dtype] + _scale_bytes(layers, kv_dtype)
    part_bytes = SCALE_BYTES if kv_dtype in _SERVED_AS else 0
    full = sum(layer.full * value_bytes + layer.full_parts * part_bytes for layer in layers)
    window = sum(layer.window * value_bytes + layer.window_parts * part_bytes for layer in layers)
    recurrent = sum(layer.recurrent_bytes("float32", conv_dtype) for layer in layers)
    layout = Layout(
        full_bytes_per_token=math.ceil(ranks * full),
        window_bytes_per_token=math.ceil(ranks * window),
        window=max((layer.window_tokens for layer in layers if layer.window_tokens), default=None),
        recurrent_bytes=ranks * recurrent,
    )
    if layout == Layout(0):
        raise SetupError("no layer keeps any state")
    return layout


def _block_bytes(layers: list[LayerSize], kv_dtype: str) -> int:
    """The size of the server's pool block on one rank, or 1 if pages need no padding. Only a page
    of window KV that holds parts can end inside a block."""
    if not any(layer.window_parts for layer in layers):
        return 1
    return PAGE_TOKENS * block_bytes_per_token(_layout(layers, kv_dtype, "float32", ranks=1))


def _max_positions(config: ConfigFields) -> int | None:
    """YaRN may be added to a config whose `max_position_embeddings` stays as it was."""
    names = ("max_position_embeddings", "model_max_length")
    if not config.has(*names):
        return None
    positions = config.size(*names)
    rope = config.section("rope_scaling", "rope_parameters")
    if rope.get("rope_type", "type") != "yarn" or not rope.has("factor"):
        return positions
    if not isinstance(factor := rope.get("factor"), int | float) or not 0 < factor < 2**40:
        raise rope.error("factor", "must be a number above 0")
    name = "original_max_position_embeddings"
    return max(positions, int(factor * (rope.size(name) if rope.has(name) else positions)))
