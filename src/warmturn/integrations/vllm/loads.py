"""One request's lookups and loads, on one rank."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.prefix_cache import Match
from warmturn.integrations.vllm import messages as m
from warmturn.integrations.vllm.groups import Groups
from warmturn.kernels.step import Bytes, Ints
from warmturn.offload.codec import PageMemory
from warmturn.offload.fetching import MOST_LOADS
from warmturn.offload.load import Load
from warmturn.offload.lookup import ResumePlan, nearest
from warmturn.offload.manager import OffloadManager
from warmturn.offload.seeker import Seeker
from warmturn.offload.workers import Workers


class _Staging:
    """Stands in for the device, and keeps the payloads that a load has checked."""

    def __init__(self, memory: PageMemory):
        self.buffer, self.read = memory.buffer, memory.read
        self.payloads: dict[RecordAddress, Bytes] = {}

    def write(self, page: Ints, address: RecordAddress, payload: Bytes) -> None:
        self.payloads[address] = self.buffer(len(payload))
        self.payloads[address][:] = payload

    def in_place(self, page: Ints, address: RecordAddress) -> None:
        return None


class Loads:
    """With a `copier`, records are read and checked before a lookup is answered, and the load that
    follows is only a copy, which cannot fail."""

    def __init__(
        self,
        line: TokenKeys,
        lower: OffloadManager,
        groups: Groups,
        copier: Workers | None,
        reply: Callable[[m.Reply], None],
    ):
        self._lower, self._groups, self._copier, self._reply = lower, groups, copier, reply
        self._seeker, self._failed_until = Seeker(line, 0, 0, {}), 0
        self._order: m.Look | m.Fetch | None = None  # that is yet to be answered
        self._plan: ResumePlan
        self._load: Load | None = None
        self._late_at_s = 0.0
        self._staging: _Staging | None = None

    @property
    def is_busy(self) -> bool:
        return self._order is not None

    def look(self, order: m.Look) -> None:
        self.drop()
        seeker, self._order = self._seeker, order
        seeker.length = seeker.outputs_from = order.limit
        seeker.wait, seeker.has_asked_remote, seeker.has_awaited_stores = None, False, False

    def fetch(self, order: m.Fetch) -> None:
        line, groups = self._seeker.line, self._groups
        wanted = line.pages(StateClass.FULL, order.since, order.position)
        # Earlier blocks are in vLLM's own cache, and other requests may be reading them.
        wanted += [a for a in groups.checkpoint(line, order.position) if a.end > order.since]
        if self._copier:
            self._copy(self._copier, order, {a: groups.page(order.tables, a) for a in wanted})
            return
        self._order = order
        if sources := nearest(wanted, self._lower.tiers):
            plan = ResumePlan(_on_device(order.since), order.position, sources)
            self._start(plan, partial(groups.page, order.tables))
        else:  # some have been evicted since the lookup
            self._fail(order, is_late=False)

    def advance(self) -> None:
        order, load, fetcher = self._order, self._load, self._lower.fetcher
        if order and load:
            if load.outstanding and self._lower.context.clock() < self._late_at_s:
                return
            if not load.is_complete:
                for tier in load.outstanding:
                    tier.give_up("a load")
                self._fail(order, is_late=bool(load.outstanding))
            elif isinstance(order, m.Look):
                self._answer(order, self._plan)
            else:
                self._order = None
                self._reply(self._fetched(order, self._plan, load))
        order = self._order
        if isinstance(order, m.Look) and not (self._load or fetcher.is_waiting(self._seeker)):
            plan = fetcher.plan(self._seeker, _on_device(order.since))
            if plan and plan.sources and self._copier:
                self._staging = _Staging(self._lower.codec.memory)
                self._start(plan, lambda _: np.empty(0, np.int32), self._staging)
            elif plan:
                self._answer(order, plan)

    def drop(self) -> None:
        """Gives up what it has or is after. vLLM keeps a load's blocks until it hears of it."""
        if self._load:
            self._load.abandon()
        if isinstance(self._order, m.Fetch):
            self._reply(m.Fetched(self._order.request_id, _targets(self._order, self._groups)))
        self._order = self._load = self._staging = None

    def _start(
        self,
        plan: ResumePlan,
        page_of: Callable[[RecordAddress], Ints],
        into: PageMemory | None = None,
    ) -> None:
        self._plan = plan
        self._load, self._late_at_s = self._lower.fetcher.start(plan, page_of, into)

    def _fail(self, order: m.Look | m.Fetch, is_late: bool) -> None:
        self._seeker.failed_loads += MOST_LOADS if is_late else 1
        self.drop()
        if isinstance(order, m.Look):  # and the tiers now know better
            self._order, self._failed_until = order, max(self._failed_until, self._plan.position)

    def _answer(self, order: m.Look, plan: ResumePlan) -> None:
        position, self._order = plan.position if plan.sources else 0, None
        self._reply(m.Found(order, position, plan.stored, plan.held, self._failed_until))

    def _copy(self, copier: Workers, order: m.Fetch, pages: dict[RecordAddress, Ints]) -> None:
        assert self._staging
        assert self._load
        payloads, memory = self._staging.payloads, self._lower.codec.memory
        plan = replace(self._plan, match=_on_device(order.since))
        fetched, post = self._fetched(order, plan, self._load), self._lower.context.mailbox.post
        self.drop()

        def copy() -> None:
            try:
                for address, page in pages.items():
                    memory.write(page, address, payloads[address])
            except Exception as error:
                post(partial(_raise, error))
            else:
                post(partial(self._reply, fetched))

        copier.submit(copy)

    def _fetched(self, order: m.Fetch, plan: ResumePlan, load: Load) -> m.Fetched:
        reused = {tier: tokens for tier, tokens in plan.reused().items() if tier != "device"}
        moved_bytes = {each.value: size for each, size in load.moved_bytes.items()}
        return m.Fetched(order.request_id, [], reused, moved_bytes, load.took_s)


def _on_device(position: int) -> Match:
    return Match(None, None, position, position, position)


def _targets(order: m.Fetch, groups: Groups) -> list[int]:
    spans = [(g.number, g.span(order.since, order.position)) for g in groups.all]
    return [b for n, span in spans for b in order.tables[n][span.start : span.stop].tolist() if b]


def _raise(error: Exception) -> None:
    raise error
