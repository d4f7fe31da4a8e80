"""For each `model_type`, the function that turns its text config into a decoder."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from warmturn.model.decoder import Decoder
from warmturn.model.families import (
    deepseek,
    deepseek_v4,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    kimi_linear,
    lfm2,
    llama,
    minimax,
    mistral,
    nemotron_h,
    phi3,
    qwen3_5,
    qwen3_moe,
    step,
)
from warmturn.model.settings import Settings
from warmturn.model.stored import Tensors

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
    "kimi_k3": kimi_linear.kimi_linear,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen3_moe.qwen3_moe,
    "qwen3_vl": llama.qwen3_vl,
    "qwen3_vl_moe": qwen3_moe.qwen3_vl_moe,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoeshared": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "mistral": mistral.mistral,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mistral3": mistral.mistral3,
    "mixtral": mistral.mixtral,
    "phi3": phi3.phi3,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "glm4_moe": glm4_moe.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "deepseek_v3": deepseek.deepseek_v3,
    "deepseek_v32": deepseek.deepseek_v32,
    "deepseek_v4": deepseek_v4.deepseek_v4,
    "deepseek_ref": deepseek_v4.deepseek_v4,
    "glm_moe_dsa": deepseek.glm_moe_dsa,
    "kimi_k2": deepseek.deepseek_v3,
    "kimi_k25": deepseek.deepseek_v3,
    "minimax_m2": minimax.minimax_m2,
    "nemotron_h": nemotron_h.nemotron_h,
    "step3p5": step.step,
    "step3p7": step.step,
}

# For each `model_type` whose published configs transformers misreads, what puts them in its terms.
REWRITES: dict[str, Callable[[Settings], Settings]] = {
    "deepseek_ref": deepseek_v4.sglang_settings,
    "kimi_k2": deepseek.kimi_k2_settings,
    "kimi_k3": kimi_linear.kimi_k3_settings,
    "step3p5": step.step_settings,
    "step3p7": step.step_settings,
}

# For each `model_type` with its own names for tensors, what gives them transformers' names.
TENSOR_REWRITES: dict[str, Callable[[Tensors], Tensors]] = {
    "deepseek_v4": deepseek_v4.tensors,
    "deepseek_ref": deepseek_v4.tensors,
}

# The published class names that do not begin with their `model_type`, up to the word "For".
CLASS_NAMES = {
    "deepseek_ref": "DeepseekV4",
    "kimi_k2": "DeepseekV3",
    "ministral": "Mistral",
    "step3p7": "Step3p7Flash",
}
