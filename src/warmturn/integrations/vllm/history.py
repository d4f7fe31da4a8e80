"""What has been computed before, as a cache that is too large to miss. It explains the misses of
the real ones, and knows where prompts part."""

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
_CHECKPOINT_TOKENS = 64  # that one is taken to weigh
_REMEMBERED_TURNS = 1 << 14


class PromptHistory:
    def __init__(self, groups: CacheGroups):
        self._groups = groups
        layout = Layout(1, recurrent_bytes=_CHECKPOINT_TOKENS * groups.outline.has_checkpoints)
        store = CountingStore(layout, _REMEMBERED_TOKENS)
        self._cache = PrefixCache(layout, store, Lru(), _REMEMBERED_TOKENS // 4)
        self._conversations = FIFOCache[Turn, int](_REMEMBERED_TURNS)
        self._numbers = count(1)

    def begin(self, line: TokenKeys, now_s: float) -> tuple[Turn, int]:
        """Its turn, and the number of the conversation that it seems to go on with."""
        last = self._match(line, len(line.ids)).last
        number = self._conversations.get(last.turn) if last and last.turn else None
        turn = self._cache.begin(line.ids, line.salt, len(line.ids) - 1, now_s)
        number = (turn.habit.returns and number) or next(self._numbers)
        self._conversations[turn] = number
        return turn, number

    def add(self, turn: Turn, line: TokenKeys, computed: int, offers: Offers) -> None:
        match = self._match(line, computed)
        lease = self._cache.acquire_full_kv(match, min([match.held, *offers]), line.salt, turn)
        self._cache.commit(lease, line.ids[:computed], dict.fromkeys(offers, Rank.END))
        self._cache.release(lease)

    def end(self, turn: Turn, line: TokenKeys, computed: int, ending: Ending, now_s: float) -> None:
        self._cache.end(turn, line.ids[:computed], line.salt, ending, now_s)

    def fork(self, line: TokenKeys, length: int) -> int:
        """The last place where a checkpoint would serve both this prompt and an earlier one."""
        return self._groups.floor(min(self._match(line, length).known, length - 1))

    def causes(
        self,
        line: TokenKeys,
        length: int,
        position: int,
        found: list[LookupResult],
        failed_until: int,
    ) -> dict[str, int]:
        """Of the tokens past the position that a prompt resumed at."""
        match, floor = self._match(line, length), self._groups.floor
        stored = min((each.stored for each in found), default=0)
        held = min((each.held for each in found), default=0)
        failed_until = max([failed_until, *(each.failed_until for each in found)])
        evicted = floor(match.resume)
        computed = causes(position, length, failed_until, stored, held, evicted)
        position = length - computed["new"]
        # No cache could have had these: vLLM takes state only at the ends of some blocks.
        ends = {"no_checkpoint": floor(min(match.known, length - 1)), "partial_block": match.known}
        for cause, end in ends.items():
            tokens = max(0, end - position)
            computed[cause], position = computed.get(cause, 0) + tokens, position + tokens
        return computed | {"new": length - position}

    def clear(self) -> None:
        self._cache.clear()

    def _match(self, line: TokenKeys, length: int) -> Match:
        return self._cache.lookup(line.ids[:length], line.salt, limit=length - 1)
