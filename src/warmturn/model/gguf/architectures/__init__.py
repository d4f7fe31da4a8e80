"""For each `general.architecture`, the function that undoes llama.cpp's conversion of it."""

from collections.abc import Callable

from warmturn.model.gguf.architectures import llama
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
}
