"""For each `model_type`, the function that turns its text config into a decoder."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from warmturn.model.decoder import Decoder
from warmturn.model.families import gemma3, gemma4, gpt_oss, granite, kimi_linear, llama, qwen3_5

FAMILIES: dict[str, Callable[[PreTrainedConfig], Decoder]] = {
    "llama": llama.llama,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "smollm3": llama.smollm3,
    "gemma3": gemma3.gemma3,
    "gemma3_text": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "gpt_oss": gpt_oss.gpt_oss,
    "kimi_linear": kimi_linear.kimi_linear,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "granitemoehybrid": granite.granite_hybrid,
}
