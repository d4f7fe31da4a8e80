"""For each `general.architecture`, the function that undoes llama.cpp's conversion of it."""

from collections.abc import Callable

from warmturn.model.gguf.architectures import (
    deepseek,
    gemma,
    gpt_oss,
    granite,
    kimi_linear,
    lfm2,
    llama,
    minimax,
    nemotron_h,
    phi3,
    qwen3_5,
    step,
)
from warmturn.model.gguf.architectures.common import Conversion
from warmturn.model.settings import Settings

ARCHITECTURES: dict[str, Callable[[Conversion], Settings]] = {
    "llama": llama.llama,
    "smollm3": llama.smollm3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3vl": llama.qwen3,
    "qwen3moe": llama.qwen3_moe,
    "qwen3vlmoe": llama.qwen3_moe,
    "qwen35": qwen3_5.qwen3_5,
    "qwen35moe": qwen3_5.qwen3_5,
    "qwen3next": qwen3_5.qwen3_next,
    "gpt-oss": gpt_oss.gpt_oss,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": deepseek.glm4_moe,
    "deepseek2": deepseek.deepseek_v3,
    "kimi-linear": kimi_linear.kimi_linear,
    "mistral3": llama.mistral3,
    "phi3": phi3.phi3,
    "granite": granite.granite,
    "granitemoe": granite.granite,
    "granitehybrid": granite.granite,
    "nemotron_h": nemotron_h.nemotron_h,
    "nemotron_h_moe": nemotron_h.nemotron_h,
    "lfm2": lfm2.lfm2,
    "lfm2moe": lfm2.lfm2_moe,
    "minimax-m2": minimax.minimax_m2,
    "step35": step.step,
}
