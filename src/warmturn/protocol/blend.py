"""The field `cache_blend`, which asks for CacheBlend."""

from typing import Any

from warmturn.errors import RequestError

DEFAULT_SHARE = 0.15


def read_share(given: Any) -> float | None:
    """The share of tokens to recompute, or None if the request does not blend."""
    if given is None or isinstance(given, bool):
        return DEFAULT_SHARE if given else None
    if not (isinstance(given, int | float) and 0 <= given <= 1):
        raise RequestError(
            "cache_blend must be true, false, or the share of tokens to recompute as a number "
            f"from 0 to 1, not {given!r:.100}",
            param="cache_blend",
        )
    return float(given)
