"""Which lower tiers there are. `docs/reference/options.md` says what each option means."""

import os
from dataclasses import dataclass, field

from warmturn.cache.policies.named import make_policy
from warmturn.errors import SetupError
from warmturn.offload.backends import remote
from warmturn.sizes import parse_size

DEFAULT_DISK_CACHE = "10GiB"


@dataclass(frozen=True, kw_only=True)
class TierOptions:
    """The options that the server and the vLLM connector share."""

    policy: str = "adaptive"
    host_cache: int | str | None = None
    disk_dir: str | os.PathLike[str] | None = None
    disk_cache: int | str | None = None
    remote_cache: str | None = field(default=None, repr=False)  # it may hold a password

    def __post_init__(self) -> None:
        make_policy(self.policy)
        for size in (self.host_cache, self.disk_cache):
            if size is not None:
                parse_size(size)
        if self.disk_dir == "" or (self.disk_cache is not None and self.disk_dir is None):
            raise SetupError("--disk-dir must name a folder for the disk tier")
        prefixes = tuple(f"{scheme}://" for scheme in remote.schemes())
        if self.remote_cache is not None and not self.remote_cache.startswith(prefixes):
            raise SetupError(f"--remote-cache must begin with one of {', '.join(prefixes)}")

    @property
    def has_lower_tiers(self) -> bool:
        return any(each is not None for each in (self.host_cache, self.disk_dir, self.remote_cache))

    @property
    def disk_bytes(self) -> int:
        return parse_size(DEFAULT_DISK_CACHE if self.disk_cache is None else self.disk_cache)
