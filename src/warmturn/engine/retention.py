"""Tells the eviction policies what is known of a conversation's future."""

from collections.abc import Hashable

from warmturn.cache.checkpoint import Rank
from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.policies.hinted import Hinted, Protection
from warmturn.cache.prefix_cache import PrefixCache
from warmturn.cache.tree import Ids, common_prefix
from warmturn.kernels.step import PAGE_TOKENS
from warmturn.offload.manager import OffloadManager
from warmturn.workload.tracing import Tracer

PROTECTED_SHARE = 0.5  # Hints can protect at most this much of the KV cache.


class Retention:
    """Moves one model's cached histories to the front or the back of the eviction order."""

    def __init__(
        self, cache: PrefixCache, policy: Hinted, offload: OffloadManager, tracer: Tracer | None
    ):
        self._cache = cache
        self._policy = policy
        self._indexes = [tier.index for tier in offload.local_tiers]
        self._tracer = tracer

    def retire(self, keys: TokenKeys, after: int, now_s: float, every_tier: bool = True) -> None:
        """Makes a history's checkpoints past a position the first to be evicted."""
        if after >= len(keys.ids) - 1:
            return
        for index in self._indexes if every_tier else ():
            index.retire(keys, after)
        self._cache.mark(keys.ids[:after], keys.salt)  # This keeps the KV before that position.
        self._policy.retire(self._cache.checkpoints(keys.ids, keys.salt, after))
        if self._tracer:
            self._tracer.told(keys, now_s, retired_after=after)

    def expect(self, keys: TokenKeys, return_in_s: float, now_s: float) -> None:
        """Tells every tier when the client of a history has said that it will be back."""
        for cache in (self._cache, *(index.cache for index in self._indexes)):
            cache.expect(keys.ids, keys.salt, return_in_s, now_s)
        if self._tracer:
            self._tracer.told(keys, now_s, return_in_s=return_in_s)

    def protect(
        self, owner: Hashable, histories: list[Ids], salt: str | None, after: int, until_s: float
    ) -> None:
        """Makes the ends of those histories, past a position, the last to leave the device."""
        found = [each for ids in histories for each in self._cache.checkpoints(ids, salt, after)]
        if ends := list(dict.fromkeys(each for each in found if each.rank <= Rank.LAST_MESSAGE)):
            size_bytes = self._size_bytes(histories, len(ends))
            self._policy.protect(owner, Protection(ends, until_s, size_bytes))

    def unprotect(self, owner: Hashable) -> None:
        self._policy.unprotect(owner)

    def expire(self, now_s: float) -> None:
        """Ends the protection of conversations that are overdue."""
        self._policy.expire(now_s)

    def _size_bytes(self, histories: list[Ids], checkpoints: int) -> int:
        """The most that those checkpoints can keep, if the histories branch from the first."""
        first = histories[0]
        layout = self._cache.layout
        tokens = len(first) + sum(len(ids) - common_prefix(ids, first) for ids in histories)
        window_tokens = min(tokens, checkpoints * (layout.window or 0))
        return (
            layout.size_bytes(StateClass.FULL, tokens + PAGE_TOKENS * checkpoints)
            + layout.size_bytes(StateClass.WINDOW, window_tokens + PAGE_TOKENS * checkpoints)
            + layout.recurrent_bytes * checkpoints
        )
