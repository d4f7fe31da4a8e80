"""Remembers what has been computed, in order to explain misses and to find where prompts fork."""

from itertools import count

from cachetools import FIFOCache

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.ending import Ending
from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import Layout
from warmturn.cache.policies.lru import Lru
from warmturn.cache.prefix_cache import Match, PrefixCache
from warmturn.cache.report import causes
from warmturn.cache.store import CountingStore
from warmturn.cache.turn import Turn
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.integrations.vllm.messages import LookupResult

_REMEMBERED_TOKENS = 1 << 24
_CHECKPOINT_TOKENS = 64  # A checkpoint takes the room of so many tokens.
_REMEMBERED_TURNS = 1 << 14


class PromptHistory:
    """A prefix cache that holds no state, and is large enough that it seldom evicts."""

    def __init__(self, groups: CacheGroups):
        self._groups = groups
        layout = Layout(1, recurrent_bytes=_CHECKPOINT_TOKENS * groups.has_checkpoints)
        store = CountingStore(layout, _REMEMBERED_TOKENS)
        self._cache = PrefixCache(layout, store, Lru(), _REMEMBERED_TOKENS // 4)
        self._conversations = FIFOCache[Turn, int](_REMEMBERED_TURNS)
        self._numbers = count(1)

    def begin(self, keys: TokenKeys, now_s: float) -> tuple[Turn, int]:
        """Returns the prompt's turn, and the number of the conversation that it seems to
        continue."""
        last = self._match(keys, len(keys.ids)).last
        number = self._conversations.get(last.turn) if last and last.turn else None
        turn = self._cache.begin(keys.ids, keys.salt, len(keys.ids) - 1, now_s)
        number = (turn.habit.returns and number) or next(self._numbers)
        self._conversations[turn] = number
        return turn, number

    def add(self, turn: Turn, keys: TokenKeys, computed: int, offers: Offers) -> None:
        match = self._match(keys, computed)
        lease = self._cache.acquire_full_kv(match, min([match.held, *offers]), keys.salt, turn)
        self._cache.commit(lease, keys.ids[:computed], dict.fromkeys(offers, Rank.END))
        self._cache.release(lease)

    def end(self, turn: Turn, keys: TokenKeys, computed: int, ending: Ending, now_s: float) -> None:
        self._cache.end(turn, keys.ids[:computed], keys.salt, ending, now_s)

    def fork(self, keys: TokenKeys, length: int) -> int:
        """The last place where a checkpoint would serve both this prompt and an earlier one."""
        return self._groups.floor(min(self._match(keys, length).known, length - 1))

    def causes(
        self,
        keys: TokenKeys,
        length: int,
        position: int,
        found: list[LookupResult],
        failed_until: int,
    ) -> dict[str, int]:
        """Counts by cause the tokens past `position`, at which the prompt resumed."""
        match = self._match(keys, length)
        floor = self._groups.floor
        stored = min((each.stored for each in found), default=0)
        held = min((each.held for each in found), default=0)
        failed_until = max([failed_until, *(each.failed_until for each in found)])
        evicted = self._groups.floor_to_hit(match.resume)
        computed = causes(position, length, failed_until, stored, held, evicted)
        position = length - computed["new"]
        # No cache could have had these: vLLM gives up its state only at some positions.
        ends = {"no_checkpoint": floor(min(match.known, length - 1)), "partial_block": match.known}
        for cause, end in ends.items():
            tokens = max(0, end - position)
            computed[cause] = computed.get(cause, 0) + tokens
            position = position + tokens
        return computed | {"new": length - position}

    def clear(self) -> None:
        self._cache.clear()

    def _match(self, keys: TokenKeys, length: int) -> Match:
        return self._cache.lookup(keys.ids[:length], keys.salt, limit=length - 1)
