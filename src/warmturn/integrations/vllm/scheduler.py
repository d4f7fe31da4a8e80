"""The part of the connector that runs in vLLM's scheduler."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from warmturn.cache.checkpoint import Offers, Rank
from warmturn.cache.ending import Ending, Stop
from warmturn.cache.keys import TokenKeys
from warmturn.cache.report import Report
from warmturn.cache.turn import Turn
from warmturn.integrations.vllm import messages as m
from warmturn.integrations.vllm.blocks import BlockFinder
from warmturn.integrations.vllm.groups import CacheGroups, Tables
from warmturn.integrations.vllm.history import PromptHistory
from warmturn.integrations.vllm.keys import KeyFactory
from warmturn.integrations.vllm.metrics import MetricChange, MetricsCollector
from warmturn.workload.tracing import TracedRequest, Tracer

log = logging.getLogger(__name__)

STAGED_SHARE = 0.25  # The most that may be staged in host memory, as a share of vLLM's cache.
# A recurrent state is about as large as a block of KV. One in a reply must save at least this share
# of a block's tokens over the checkpoint at the end of the prompt.
_LEAST_GAIN = 1 / 8
_STOPS: dict[str, Stop] = {"stop": "stop", "length": "length", "abort": "abort"}


@dataclass(eq=False)
class _TrackedRequest:
    """What the scheduler knows of one request."""

    request: Any
    keys: TokenKeys  # As far as the ranks have been sent its tokens.
    turn: Turn
    conversation: int
    arrived_s: float
    lookup: m.LookupCommand | None = None  # Set until vLLM has allocated its blocks.
    found: dict[int, m.LookupResult] = field(default_factory=dict)  # by rank
    local_tokens: int = 0  # The tokens in vLLM's own cache, when it last asked.
    has_claimed: bool = False  # vLLM has been told of a hit, which it may load steps later.
    load_end: int = 0  # Where its last load ends.
    loaded: list[m.LoadResult] = field(default_factory=list)
    failed_until: int = 0
    is_running: bool = False  # If so, its blocks hold all that vLLM counts as computed.
    report: Report | None = None
    started_s: float = 0.0
    stored: int | None = None  # How far it is stored. None until its prompt has been.
    stored_inside_block: int = 0  # Where its checkpoint inside a block is, if it has one.
    is_stale: bool = False  # its keys are from before a reset


class ConnectorScheduler:
    """Decides what to load and store, and makes the ranks agree on a resume point. It knows
    requests and blocks, and sends commands to the ranks for all else."""

    def __init__(
        self,
        groups: CacheGroups,
        pool: Any,
        ranks: int,
        verifies_first: bool,
        tracer: Tracer | None = None,
        clock: Callable[[], float] = time.monotonic,
    ):
        """`pool` is vLLM's block pool."""
        self._groups = groups
        self._ranks = ranks
        self._tracer = tracer
        self._clock = clock
        self._blocks = BlockFinder(pool, groups)
        self._key_factory = KeyFactory(groups.paging)
        self._history = PromptHistory(groups)
        self._metrics = MetricsCollector(ranks)
        tokens = len(pool.blocks) / sum(1 / group.block_tokens for group in groups.all)
        self._most_staged = STAGED_SHARE * tokens if verifies_first else None
        self._requests: dict[str, _TrackedRequest] = {}
        self._looking_up: set[_TrackedRequest] = set()
        self._queue: dict[_TrackedRequest, None] = {}  # Waiting for room to stage.
        self._prefilling: dict[_TrackedRequest, None] = {}
        self._pinned: dict[int, list[Any]] = {}  # by store
        self._copied: Counter[int] = Counter()  # How many ranks have copied each store.
        self._commands: list[m.Command] = []
        self._numbers = count()
        self._sent = 0
        self._is_short = False

    @property
    def has_work(self) -> bool:
        """Whether vLLM must keep stepping, since commands and replies travel only with steps."""
        return bool(self._commands or self._pinned) or not self._metrics.is_settled(self._sent)

    def metric_changes(self) -> list[MetricChange]:
        return self._metrics.changes()

    def add(self, request: Any) -> None:
        """Starts to track a request, unless its ids do not say all that it holds, or may change."""
        if reloads_adapter := getattr(request.lora_request, "load_inplace", False):
            self._key_factory.forget_adapter(request.lora_request)
        may_change = request.resumable or reloads_adapter
        if request.prompt_embeds is not None or may_change or not request.prompt_token_ids:
            return
        keys = self._key_factory.keys_for(request)
        now_s = self._clock()
        turn, conversation = self._history.begin(keys, now_s)
        self._requests[request.request_id] = _TrackedRequest(
            request, keys, turn, conversation, now_s
        )
        self._commands.append(
            m.AddRequest(request.request_id, keys.ids, keys.salt, keys.inputs, now_s)
        )

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens it can load past those that vLLM has. None until the ranks agree."""
        if not (tracked := self._requests.get(request.request_id)):
            return 0
        tracked.is_running = False
        tracked.local_tokens = local_tokens
        if _is_scored(request) or _has_failed_a_load(request) or tracked.is_stale:
            return 0
        limit = self._groups.floor_to_hit(request.num_tokens - 1)
        position = self._position(tracked, limit) if local_tokens < limit else local_tokens
        if position is None:
            return None
        if self._groups.has_checkpoints and not request.shared_prefix_boundary:
            # vLLM leaves a checkpoint there, as it does at the forks that its own cache shows.
            fork = self._history.fork(tracked.keys, request.num_prompt_tokens)
            request.shared_prefix_boundary = fork if fork > position else 0
        tracked.has_claimed |= position > local_tokens
        self._is_short = True  # unless it is now given its blocks
        return position - local_tokens

    def allocated(
        self, request: Any, tables: Callable[[], Sequence[Sequence[int]]], tokens: int
    ) -> None:
        """Call when vLLM has given a request its blocks. `tokens` are to be loaded into them, and
        if there are none, it is about to run."""
        self._is_short = False
        if not (tracked := self._requests.get(request.request_id)):
            return
        tracked.is_running = not tokens
        self._end_lookup(tracked)
        if tokens:
            tracked.load_end = tracked.local_tokens + tokens
            tracked.loaded = []
            blocks = [np.array(table, np.int32) for table in tables()]
            self._commands.append(
                m.LoadCommand(request.request_id, tracked.local_tokens, tracked.load_end, blocks)
            )
        elif tracked.stored is None:
            self._prefilling[tracked] = None

    def needs_blocks(self) -> bool:
        """Call when vLLM is short of blocks. Returns whether stores are about to unpin any."""
        self._is_short = True
        return bool(self._pinned)

    def step(
        self, scheduled: Mapping[str, int], has_preempted: bool, step_blocks: Any = None
    ) -> list[m.Command]:
        """Returns the commands that go with this step. What the step computes is stored by the
        next. `step_blocks` is its `KVConnectorBlockState`."""
        if self._pinned and (self._is_short or has_preempted):
            self._commands.append(m.HurryStores())
        commands = self._commands
        self._commands = []
        self._is_short = False
        self._sent += len(commands)
        for tracked in list(self._prefilling):
            tokens = scheduled.get(tracked.request.request_id, 0)
            self._follow_prefill(tracked, tokens)
            if tokens and step_blocks and not tracked.is_stale:
                self._store_inside_block(tracked, tokens, step_blocks)
        return commands

    def take_replies(self, replies: Iterable[tuple[int, m.WorkerReply]]) -> None:
        for rank, reply in replies:
            match reply:
                case m.LookupResult(lookup):
                    if (
                        tracked := self._requests.get(lookup.request_id)
                    ) and tracked.lookup == lookup:
                        tracked.found[rank] = reply
                case m.LoadResult(request_id):
                    if tracked := self._requests.get(request_id):
                        tracked.loaded.append(reply)
                        if reply.failed_blocks:
                            tracked.failed_until = max(tracked.failed_until, tracked.load_end)
                case m.StoreCopied(number):
                    self._copied[number] += 1
                    if self._copied[number] == self._ranks:
                        del self._copied[number]
                        self._blocks.unpin(self._pinned.pop(number))
                case m.WorkerStatus():
                    self._metrics.update_status(rank, reply)
                case m.WeightsChanged():
                    log.info("warmturn: the weights have changed, so no earlier state is reused")
                    self.clear()
                    self._start_again()

    def finish(self, request: Any, tables: Sequence[Sequence[int]]) -> Report | None:
        if not (tracked := self._requests.pop(request.request_id, None)):
            return None
        self._end_lookup(tracked)
        self._prefilling.pop(tracked, None)
        # Drafts, and steps in flight, count as computed before their tokens are known.
        known = max(request.num_tokens - 1, request.num_prompt_tokens)
        computed = min(request.num_computed_tokens, known) if tracked.is_running else 0
        if computed:
            self._store(tracked, computed, self._wanted_at_end(tracked, computed), tables)
        reason = str(request.get_finished_reason())
        now_s = self._clock()
        ending = Ending(_STOPS.get(reason, "unknown"), reply_tokens=request.num_output_tokens)
        length = max(computed, request.num_prompt_tokens)
        self._history.end(tracked.turn, tracked.keys, length, ending, now_s)
        self._commands.append(m.FinishRequest(request.request_id, length, ending, now_s))
        if self._tracer and tracked.report:
            is_scored = _is_scored(request)
            served = TracedRequest(
                tracked.arrived_s,
                now_s,
                request.num_prompt_tokens,
                computed,
                ending,
                tracked.conversation,
                {},
                is_scored,
            )
            self._tracer.ended(tracked.keys, served)
        return tracked.report

    def clear(self) -> None:
        """Forgets all state, because the weights have changed, or vLLM says that they may have."""
        self._commands.append(m.ClearTiers())
        self._history.clear()
        self._key_factory.invalidate_all()
        for tracked in self._requests.values():
            tracked.is_stale = True
            tracked.found = {}
            self._end_lookup(tracked)

    def note_reset(self) -> None:
        """Call when vLLM has emptied its own cache. Lookups from before that are made again."""
        self._commands.append(m.PrefixCacheReset())
        self._key_factory.check_adapters()
        for tracked in self._requests.values():
            tracked.found = {}
            self._end_lookup(tracked)
        self._start_again()

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def _start_again(self) -> None:
        """Gives new keys to the requests that have neither claimed a hit nor run."""
        for tracked in list(self._requests.values()):
            if not (tracked.has_claimed or tracked.is_running or tracked.report):
                self.finish(tracked.request, ())
                self.add(tracked.request)

    def _position(self, tracked: _TrackedRequest, limit: int) -> int | None:
        """The resume point that all ranks have, or None while that is still being looked up."""
        lookup = tracked.lookup
        if lookup and tracked.local_tokens >= lookup.since:
            if len(tracked.found) < self._ranks:
                return None
            positions = {found.position for found in tracked.found.values()}
            if len(positions) == 1 or min(positions) <= tracked.local_tokens:
                return max(min(positions), tracked.local_tokens)
            self._send_lookup(tracked, lookup.since, min(positions))
        elif lookup:  # vLLM has evicted some of its own meanwhile, and may evict more
            self._send_lookup(tracked, 0, limit)
        elif self._has_room(tracked, limit - tracked.local_tokens):
            self._send_lookup(tracked, tracked.local_tokens, limit)
        return None

    def _has_room(self, tracked: _TrackedRequest, tokens: int) -> bool:
        """Whether that many tokens may be staged now. Requests take turns in order, or short
        prompts would keep a long one out for ever."""
        if self._most_staged is None:
            return True
        self._queue[tracked] = None
        staged = sum(
            each.lookup.limit - each.lookup.since for each in self._looking_up if each.lookup
        )
        if next(iter(self._queue)) is not tracked or 0 < staged > self._most_staged - tokens:
            return False
        del self._queue[tracked]
        return True

    def _end_lookup(self, tracked: _TrackedRequest) -> None:
        tracked.lookup = None
        self._looking_up.discard(tracked)
        self._queue.pop(tracked, None)

    def _send_lookup(self, tracked: _TrackedRequest, since: int, limit: int) -> None:
        self._extend(tracked, limit)
        tracked.lookup = m.LookupCommand(
            tracked.request.request_id, next(self._numbers), since, limit
        )
        tracked.found = {}
        self._looking_up.add(tracked)
        self._commands.append(tracked.lookup)

    def _extend(self, tracked: _TrackedRequest, length: int) -> None:
        if ids := tracked.request.all_token_ids[len(tracked.keys.ids) : length]:
            command = m.AppendTokens(tracked.request.request_id, np.array(ids, np.int32))
            tracked.keys.extend(command.ids)
            self._commands.append(command)

    def _follow_prefill(self, tracked: _TrackedRequest, tokens: int) -> None:
        """Reports, stores and times a request's prefill, of which `tokens` are about to run."""
        request = tracked.request
        prompt = tracked.request.num_prompt_tokens
        if tokens and not tracked.report:
            tracked.report = self._report(tracked)
            tracked.started_s = self._clock()
            self._metrics.add(tracked.report)
        if tokens and tracked.stored is None and request.num_computed_tokens + tokens >= prompt:
            wanted = {prompt - 1: Rank.LAST_MESSAGE}
            if fork := request.shared_prefix_boundary:
                wanted = {fork: Rank.FORK} | wanted
            self._store(tracked, prompt, wanted)
        if tracked.report and request.num_output_tokens:
            took_s = self._clock() - tracked.started_s
            self._commands.append(m.PrefillTiming(prompt - tracked.report.cached_tokens, took_s))
            del self._prefilling[tracked]

    def _report(self, tracked: _TrackedRequest) -> Report:
        request = tracked.request
        found = list(tracked.found.values())
        length = request.num_prompt_tokens
        position = request.num_computed_tokens
        if _is_scored(request):
            return Report({"device": position}, {"prompt_logprobs": length - position})
        has_loaded = position == tracked.load_end and not any(
            f.failed_blocks for f in tracked.loaded
        )
        loaded = tracked.loaded if has_loaded else []
        reused = loaded[0].reused if loaded else {}
        return Report(
            reused | {"device": position - sum(reused.values())},
            self._history.causes(tracked.keys, length, position, found, tracked.failed_until),
            exact=not position,  # vLLM's arithmetic depends on the batch
            moved_bytes=sum((Counter(each.moved_bytes) for each in loaded), Counter[str]()),
            load_ms=1000 * max((each.took_s for each in loaded), default=0),
        )

    def _wanted_at_end(self, tracked: _TrackedRequest, computed: int) -> dict[int, Rank]:
        """The checkpoint to store when a request ends, unless it would save too little."""
        inside = tracked.stored_inside_block
        gain = self._groups.floor(computed) - inside
        is_needless = inside and 0 < gain <= _LEAST_GAIN * self._groups.paging.full
        return {} if is_needless else {computed: Rank.END}

    def _store(
        self,
        tracked: _TrackedRequest,
        computed: int,
        wanted: dict[int, Rank],
        own: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self._extend(tracked, computed)
        if tracked.is_stale:
            tracked.stored = computed
            return
        offers: dict[int, Rank] = {}
        if self._groups.floor(max(wanted, default=0)) > (stored := tracked.stored or 0):
            offers, tables = self._blocks.find(tracked.request, wanted, own)
            if max(offers, default=0) > stored:
                self._send_store(tracked, offers, tables)
        tracked.stored = max([stored, *offers])
        self._history.add(tracked.turn, tracked.keys, computed, offers)

    def _store_inside_block(self, tracked: _TrackedRequest, tokens: int, step_blocks: Any) -> None:
        """Stores a checkpoint at the end of the prompt or near it, if this step leaves one."""
        request = tracked.request
        prompt = request.num_prompt_tokens
        # A state is about as large as a block of KV, which is much to copy for a short prompt that
        # may never be continued.
        is_wanted = tracked.turn.habit.returns or 2 * prompt >= self._groups.paging.full
        if not is_wanted:
            return
        prompt_end = prompt if request.num_computed_tokens + tokens == prompt else None
        if found := self._blocks.find_inside_block(request.request_id, step_blocks, prompt_end):
            position, tables, needs_snapshot = found
            offers = {position: Rank.LAST_MESSAGE}
            self._extend(tracked, position)
            self._send_store(tracked, offers, tables, needs_snapshot)
            self._history.add(tracked.turn, tracked.keys, position, offers)
            tracked.stored_inside_block = position

    def _send_store(
        self, tracked: _TrackedRequest, offers: Offers, tables: Tables, needs_snapshot: bool = False
    ) -> None:
        number = next(self._numbers)
        self._pinned[number] = self._blocks.pin(tables)
        self._commands.append(
            m.StoreCommand(tracked.request.request_id, number, offers, tables, needs_snapshot)
        )


def _is_scored(request: Any) -> bool:
    """Whether it may not resume where it could, as when it wants its prompt's log-probabilities.
    From 0.35 vLLM has another name for that, which from 0.36 also covers a failed load."""
    if getattr(request, "skip_reading_external_kv", False):
        return not _has_failed_a_load(request)
    return bool(getattr(request, "skip_reading_prefix_cache", False))


def _has_failed_a_load(request: Any) -> bool:
    """Whether a load has failed. From 0.36, vLLM then allows the request no other."""
    return bool(getattr(request, "has_failed_kv_load", False))
