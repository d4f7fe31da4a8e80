"""Reads and checks `--speculative-config`."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from warmturn.errors import SetupError

LONGEST_DRAFT = 64
_Length = Annotated[int, msgspec.Meta(ge=1, le=LONGEST_DRAFT)]
_WITH_A_CHECKPOINT = ("draft_model", "eagle3", "dflash", "dspark")
_MIN_CONFIDENCE = 0.1
_VLLM_MTP_NAMES = (
    *("deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "kimi_k3_mtp", "nemotron_h_mtp"),
    *("qwen3_5_mtp", "qwen3_next_mtp", "step3p5_mtp"),
)
_VLLM_NAMES = dict.fromkeys(_VLLM_MTP_NAMES, "mtp") | {"[ngram]": "ngram"}


class SpeculativeConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The value of `--speculative-config`."""

    method: Literal["ngram", "draft_model", "mtp", "eagle3", "dflash", "dspark"]
    model: str | None = None
    quantization: Literal["int8", "int4"] | None = None
    num_speculative_tokens: _Length | None = None
    prompt_lookup_min: _Length | None = None
    prompt_lookup_max: _Length | None = None
    min_confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    adaptive: bool = True

    @property
    def longest_draft(self) -> int:
        return self.num_speculative_tokens or (8 if self.method == "ngram" else 3)

    @property
    def least_confidence(self) -> float:
        return _MIN_CONFIDENCE if self.min_confidence is None else self.min_confidence

    @property
    def lookup(self) -> tuple[int, int]:
        """The shortest match that counts, and the longest that is looked for."""
        most = self.prompt_lookup_max or max(8, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(2, most), most

    def __post_init__(self) -> None:
        has_checkpoint = self.method in _WITH_A_CHECKPOINT
        for name in ("model", "quantization", "min_confidence"):
            if getattr(self, name) is not None and not has_checkpoint:
                raise ValueError(f"{name} is not for the method {self.method}")
        for name in ("prompt_lookup_min", "prompt_lookup_max"):
            if getattr(self, name) is not None and self.method != "ngram":
                raise ValueError(f"{name} is only for the method ngram")
        if has_checkpoint and not self.model:
            raise ValueError(f"the method {self.method} needs a model")
        if self.lookup[0] > self.lookup[1]:
            raise ValueError("prompt_lookup_min is more than prompt_lookup_max")


def read_speculation(given: str | Mapping[str, Any]) -> SpeculativeConfig:
    """Takes JSON or a mapping, and accepts vLLM's names for the methods."""
    try:
        fields = msgspec.convert(json.loads(given) if isinstance(given, str) else given, dict)
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in fields.keys() & {"method", "model"}:
            fields[name] = _VLLM_NAMES.get(str(fields[name]), str(fields[name]))
        if fields.get("model") == "ngram" == fields.get("method", "ngram"):
            fields["method"] = fields.pop("model")
        if "model" in fields:
            fields.setdefault("method", "draft_model")
        return msgspec.convert(fields, SpeculativeConfig)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--speculative-config is not valid: {error}") from error
