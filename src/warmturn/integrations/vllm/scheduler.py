"""The half in vLLM's scheduler. It knows requests and blocks, and asks the ranks for all else."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from warmturn.cache.checkpoint import Rank
from warmturn.cache.ending import Ending, Stop
from warmturn.cache.keys import TokenKeys
from warmturn.cache.report import Report
from warmturn.cache.turn import Turn
from warmturn.integrations.vllm import messages as m
from warmturn.integrations.vllm.blocks import BlockFinder
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.integrations.vllm.history import PromptHistory
from warmturn.integrations.vllm.keys import KeyFactory
from warmturn.integrations.vllm.metrics import MetricsCollector
from warmturn.workload.tracing import TracedRequest, Tracer

log = logging.getLogger(__name__)

STAGED_SHARE = 0.25  # of vLLM's cache, at most, is verified and waits to be loaded
_STOPS: dict[str, Stop] = {"stop": "stop", "length": "length", "abort": "abort"}


@dataclass(eq=False)
class _RequestState:
    request: Any
    line: TokenKeys  # as the ranks have it
    turn: Turn
    conversation: int
    arrived_s: float
    look: m.LookupCommand | None = None  # until vLLM has allocated its blocks
    found: dict[int, m.LookupResult] = field(default_factory=dict)  # by rank
    local: int = 0  # that vLLM's own cache had, when it last asked
    has_claimed: bool = False  # a hit, whose load vLLM may start some steps later
    fetching: int = 0  # the position of its last load
    fetched: list[m.LoadResult] = field(default_factory=list)
    failed_until: int = 0
    is_running: bool = False  # so its tables hold what it is said to have computed
    report: Report | None = None
    started_s: float = 0.0
    stored: int | None = None  # how far, once its prompt has been
    is_stale: bool = False  # its keys are from before a reset


class ConnectorScheduler:
    def __init__(
        self,
        groups: CacheGroups,
        pool: Any,
        ranks: int,
        verifies_first: bool,
        tracer: Tracer | None = None,
        clock: Callable[[], float] = time.monotonic,
    ):
        """`pool` is vLLM's, of blocks."""
        self._groups, self._ranks, self._tracer, self._clock = groups, ranks, tracer, clock
        self._blocks, self._lines = BlockFinder(pool, groups), KeyFactory(groups.paging)
        self._history, self.ledger = PromptHistory(groups), MetricsCollector(ranks)
        tokens = len(pool.blocks) / sum(1 / group.block_tokens for group in groups.all)
        self._most_staged = STAGED_SHARE * tokens if verifies_first else None
        self._tracks: dict[str, _RequestState] = {}
        self._looking: set[_RequestState] = set()
        self._queue: dict[_RequestState, None] = {}  # for room to look, in order
        self._prefilling: dict[_RequestState, None] = {}
        self._pinned: dict[int, list[Any]] = {}  # by store
        self._copied: Counter[int] = Counter()  # ranks, by store
        self._orders: list[m.Command] = []
        self._numbers, self._sent, self._is_short = count(), 0, False

    @property
    def has_work(self) -> bool:
        """Orders and replies travel only with steps, so vLLM must go on with those."""
        return bool(self._orders or self._pinned) or not self.ledger.is_settled(self._sent)

    def add(self, request: Any) -> None:
        """One whose ids do not say all that it holds, or may yet change, is left to vLLM."""
        if reloads_adapter := getattr(request.lora_request, "load_inplace", False):
            self._lines.forget_adapter(request.lora_request)
        may_change = request.resumable or reloads_adapter
        if request.prompt_embeds is not None or may_change or not request.prompt_token_ids:
            return
        line, now_s = self._lines.of(request), self._clock()
        turn, conversation = self._history.begin(line, now_s)
        self._tracks[request.request_id] = _RequestState(request, line, turn, conversation, now_s)
        self._orders.append(
            m.AddRequest(request.request_id, line.ids, line.salt, line.inputs, now_s)
        )

    def match(self, request: Any, local: int) -> int | None:
        """How many tokens it can load past those that vLLM has. None until the ranks agree."""
        if not (track := self._tracks.get(request.request_id)):
            return 0
        track.is_running, track.local = False, local
        if _is_scored(request) or _has_failed_a_load(request) or track.is_stale:
            return 0
        limit = self._groups.floor(request.num_tokens - 1)
        position = self._position(track, limit) if local < limit else local
        if position is None:
            return None
        if self._groups.outline.has_checkpoints and not request.shared_prefix_boundary:
            # vLLM leaves a checkpoint there, as it does at the forks that its own cache shows.
            fork = self._history.fork(track.line, request.num_prompt_tokens)
            request.shared_prefix_boundary = fork if fork > position else 0
        track.has_claimed |= position > local
        self._is_short = True  # unless it is now given its blocks
        return position - local

    def allocated(
        self, request: Any, tables: Callable[[], Sequence[Sequence[int]]], tokens: int
    ) -> None:
        """`tokens` are to be loaded. If there are none, it is about to run."""
        self._is_short = False
        if not (track := self._tracks.get(request.request_id)):
            return
        track.is_running = not tokens
        self._stop_looking(track)
        if tokens:
            track.fetching, track.fetched = track.local + tokens, []
            blocks = [np.array(table, np.int32) for table in tables()]
            self._orders.append(
                m.LoadCommand(request.request_id, track.local, track.fetching, blocks)
            )
        elif track.stored is None:
            self._prefilling[track] = None

    def needs_blocks(self) -> bool:
        """Call when vLLM does. Returns whether stores are about to let go of any."""
        self._is_short = True
        return bool(self._pinned)

    def step(self, scheduled: Mapping[str, int], has_preempted: bool) -> list[m.Command]:
        """The orders that go with a step. A store of what it computes goes with the next."""
        if self._pinned and (self._is_short or has_preempted):
            self._orders.append(m.HurryStores())
        orders, self._orders, self._is_short = self._orders, [], False
        self._sent += len(orders)
        for track in list(self._prefilling):
            self._follow(track, scheduled.get(track.request.request_id, 0))
        return orders

    def hear(self, replies: Iterable[tuple[int, m.WorkerReply]]) -> None:
        for rank, reply in replies:
            match reply:
                case m.LookupResult(look):
                    if (track := self._tracks.get(look.request_id)) and track.look == look:
                        track.found[rank] = reply
                case m.LoadResult(request_id):
                    if track := self._tracks.get(request_id):
                        track.fetched.append(reply)
                        if reply.failed_blocks:
                            track.failed_until = max(track.failed_until, track.fetching)
                case m.StoreCopied(number):
                    self._copied[number] += 1
                    if self._copied[number] == self._ranks:
                        del self._copied[number]
                        self._blocks.unpin(self._pinned.pop(number))
                case m.WorkerStatus():
                    self.ledger.hear(rank, reply)
                case m.WeightsChanged():
                    log.info("warmturn: the weights have changed, so no earlier state is reused")
                    self.clear()
                    self._start_again()

    def finish(self, request: Any, tables: Sequence[Sequence[int]]) -> Report | None:
        if not (track := self._tracks.pop(request.request_id, None)):
            return None
        self._stop_looking(track)
        self._prefilling.pop(track, None)
        # Drafts, and steps in flight, count as computed before their tokens are known.
        known = max(request.num_tokens - 1, request.num_prompt_tokens)
        computed = min(request.num_computed_tokens, known) if track.is_running else 0
        if computed:
            self._store(track, computed, {computed: Rank.END}, tables)
        reason, now_s = str(request.get_finished_reason()), self._clock()
        ending = Ending(_STOPS.get(reason, "unknown"), reply_tokens=request.num_output_tokens)
        length = max(computed, request.num_prompt_tokens)
        self._history.end(track.turn, track.line, length, ending, now_s)
        self._orders.append(m.FinishRequest(request.request_id, length, ending, now_s))
        if self._tracer and track.report:
            times_s, lengths = (track.arrived_s, now_s), (request.num_prompt_tokens, computed)
            is_scored = _is_scored(request)
            served = TracedRequest(*times_s, *lengths, ending, track.conversation, {}, is_scored)
            self._tracer.ended(track.line, served)
        return track.report

    def clear(self) -> None:
        """The weights have changed, or vLLM says that they may have."""
        self._orders.append(m.ClearTiers())
        self._history.clear()
        self._lines.part_ways()
        for track in self._tracks.values():
            track.is_stale, track.found = True, {}
            self._stop_looking(track)

    def note_reset(self) -> None:
        """vLLM has emptied its own cache. What was found before that is looked for again."""
        self._orders.append(m.PrefixCacheReset())
        self._lines.check_adapters()
        for track in self._tracks.values():
            track.found = {}
            self._stop_looking(track)
        self._start_again()

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def _start_again(self) -> None:
        """Requests that have claimed no hit and have not run get the keys of a new one."""
        for track in list(self._tracks.values()):
            if not (track.has_claimed or track.is_running or track.report):
                self.finish(track.request, ())
                self.add(track.request)

    def _position(self, track: _RequestState, limit: int) -> int | None:
        look = track.look
        if look and track.local >= look.since:
            if len(track.found) < self._ranks:
                return None
            positions = {found.position for found in track.found.values()}
            if len(positions) == 1 or min(positions) <= track.local:
                return max(min(positions), track.local)
            self._ask(track, look.since, min(positions))
        elif look:  # vLLM has evicted some of its own meanwhile, and may evict more
            self._ask(track, 0, limit)
        elif self._has_room(track, limit - track.local):
            self._ask(track, track.local, limit)
        return None

    def _has_room(self, track: _RequestState, tokens: int) -> bool:
        """In order, or short prompts would keep a long one out for ever."""
        if self._most_staged is None:
            return True
        self._queue[track] = None
        staged = sum(each.look.limit - each.look.since for each in self._looking if each.look)
        if next(iter(self._queue)) is not track or 0 < staged > self._most_staged - tokens:
            return False
        del self._queue[track]
        return True

    def _stop_looking(self, track: _RequestState) -> None:
        track.look = None
        self._looking.discard(track)
        self._queue.pop(track, None)

    def _ask(self, track: _RequestState, since: int, limit: int) -> None:
        self._extend(track, limit)
        track.look = m.LookupCommand(track.request.request_id, next(self._numbers), since, limit)
        track.found = {}
        self._looking.add(track)
        self._orders.append(track.look)

    def _extend(self, track: _RequestState, length: int) -> None:
        if ids := track.request.all_token_ids[len(track.line.ids) : length]:
            order = m.AppendTokens(track.request.request_id, np.array(ids, np.int32))
            track.line.extend(order.ids)
            self._orders.append(order)

    def _follow(self, track: _RequestState, tokens: int) -> None:
        """Through its prefill, of which that many tokens are about to run."""
        request, prompt = track.request, track.request.num_prompt_tokens
        if tokens and not track.report:
            track.report, track.started_s = self._report(track), self._clock()
            self.ledger.add(track.report)
        if tokens and track.stored is None and request.num_computed_tokens + tokens >= prompt:
            wishes = {prompt - 1: Rank.LAST_MESSAGE}
            if fork := request.shared_prefix_boundary:
                wishes = {fork: Rank.FORK} | wishes
            self._store(track, prompt, wishes)
        if track.report and request.num_output_tokens:
            took_s = self._clock() - track.started_s
            self._orders.append(m.PrefillTiming(prompt - track.report.cached_tokens, took_s))
            del self._prefilling[track]

    def _report(self, track: _RequestState) -> Report:
        request, found = track.request, list(track.found.values())
        length, position = request.num_prompt_tokens, request.num_computed_tokens
        if _is_scored(request):
            return Report({"device": position}, {"prompt_logprobs": length - position})
        has_loaded = position == track.fetching and not any(f.failed_blocks for f in track.fetched)
        fetched = track.fetched if has_loaded else []
        reused = fetched[0].reused if fetched else {}
        return Report(
            reused | {"device": position - sum(reused.values())},
            self._history.causes(track.line, length, position, found, track.failed_until),
            exact=not position,  # vLLM's arithmetic depends on the batch
            moved_bytes=sum((Counter(each.moved_bytes) for each in fetched), Counter[str]()),
            load_ms=1000 * max((each.took_s for each in fetched), default=0),
        )

    def _store(
        self,
        track: _RequestState,
        computed: int,
        wishes: dict[int, Rank],
        own: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self._extend(track, computed)
        if track.is_stale:
            track.stored = computed
            return
        offers: dict[int, Rank] = {}
        if self._groups.floor(max(wishes)) > (stored := track.stored or 0):
            offers, tables = self._blocks.find(track.request, wishes, own)
            if max(offers, default=0) > stored:
                order = m.StoreCommand(
                    track.request.request_id, next(self._numbers), offers, tables
                )
                self._pinned[order.number] = self._blocks.pin(tables)
                self._orders.append(order)
        track.stored = max([stored, *offers])
        self._history.add(track.turn, track.line, computed, offers)


def _is_scored(request: Any) -> bool:
    """Whether it may not resume where it could, as when it wants its prompt's log-probabilities.
    From 0.35 vLLM has another name for that, which from 0.36 also covers a failed load."""
    if getattr(request, "skip_reading_external_kv", False):
        return not _has_failed_a_load(request)
    return bool(getattr(request, "skip_reading_prefix_cache", False))


def _has_failed_a_load(request: Any) -> bool:
    """From 0.36 vLLM then allows it no other."""
    return bool(getattr(request, "has_failed_kv_load", False))
