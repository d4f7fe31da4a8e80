"""The part of the connector that runs in vLLM's scheduler."""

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
from warmturn.integrations.vllm.metrics import MetricChange, MetricsCollector
from warmturn.workload.tracing import TracedRequest, Tracer

log = logging.getLogger(__name__)

STAGED_SHARE = 0.25  # The most that may be staged in host memory, as a share of vLLM's cache.
_STOPS: dict[str, Stop] = {"stop": "stop", "length": "length", "abort": "abort"}


@dataclass(eq=False)
class _RequestState:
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
        self._groups, self._ranks, self._tracer, self._clock = groups, ranks, tracer, clock
        self._blocks, self._key_factory = BlockFinder(pool, groups), KeyFactory(groups.paging)
        self._history, self._metrics = PromptHistory(groups), MetricsCollector(ranks)
        tokens = len(pool.blocks) / sum(1 / group.block_tokens for group in groups.all)
        self._most_staged = STAGED_SHARE * tokens if verifies_first else None
        self._requests: dict[str, _RequestState] = {}
        self._looking_up: set[_RequestState] = set()
        self._queue: dict[_RequestState, None] = {}  # Waiting for room to stage.
        self._prefilling: dict[_RequestState, None] = {}
        self._pinned: dict[int, list[Any]] = {}  # by store
        self._copied: Counter[int] = Counter()  # How many ranks have copied each store.
        self._commands: list[m.Command] = []
        self._numbers, self._sent, self._is_short = count(), 0, False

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
        keys, now_s = self._key_factory.keys_for(request), self._clock()
        turn, conversation = self._history.begin(keys, now_s)
        self._requests[request.request_id] = _RequestState(request, keys, turn, conversation, now_s)
        self._commands.append(
            m.AddRequest(request.request_id, keys.ids, keys.salt, keys.inputs, now_s)
        )

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens it can load past those that vLLM has. None until the ranks agree."""
        if not (state := self._requests.get(request.request_id)):
            return 0
        state.is_running, state.local_tokens = False, local_tokens
        if _is_scored(request) or _has_failed_a_load(request) or state.is_stale:
            return 0
        limit = self._groups.floor(request.num_tokens - 1)
        position = self._position(state, limit) if local_tokens < limit else local_tokens
        if position is None:
            return None
        if self._groups.has_checkpoints and not request.shared_prefix_boundary:
            # vLLM leaves a checkpoint there, as it does at the forks that its own cache shows.
            fork = self._history.fork(state.keys, request.num_prompt_tokens)
            request.shared_prefix_boundary = fork if fork > position else 0
        state.has_claimed |= position > local_tokens
        self._is_short = True  # unless it is now given its blocks
        return position - local_tokens

    def allocated(
        self, request: Any, tables: Callable[[], Sequence[Sequence[int]]], tokens: int
    ) -> None:
        """Call when vLLM has given a request its blocks. `tokens` are to be loaded into them, and
        if there are none, it is about to run."""
        self._is_short = False
        if not (state := self._requests.get(request.request_id)):
            return
        state.is_running = not tokens
        self._end_lookup(state)
        if tokens:
            state.load_end, state.loaded = state.local_tokens + tokens, []
            blocks = [np.array(table, np.int32) for table in tables()]
            self._commands.append(
                m.LoadCommand(request.request_id, state.local_tokens, state.load_end, blocks)
            )
        elif state.stored is None:
            self._prefilling[state] = None

    def needs_blocks(self) -> bool:
        """Call when vLLM is short of blocks. Returns whether stores are about to unpin any."""
        self._is_short = True
        return bool(self._pinned)

    def step(self, scheduled: Mapping[str, int], has_preempted: bool) -> list[m.Command]:
        """Returns the commands that go with this step. What the step computes is stored by the
        next."""
        if self._pinned and (self._is_short or has_preempted):
            self._commands.append(m.HurryStores())
        commands, self._commands, self._is_short = self._commands, [], False
        self._sent += len(commands)
        for state in list(self._prefilling):
            self._follow_prefill(state, scheduled.get(state.request.request_id, 0))
        return commands

    def take_replies(self, replies: Iterable[tuple[int, m.WorkerReply]]) -> None:
        for rank, reply in replies:
            match reply:
                case m.LookupResult(lookup):
                    if (state := self._requests.get(lookup.request_id)) and state.lookup == lookup:
                        state.found[rank] = reply
                case m.LoadResult(request_id):
                    if state := self._requests.get(request_id):
                        state.loaded.append(reply)
                        if reply.failed_blocks:
                            state.failed_until = max(state.failed_until, state.load_end)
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
        if not (state := self._requests.pop(request.request_id, None)):
            return None
        self._end_lookup(state)
        self._prefilling.pop(state, None)
        # Drafts, and steps in flight, count as computed before their tokens are known.
        known = max(request.num_tokens - 1, request.num_prompt_tokens)
        computed = min(request.num_computed_tokens, known) if state.is_running else 0
        if computed:
            self._store(state, computed, {computed: Rank.END}, tables)
        reason, now_s = str(request.get_finished_reason()), self._clock()
        ending = Ending(_STOPS.get(reason, "unknown"), reply_tokens=request.num_output_tokens)
        length = max(computed, request.num_prompt_tokens)
        self._history.end(state.turn, state.keys, length, ending, now_s)
        self._commands.append(m.FinishRequest(request.request_id, length, ending, now_s))
        if self._tracer and state.report:
            is_scored = _is_scored(request)
            served = TracedRequest(
                state.arrived_s,
                now_s,
                request.num_prompt_tokens,
                computed,
                ending,
                state.conversation,
                {},
                is_scored,
            )
            self._tracer.ended(state.keys, served)
        return state.report

    def clear(self) -> None:
        """Forgets all state, because the weights have changed, or vLLM says that they may have."""
        self._commands.append(m.ClearTiers())
        self._history.clear()
        self._key_factory.invalidate_all()
        for state in self._requests.values():
            state.is_stale, state.found = True, {}
            self._end_lookup(state)

    def note_reset(self) -> None:
        """Call when vLLM has emptied its own cache. Lookups from before that are made again."""
        self._commands.append(m.PrefixCacheReset())
        self._key_factory.check_adapters()
        for state in self._requests.values():
            state.found = {}
            self._end_lookup(state)
        self._start_again()

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def _start_again(self) -> None:
        """Gives new keys to the requests that have neither claimed a hit nor run."""
        for state in list(self._requests.values()):
            if not (state.has_claimed or state.is_running or state.report):
                self.finish(state.request, ())
                self.add(state.request)

    def _position(self, state: _RequestState, limit: int) -> int | None:
        """The resume point that all ranks have, or None while that is still being looked up."""
        lookup = state.lookup
        if lookup and state.local_tokens >= lookup.since:
            if len(state.found) < self._ranks:
                return None
            positions = {found.position for found in state.found.values()}
            if len(positions) == 1 or min(positions) <= state.local_tokens:
                return max(min(positions), state.local_tokens)
            self._send_lookup(state, lookup.since, min(positions))
        elif lookup:  # vLLM has evicted some of its own meanwhile, and may evict more
            self._send_lookup(state, 0, limit)
        elif self._has_room(state, limit - state.local_tokens):
            self._send_lookup(state, state.local_tokens, limit)
        return None

    def _has_room(self, state: _RequestState, tokens: int) -> bool:
        """Whether that many tokens may be staged now. Requests take turns in order, or short
        prompts would keep a long one out for ever."""
        if self._most_staged is None:
            return True
        self._queue[state] = None
        staged = sum(
            each.lookup.limit - each.lookup.since for each in self._looking_up if each.lookup
        )
        if next(iter(self._queue)) is not state or 0 < staged > self._most_staged - tokens:
            return False
        del self._queue[state]
        return True

    def _end_lookup(self, state: _RequestState) -> None:
        state.lookup = None
        self._looking_up.discard(state)
        self._queue.pop(state, None)

    def _send_lookup(self, state: _RequestState, since: int, limit: int) -> None:
        self._extend(state, limit)
        state.lookup = m.LookupCommand(state.request.request_id, next(self._numbers), since, limit)
        state.found = {}
        self._looking_up.add(state)
        self._commands.append(state.lookup)

    def _extend(self, state: _RequestState, length: int) -> None:
        if ids := state.request.all_token_ids[len(state.keys.ids) : length]:
            command = m.AppendTokens(state.request.request_id, np.array(ids, np.int32))
            state.keys.extend(command.ids)
            self._commands.append(command)

    def _follow_prefill(self, state: _RequestState, tokens: int) -> None:
        """Reports, stores and times a request's prefill, of which `tokens` are about to run."""
        request, prompt = state.request, state.request.num_prompt_tokens
        if tokens and not state.report:
            state.report, state.started_s = self._report(state), self._clock()
            self._metrics.add(state.report)
        if tokens and state.stored is None and request.num_computed_tokens + tokens >= prompt:
            wanted = {prompt - 1: Rank.LAST_MESSAGE}
            if fork := request.shared_prefix_boundary:
                wanted = {fork: Rank.FORK} | wanted
            self._store(state, prompt, wanted)
        if state.report and request.num_output_tokens:
            took_s = self._clock() - state.started_s
            self._commands.append(m.PrefillTiming(prompt - state.report.cached_tokens, took_s))
            del self._prefilling[state]

    def _report(self, state: _RequestState) -> Report:
        request, found = state.request, list(state.found.values())
        length, position = request.num_prompt_tokens, request.num_computed_tokens
        if _is_scored(request):
            return Report({"device": position}, {"prompt_logprobs": length - position})
        has_loaded = position == state.load_end and not any(f.failed_blocks for f in state.loaded)
        loaded = state.loaded if has_loaded else []
        reused = loaded[0].reused if loaded else {}
        return Report(
            reused | {"device": position - sum(reused.values())},
            self._history.causes(state.keys, length, position, found, state.failed_until),
            exact=not position,  # vLLM's arithmetic depends on the batch
            moved_bytes=sum((Counter(each.moved_bytes) for each in loaded), Counter[str]()),
            load_ms=1000 * max((each.took_s for each in loaded), default=0),
        )

    def _store(
        self,
        state: _RequestState,
        computed: int,
        wanted: dict[int, Rank],
        own: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self._extend(state, computed)
        if state.is_stale:
            state.stored = computed
            return
        offers: dict[int, Rank] = {}
        if self._groups.floor(max(wanted)) > (stored := state.stored or 0):
            offers, tables = self._blocks.find(state.request, wanted, own)
            if max(offers, default=0) > stored:
                command = m.StoreCommand(
                    state.request.request_id, next(self._numbers), offers, tables
                )
                self._pinned[command.number] = self._blocks.pin(tables)
                self._commands.append(command)
        state.stored = max([stored, *offers])
        self._history.add(state.turn, state.keys, computed, offers)


def _is_scored(request: Any) -> bool:
    """Whether it may not resume where it could, as when it wants its prompt's log-probabilities.
    From 0.35 vLLM has another name for that, which from 0.36 also covers a failed load."""
    if getattr(request, "skip_reading_external_kv", False):
        return not _has_failed_a_load(request)
    return bool(getattr(request, "skip_reading_prefix_cache", False))


def _has_failed_a_load(request: Any) -> bool:
    """Whether a load has failed. From 0.36, vLLM then allows the request no other."""
    return bool(getattr(request, "has_failed_kv_load", False))
