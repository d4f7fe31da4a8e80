"""The connector's options, and what it needs of vLLM's."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from warmturn.errors import SetupError
from warmturn.offload.options import TierOptions
from warmturn.sizes import parse_size

log = logging.getLogger(__name__)

OLDEST = (0, 28)
NEWEST = (0, 36)
_SHOWS_TABLES = (0, 32)  # From this release, a step shows a connector its requests' blocks.
# Before this release, a prefill that starts on a match unit inside a block can run past the block's
# end in one step. vLLM may then cache the state that it started from as that of the block's end.
_TRUSTS_MATCH_UNIT = (0, 36)


@dataclass(frozen=True, kw_only=True)
class ConnectorOptions(TierOptions):
    """The options in `kv_connector_extra_config`."""

    trace_log: str | None = None
    weights_id: str | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        known = [each.name for each in fields(cls)]
        # vLLM logs its configuration, so a URL with a password is better kept out of it.
        given = {"remote_cache": os.environ.get("WARMTURN_REMOTE_CACHE") or None} | given
        for name, value in given.items():
            if name not in known:
                raise SetupError(f"there is no option {name!r}, only {', '.join(known)}")
            is_size = name in ("host_cache", "disk_cache") and type(value) is int
            if not (is_size or value is None or (isinstance(value, str) and value)):
                raise SetupError(f"{name} must be a string that is not empty")
        options = cls(**{name: value for name, value in given.items() if value is not None})
        if not options.has_lower_tiers:
            raise SetupError("it needs a tier: give host_cache, disk_dir or remote_cache")
        return options

    @property
    def is_lasting(self) -> bool:
        """Whether a record can be read by another process than the one that wrote it."""
        return self.disk_dir is not None or self.remote_cache is not None

    def of_rank(self, rank: int, ranks: int, replica: int) -> Self:
        """The options for one rank, which has a share of each size, and its own folder."""
        own = self
        if self.host_cache is not None:
            own = replace(own, host_cache=parse_size(self.host_cache) // ranks)
        if self.disk_dir is not None:
            part = f"rank-{replica * ranks + rank}" if replica or ranks > 1 else ""
            folder = Path(self.disk_dir) / part
            own = replace(own, disk_dir=folder, disk_cache=self.disk_bytes // ranks)
        return own


@contextmanager
def starting() -> Iterator[None]:
    """Names the connector in a refusal, and spells options as its configuration does."""
    try:
        yield
    except SetupError as error:
        message = str(error)
        for each in fields(ConnectorOptions):
            message = message.replace("--" + each.name.replace("_", "-"), each.name)
        raise SetupError(f"WarmturnConnector: {message}") from error.__cause__


def check_version(version: str) -> None:
    """Before 0.28, vLLM takes it that a connector loads recurrent state on every hit of its own."""
    release = _release(version)
    supported = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release and release < OLDEST:
        raise SetupError(f"it needs vLLM {supported}, and this is {version}")
    if not release or release > NEWEST:
        log.warning("WarmturnConnector was written for vLLM %s, and this is %s", supported, version)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def checkpoint_alignment(version: str, config: Any, kv_cache_config: Any) -> int | None:
    """The multiples at which recurrent state can be had inside a block, or None if it cannot.

    With `--prefix-match-unit`, vLLM sets such state aside itself. Otherwise it must be copied
    between two steps, which is cheap on a CPU but would leave an accelerator idle.
    """
    release = _release(version)
    if release < _SHOWS_TABLES or config.speculative_config:
        return None
    if release < _TRUSTS_MATCH_UNIT and config.cache_config.prefix_match_unit:
        return None
    unit: int | None = kv_cache_config.cache_hit_alignment_tokens
    if unit and unit < config.cache_config.block_size:
        return unit
    return 1 if config.device_config.device_type == "cpu" else None


def check_config(config: Any, options: ConnectorOptions) -> None:
    parallel = config.parallel_config
    cache = config.cache_config
    split = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    refusals = {
        # Only then does vLLM keep a load off blocks that a step in flight still writes.
        'kv_role must be "kv_both"': config.kv_transfer_config.kv_role != "kv_both",
        "it needs --enable-prefix-caching": not cache.enable_prefix_caching,
        "pipeline parallelism is not supported": parallel.pipeline_parallel_size > 1,
        "context parallelism is not supported": split > 1,
        # It takes a block's reference count for the number of requests that share the block.
        "it needs --disable-cascade-attn": (
            not getattr(config.model_config, "disable_cascade_attn", True)
        ),
        "--use-replayssm is not supported": getattr(cache, "use_replayssm", False),
        "with --weight-transfer-config the weights change, so it can have only host_cache": (
            options.is_lasting and getattr(config, "weight_transfer_config", None)
        ),
    }
    for refusal, applies in refusals.items():
        if applies:
            raise SetupError(refusal)


def check_layout(cache: Any) -> None:
    """From 0.36 a GPU's cache is reserved before it is sized. With some layouts, a worker's tensors
    then have more rows than the cache has blocks."""
    is_extensible = getattr(cache, "enable_extensible_kv_cache", False)
    if is_extensible and not cache.get_resolved_kv_cache_layout().is_block_compact:
        raise SetupError("with this KV cache layout, it needs --no-enable-extensible-kv-cache")


def why_verify_first(policy: str, groups: int, takes_failed_requests: bool) -> str | None:
    """Says why vLLM could not recover from a failed load, or returns None if it could."""
    if groups > 1 and not takes_failed_requests:
        return "this release of vLLM ends when a hybrid model's load fails"
    if policy != "recompute":
        return f'kv_load_failure_policy is "{policy}" and not "recompute"'
    return None
