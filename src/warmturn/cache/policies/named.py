"""From `--policy` to a policy."""

import logging
from collections.abc import Callable

from warmturn.cache.policies.adaptive import Adaptive
from warmturn.cache.policies.custom import Custom
from warmturn.cache.policies.lru import Lru, LruInterval
from warmturn.cache.policy import EvictionPolicy
from warmturn.errors import SetupError

log = logging.getLogger(__name__)

POLICIES: dict[str, Callable[[], EvictionPolicy]] = {
    "adaptive": Adaptive,
    "lru": Lru,
    "lru-interval": LruInterval,
}


def make_policy(name: str, is_strict: bool = False) -> EvictionPolicy:
    """Makes the named policy. A fault in a user's is raised if `is_strict`, or else logged."""

    def on_fault(error: SetupError) -> None:
        if is_strict:
            raise error
        log.error("%s. The least recently used goes first from now on", error)

    if name in POLICIES:
        return POLICIES[name]()
    if isinstance(name, str) and name.rpartition(":")[0].endswith(".py"):
        return Custom(name, on_fault)
    raise SetupError(
        f"--policy must be one of {', '.join(POLICIES)} or FILE.py:Class, not {name!r}"
    )
