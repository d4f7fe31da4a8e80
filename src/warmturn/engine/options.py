"""How a model is served. `docs/serving.md` says what each option means."""

import math
import os
from dataclasses import dataclass, field

from warmturn.cache.policies.named import make_policy
from warmturn.errors import SetupError
from warmturn.sizes import parse_size

DEFAULT_HOLD_S = 30
_CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "kernels": ("auto", "native", "reference"),
    "kv_cache_dtype": ("auto", "bfloat16", "float32"),
    "window_offload": ("auto", "store", "rebuild"),
}
_SCHEMES = ("redis://", "rediss://", "mooncake://")
_RANGES = {
    "threads": (1, 1024),
    "max_model_len": (2, 2**31 - 1),
    "max_num_seqs": (1, 2**16),
    "max_num_batched_tokens": (1, 2**20),
    "prefill_decode_interval": (0, 2**31 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    kernels: str = "auto"
    threads: int | None = None
    kv_cache_dtype: str = "auto"
    device_cache: int | str | None = None
    policy: str = "adaptive"
    enable_prefix_caching: bool = True
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    prefill_decode_interval: int = 0
    queue_timeout: float | None = None
    chat_template: str | None = None
    idle_prefill: bool = True
    audit: float = 0.0
    host_cache: int | str | None = None
    disk_dir: str | os.PathLike[str] | None = None
    disk_cache: int | str | None = None
    remote_cache: str | None = field(default=None, repr=False)  # it may hold a password
    window_offload: str = "auto"
    max_hold_back: float | None = None
    trace_log: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise self._refusal(name, f"one of {', '.join(choices)}")
        make_policy(self.policy)
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            unset = value is None and getattr(Options, name) is None
            if not (unset or (isinstance(value, int) and low <= value <= high)):
                raise self._refusal(name, f"a whole number from {low} to {high:,}")
        if self.queue_timeout is not None and not self.queue_timeout > 0:
            raise self._refusal("queue_timeout", "more than 0 seconds")
        hold_s = self.max_hold_back
        if not (hold_s is None or (isinstance(hold_s, int | float) and 0 <= hold_s <= 3600)):
            raise self._refusal("max_hold_back", "from 0 to 3,600 seconds")
        if not (isinstance(self.audit, int | float) and 0 <= self.audit <= 1):
            raise self._refusal("audit", "a fraction from 0 to 1")
        for size in (self.device_cache, self.host_cache, self.disk_cache):
            if size is not None:
                parse_size(size)
        if self.disk_dir == "" or (self.disk_cache is not None and self.disk_dir is None):
            raise SetupError("--disk-dir must name a folder for the disk tier")
        if self.remote_cache is not None and not self.remote_cache.startswith(_SCHEMES):
            raise SetupError(f"--remote-cache must begin with one of {', '.join(_SCHEMES)}")

    @property
    def has_lower_tiers(self) -> bool:
        given = (self.host_cache, self.disk_dir, self.remote_cache)
        return self.enable_prefix_caching and any(each is not None for each in given)

    @property
    def longest_hold_s(self) -> float:
        """No request is to time out for having been held back."""
        default_s = DEFAULT_HOLD_S if self.policy == "adaptive" else 0
        hold_s = default_s if self.max_hold_back is None else self.max_hold_back
        return min(hold_s, (self.queue_timeout or math.inf) / 2)

    def _refusal(self, name: str, expected: str) -> SetupError:
        flag = "--" + name.replace("_", "-")
        return SetupError(f"{flag} must be {expected}, not {getattr(self, name)!r}")
