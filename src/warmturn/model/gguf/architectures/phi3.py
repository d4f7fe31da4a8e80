"""Phi-3 and Phi-4, whose matrices stay fused."""

from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.settings import Settings

_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def phi3(model: Conversion) -> Settings:
    original = model.get("rope.scaling.original_context_length", model.get("context_length"))
    fields = model.partial_rope()
    if "rope_factors_long.weight" in model.tensors:
        model.require("rope.scaling.factor", 0, 1)
        fields["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": model.tensors.pop("rope_factors_long.weight").read().tolist(),
            "short_factor": model.tensors.pop("rope_factors_short.weight").read().tolist(),
            "attention_factor": model.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    else:
        model.require("rope.scaling.type", "none", "linear")
    config = model.config(
        "phi3",
        original_max_position_embeddings=original,
        sliding_window=model.get("attention.sliding_window", 0) or None,
        **fields,
    )
    model.rename(_NAMES, fused_qkv=True)
    return config
