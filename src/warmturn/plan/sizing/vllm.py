"""The block size that vLLM 0.35 chooses on a GPU when it is given none."""

import math
from fractions import Fraction

from warmturn.plan.sizing.mixers import LayerSize

_DEFAULT_BLOCK_TOKENS = 64
_STATE_DTYPE = "bfloat16"  # Unless the config names one, it follows the weights.


def block_tokens(layers: list[LayerSize], kv_bytes: int) -> int:
    """All pages have one size, so a hybrid's block grows until its page holds a layer's state."""
    multiple = math.lcm(_DEFAULT_BLOCK_TOKENS, *(layer.vllm_multiple_tokens for layer in layers))
    token_bytes = kv_bytes * max(layer.full + layer.window for layer in layers)
    states = [layer.recurrent_bytes(_STATE_DTYPE, _STATE_DTYPE) for layer in layers if layer.ssm]
    if not states or not token_bytes:
        return multiple
    return multiple * math.ceil(Fraction(max(states), multiple * token_bytes))
