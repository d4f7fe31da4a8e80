"""How a model is served. `docs/reference/options.md` says what each option means."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warmturn.cache.kv_format import VALUE_BYTES
from warmturn.engine.hold_back import HoldLimits, hold_limits
from warmturn.engine.speculation.config import SpeculativeConfig, read_speculation
from warmturn.errors import SetupError
from warmturn.offload.options import TierOptions
from warmturn.sizes import parse_size

_STEP_TOKENS = 512
_CHOICES = {
    "role": ("both", "prefill", "decode"),
    "kv_cache_dtype": ("auto", *VALUE_BYTES),
    "offload_backend": ("auto", "uva", "prefetch"),
    "window_offload": ("auto", "store", "rebuild"),
}
_RANGES = {
    "threads": (1, 1024),
    "tensor_parallel_size": (1, 64),
    "distributed_timeout_seconds": (1, 2**20),
    "max_model_len": (2, 2**31 - 1),
    "max_num_seqs": (1, 2**16),
    "max_num_batched_tokens": (1, 2**20),
    "prefill_decode_interval": (0, 2**31 - 1),
    "offload_group_size": (0, 2**16),
    "offload_num_in_group": (1, 2**16),
    "offload_prefetch_step": (0, 2**16),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions(TierOptions):
    """The options of `warmturn serve` and `LLM` that concern the engine. They are checked here."""

    revision: str | None = None
    device: str = "auto"
    kernels: str = "auto"
    threads: int | None = None
    tensor_parallel_size: int = 1
    layer_split: bool = False
    distributed_timeout_seconds: int = 60
    kv_cache_dtype: str = "auto"
    device_cache: int | str | None = None
    enable_prefix_caching: bool = True
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    prefill_decode_interval: int = 0
    queue_timeout: float | None = None
    chat_template: str | None = None
    idle_prefill: bool = True
    audit: float = 0.0
    window_offload: str = "auto"
    reuse_inexact: bool = False
    max_hold_back: float | None = None
    trace_log: str | os.PathLike[str] | None = None
    role: str = "both"
    peer_cache: bool = False  # Only a server that has an admin key sets it.
    transfer_config: str | None = None
    quantization: str | None = None
    speculative_config: str | Mapping[str, Any] | None = None
    use_replayssm: bool = False
    offload_backend: str = "auto"
    cpu_offload_gb: float = 0
    offload_group_size: int = 0
    offload_num_in_group: int = 1
    offload_prefetch_step: int = 1
    weight_cache_dir: str | os.PathLike[str] | None = None
    weight_cache: int | str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise self._refusal(name, f"one of {', '.join(choices)}")
        for name in ("device", "kernels"):  # Their values depend on the plug-ins.
            if not isinstance(getattr(self, name), str):
                raise self._refusal(name, "a name")
        if self.quantization not in (None, "int8", "int4"):
            raise self._refusal("quantization", "int8 or int4")
        if self.speculative_config is not None:
            read_speculation(self.speculative_config)
        super().__post_init__()
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            unset = value is None and getattr(EngineOptions, name) is None
            if not (unset or (isinstance(value, int) and low <= value <= high)):
                raise self._refusal(name, f"a whole number from {low} to {high:,}")
        if self.queue_timeout is not None and not self.queue_timeout > 0:
            raise self._refusal("queue_timeout", "more than 0 seconds")
        hold_s = self.max_hold_back
        if not (hold_s is None or (isinstance(hold_s, int | float) and 0 <= hold_s <= 3600)):
            raise self._refusal("max_hold_back", "from 0 to 3,600 seconds")
        if not (isinstance(self.audit, int | float) and 0 <= self.audit <= 1):
            raise self._refusal("audit", "a fraction from 0 to 1")
        if self.device_cache is not None:
            parse_size(self.device_cache)
        if self.role != "both" and not self.enable_prefix_caching:
            raise SetupError(f"--role {self.role} needs prefix caching")
        self._check_weight_offload()
        if self.layer_split and self.tensor_parallel_size == 1:
            raise SetupError("--layer-split needs a --tensor-parallel-size of 2 or more")
        if self.offloads_weights and self.tensor_parallel_size > 1:
            raise SetupError("weight offload cannot be combined with --tensor-parallel-size")

    @property
    def step_tokens(self) -> int:
        """The most tokens in a step. Start-up puts the back end's default in place of None."""
        return self.max_num_batched_tokens or _STEP_TOKENS

    @property
    def offloads_weights(self) -> bool:
        return bool(self.cpu_offload_gb or self.offload_group_size)

    @property
    def prefetches_weights(self) -> bool:
        return self.offload_backend == "prefetch" or self.offload_group_size > 0

    @property
    def speculation(self) -> SpeculativeConfig | None:
        given = self.speculative_config
        return None if given is None else read_speculation(given)

    @property
    def prefills_when_idle(self) -> bool:
        return self.idle_prefill and self.enable_prefix_caching and self.role != "decode"

    @property
    def has_lower_tiers(self) -> bool:
        return self.enable_prefix_caching and super().has_lower_tiers

    @property
    def has_peer_tier(self) -> bool:
        return self.peer_cache or self.role != "both"

    @property
    def hold_limits(self) -> HoldLimits:
        """No request is to time out for having been held back."""
        return hold_limits(self.policy, self.max_hold_back, (self.queue_timeout or math.inf) / 2)

    def _check_weight_offload(self) -> None:
        group = self.offload_group_size
        if not (isinstance(self.cpu_offload_gb, int | float) and self.cpu_offload_gb >= 0):
            raise self._refusal("cpu_offload_gb", "a number of GiB, from 0 up")
        if group and self.cpu_offload_gb:
            raise SetupError("give --cpu-offload-gb or --offload-group-size, and not both")
        if group and self.offload_backend == "uva":
            raise SetupError("--offload-backend uva takes --cpu-offload-gb, and not a group size")
        if self.offload_num_in_group > max(1, group):
            raise self._refusal("offload_num_in_group", f"at most --offload-group-size ({group})")
        if self.offload_backend != "auto" and not self.offloads_weights:
            needs = " or --offload-group-size" if self.offload_backend == "prefetch" else ""
            raise SetupError(
                f"--offload-backend {self.offload_backend} needs --cpu-offload-gb{needs}"
            )
        if self.prefetches_weights and not self.offload_prefetch_step:
            raise self._refusal("offload_prefetch_step", "1 or more")
        if self.weight_cache is not None:
            parse_size(self.weight_cache)

    def _refusal(self, name: str, expected: str) -> SetupError:
        flag = "--" + name.replace("_", "-")
        return SetupError(f"{flag} must be {expected}, not {getattr(self, name)!r}")
