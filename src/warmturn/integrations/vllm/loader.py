"""Carries out one request's lookups and loads, on one rank."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.prefix_cache import Match
from warmturn.integrations.vllm import messages as m
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.kernels.step import Bytes, Ints
from warmturn.offload.codec import PageMemory
from warmturn.offload.load import LoadRequest, LoadState
from warmturn.offload.lookup import Query, ResumePlan, nearest_sources
from warmturn.offload.manager import OffloadManager
from warmturn.offload.workers import Task, Workers


class _Staging:
    """A `PageMemory` that stands in for the device, and keeps the payloads that a load checked."""

    def __init__(self, memory: PageMemory):
        self.buffer = memory.buffer
        self.read = memory.read
        self.payloads: dict[RecordAddress, Bytes] = {}

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        self.payloads[address] = self.buffer(len(payload))
        self.payloads[address][:] = payload

    def in_place(self, page: Ints, address: RecordAddress) -> None:
        return None


class RequestLoader:
    """Carries out one request's lookups and loads through the `OffloadManager`.

    With a `copier`, the records are loaded into host memory before a lookup is answered. The load
    that follows is then only a copy, which cannot fail. `post` runs a task on the worker's own
    thread.
    """

    def __init__(
        self,
        keys: TokenKeys,
        offload: OffloadManager,
        groups: CacheGroups,
        copier: Workers | None,
        post: Callable[[Task], None],
        reply: Callable[[m.WorkerReply], None],
    ):
        self._keys = keys
        self._offload = offload
        self._groups = groups
        self._copier = copier
        self._post = post
        self._reply = reply
        self._request = LoadRequest()
        self._command: m.LookupCommand | m.LoadCommand | None = None  # It has yet to be answered.
        self._staging: _Staging | None = None
        self._found: list[RecordAddress] = []  # The records of the last answer to a lookup.

    @property
    def is_busy(self) -> bool:
        return self._command is not None

    def start_lookup(self, command: m.LookupCommand) -> None:
        self.cancel()
        self._command = command

    def start_load(self, command: m.LoadCommand) -> None:
        keys = self._keys
        groups = self._groups
        wanted = keys.pages(StateClass.FULL, command.since, command.position)
        if command.position % groups.paging.full:  # The page that was found may go on past it.
            pages = (a for a in self._found if a.state_class is StateClass.FULL)
            wanted[-1] = next((a for a in pages if a.start < command.position <= a.end), wanted[-1])
        # Earlier blocks are in vLLM's own cache, and other requests may be reading them.
        wanted += [a for a in groups.checkpoint(keys, command.position) if a.end > command.since]
        if self._copier:
            self._copy(self._copier, command, {a: groups.page(command.tables, a) for a in wanted})
            return
        self._command = command
        if sources := nearest_sources(wanted, self._offload.tiers):
            plan = ResumePlan(_on_device(command.since), command.position, sources)
            self._offload.load(self._request, plan, partial(groups.page, command.tables))
        else:  # Some have been evicted since the lookup.
            self._request.failures += 1
            self.cancel()

    def advance(self) -> None:
        """Answers the command if it can. Call it after each `OffloadManager.poll`."""
        command = self._command
        request = self._request
        if isinstance(command, m.LoadCommand):
            if request.state is LoadState.LOADED:
                self._command = None
                self._reply(self._load_result(command))
            elif request.state is LoadState.FAILED:
                self.cancel()
        elif command and request.state is LoadState.LOADED:
            assert request.reads
            self._answer(command, request.reads.plan)
        elif command and request.state is not LoadState.LOADING:
            if request.state is LoadState.FAILED:
                self.start_lookup(command)
            self._look_up(command)

    def cancel(self) -> None:
        """Gives up any command. A load is reported as failed, since vLLM keeps its blocks until
        then."""
        self._offload.cancel(self._request)
        if isinstance(self._command, m.LoadCommand):
            self._reply(
                m.LoadResult(self._command.request_id, _targets(self._command, self._groups))
            )
        self._command = None
        self._staging = None

    def _look_up(self, command: m.LookupCommand) -> None:
        limit = command.limit
        block_ends = range(self._groups.floor(limit), command.since, -self._groups.paging.full)
        query = Query(self._keys, limit, limit, _on_device(command.since), block_ends)
        plan = self._offload.lookup(self._request, query)
        if plan and plan.sources and self._copier:
            self._staging = _Staging(self._offload.codec.memory)
            self._offload.load(self._request, plan, lambda _: np.empty(0, np.int32), self._staging)
        elif plan:
            self._answer(command, plan)

    def _answer(self, command: m.LookupCommand, plan: ResumePlan) -> None:
        self._command = None
        self._found = [address for each in plan.sources.values() for address in each]
        position = plan.position if plan.sources else 0
        self._reply(
            m.LookupResult(command, position, plan.stored, plan.held, self._request.failed_until)
        )

    def _copy(
        self, copier: Workers, command: m.LoadCommand, pages: dict[RecordAddress, Ints]
    ) -> None:
        assert self._staging
        payloads = self._staging.payloads
        memory = self._offload.codec.memory
        loaded = self._load_result(command)
        self.cancel()

        def copy() -> None:
            try:
                for address, page in pages.items():
                    memory.write(page, address, payloads[address])
            except Exception as error:
                self._post(partial(_raise, error))
            else:
                self._post(partial(self._reply, loaded))

        copier.submit(copy)

    def _load_result(self, command: m.LoadCommand) -> m.LoadResult:
        reads = self._request.reads
        assert reads
        plan = replace(reads.plan, match=_on_device(command.since))
        reused = {tier: tokens for tier, tokens in plan.reused().items() if tier != "device"}
        moved_bytes = {each.value: size for each, size in reads.moved_bytes.items()}
        return m.LoadResult(command.request_id, [], reused, moved_bytes, reads.took_s)


def _on_device(position: int) -> Match:
    """What vLLM's own prefix cache has, as a lookup takes it."""
    return Match(None, position, position, position)


def _targets(command: m.LoadCommand, groups: CacheGroups) -> list[int]:
    """The blocks that a load was to fill."""
    spans = [(g.number, g.span(command.since, command.position)) for g in groups.all]
    return [b for n, span in spans for b in command.tables[n][span.start : span.stop].tolist() if b]


def _raise(error: Exception) -> None:
    raise error
