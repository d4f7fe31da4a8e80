"""The part of the connector that runs in each of vLLM's workers."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from warmturn.cache.keys import RecordAddress, TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.cache.turn import Turn
from warmturn.integrations.vllm import messages as m
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.integrations.vllm.loader import RequestLoader
from warmturn.integrations.vllm.snapshots import SnapshotMemory
from warmturn.integrations.vllm.weights import WeightsWatcher
from warmturn.kernels.step import Ints
from warmturn.offload.codec import RecordCodec
from warmturn.offload.folder import DiskFolder
from warmturn.offload.manager import FLUSH_S, OffloadManager
from warmturn.offload.opening import open_tiers
from warmturn.offload.options import TierOptions
from warmturn.offload.tier import RETRY_S, TierContext
from warmturn.offload.tier_index import TierIndex


class _StorePins:
    """A `PagePins` that only counts, since the scheduler has already pinned each store's blocks."""

    def __init__(self) -> None:
        self.store = 0  # The number of the store that is being queued.
        self.pages: Counter[int] = Counter()  # How many each store has yet to copy.
        self._stores: dict[int, int] = {}  # The store of each page, by its `id`.

    def pin(self, page: Ints) -> None:
        self._stores[id(page)] = self.store
        self.pages[self.store] += 1

    def unpin(self, state_class: StateClass, page: Ints) -> None:
        self.pages[self._stores.pop(id(page))] -= 1

    def is_foreign(self, pages: Ints) -> bool:
        return False


@dataclass(frozen=True)
class _WorkerRequest:
    """What a worker knows of one request."""

    keys: TokenKeys
    turns: dict[TierIndex, Turn]
    loader: RequestLoader


class ConnectorWorker:
    """Executes the scheduler's commands with one rank's `OffloadManager`, on its own thread."""

    def __init__(
        self,
        groups: CacheGroups,
        codec: RecordCodec,
        snapshots: SnapshotMemory,
        context: TierContext,
        options: TierOptions,
        folder: DiskFolder | None,
        verifies_first: bool,
        weights: WeightsWatcher,
        on_device: Callable[[], AbstractContextManager[object]],
    ):
        """`snapshots` is the codec's memory. `on_device` is entered to read the weights, after all
        that vLLM has launched."""
        self._snapshots = snapshots
        self._weights = weights
        self._on_device = on_device
        self._is_outdated = False  # Its keys belong to weights that have changed.
        self._groups = groups
        self._mailbox = context.mailbox
        self._folder = folder
        self._pins = _StorePins()
        tiers = open_tiers(options, folder, codec, context)
        self.offload = OffloadManager(tiers, self._pins, codec, context)
        for tier in tiers:  # To delay one of vLLM's threads is to delay them all.
            tier.writer.lower_priority()
        self._copier = context.make_workers("copier", 1) if verifies_first else None
        self._requests: dict[str, _WorkerRequest] = {}
        self._busy: dict[RequestLoader, None] = {}
        self._replies: SimpleQueue[m.WorkerReply] = SimpleQueue()
        self._commands_taken = 0
        self._is_hurried = False
        self._is_closing = False
        self._status: m.WorkerStatus | None = None
        self._fault: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="warmturn tiers", daemon=True)

    # On vLLM's thread.

    def start(self) -> None:
        self._thread.start()

    def submit(self, commands: list[m.Command]) -> None:
        """Call it before the step that the commands came with."""
        for command in commands:
            if isinstance(command, m.StoreCommand) and command.needs_snapshot:
                end = max(command.offers)
                blocks = self._groups.blocks(command.tables, StateClass.RECURRENT, 0, end)
                self._snapshots.take(command.number, blocks)
        self._mailbox.post(partial(self._execute_all, commands))

    def replies(self) -> list[m.WorkerReply]:
        if self._fault:
            raise RuntimeError("warmturn's tiers have stopped") from self._fault
        replies = [self._replies.get() for _ in range(self._replies.qsize())]
        statuses = [each for each in replies if isinstance(each, m.WorkerStatus)]
        return [each for each in replies if not isinstance(each, m.WorkerStatus)] + statuses[-1:]

    def close(self) -> None:
        self._mailbox.post(partial(setattr, self, "_is_closing", True))
        if self._thread.is_alive():
            self._thread.join(2 * FLUSH_S)
        self.offload.close()
        if self._copier:
            self._copier.close()
        if self._folder:
            self._folder.close()

    # On the worker's own thread.

    def _step(self) -> None:
        """Does all that can be done without waiting."""
        self.offload.poll()
        self._is_hurried = self._is_hurried and self.offload.hurry()
        for loader in list(self._busy):
            loader.advance()
            if not loader.is_busy:
                del self._busy[loader]
        for number in [number for number, pages in self._pins.pages.items() if not pages]:
            del self._pins.pages[number]
            self._snapshots.drop(number)
            self._replies.put(m.StoreCopied(number))
        tiers = self.offload.status()
        status = m.WorkerStatus(self._commands_taken, self.offload.pending_writes, tiers)
        if status != self._status:
            self._status = status
            self._replies.put(status)

    def _run(self) -> None:
        try:
            while not self._is_closing:
                self._step()
                if not self._is_closing:
                    self._mailbox.wait(RETRY_S)
            for request in self._requests.values():
                request.loader.cancel()
            self.offload.flush()
        except Exception as error:  # vLLM would wait for ever, or go on with blocks half written
            self._fault = error

    def _execute_all(self, commands: list[m.Command]) -> None:
        is_checked = False
        for command in commands:
            is_checked &= not isinstance(command, m.PrefixCacheReset)
            if isinstance(command, m.LookupCommand | m.StoreCommand) and not is_checked:
                self._check_weights()
                is_checked = True
            self._execute(command)
        self._commands_taken += len(commands)

    def _check_weights(self) -> None:
        with self._on_device():
            has_changed = self._weights.have_changed()
        if has_changed:
            self._is_outdated = True
            self._replies.put(m.WeightsChanged())

    def _execute(self, command: m.Command) -> None:
        match command:
            case m.AddRequest():
                self._add_request(command)
            case m.AppendTokens():
                self._requests[command.request_id].keys.extend(command.ids)
            case m.LookupCommand() if self._is_outdated:
                pass
            case m.StoreCommand() if self._is_outdated:
                self._pins.pages[command.number] = 0
            case m.LookupCommand():
                self._busy_loader(command.request_id).start_lookup(command)
            case m.LoadCommand():
                self._busy_loader(command.request_id).start_load(command)
            case m.StoreCommand():
                self._store(self._requests[command.request_id], command)
            case m.FinishRequest():
                request = self._requests.pop(command.request_id)
                request.loader.cancel()
                ids = request.keys.ids[: command.computed]
                salt = request.keys.salt
                for index, turn in request.turns.items():
                    index.cache.end(turn, ids, salt, command.ending, command.at_s)
            case m.PrefillTiming(tokens, took_s):
                self.offload.note_prefill(tokens, took_s)
            case m.HurryStores():
                self._is_hurried = True
            case m.PrefixCacheReset():
                self._weights.note_reset()
            case m.ClearTiers():  # a remote tier's records are other servers' too
                self._is_outdated = False
                for tier in self.offload.local_tiers:
                    tier.clear()

    def _add_request(self, command: m.AddRequest) -> None:
        keys = TokenKeys(command.prompt, command.salt, self._groups.paging, command.inputs)
        start = self._groups.floor(len(keys.ids) - 1)
        turns = {
            tier.index: tier.index.cache.begin(keys.ids, keys.salt, start, command.at_s)
            for tier in self.offload.local_tiers
        }
        loader = RequestLoader(
            keys, self.offload, self._groups, self._copier, self._mailbox.post, self._replies.put
        )
        self._requests[command.request_id] = _WorkerRequest(keys, turns, loader)

    def _busy_loader(self, request_id: str) -> RequestLoader:
        loader = self._requests[request_id].loader
        self._busy[loader] = None
        return loader

    def _store(self, request: _WorkerRequest, command: m.StoreCommand) -> None:
        keys = request.keys
        end = max(command.offers)
        request.loader.cancel()  # This frees anything staged that vLLM did not load.
        for tier in self.offload.local_tiers:
            tier.index.add_checkpoints(request.turns[tier.index], keys, command.offers)
            tier.check_fit(end)
        addresses = dict.fromkeys(keys.pages(StateClass.FULL, 0, end))
        for position in command.offers:
            addresses |= dict.fromkeys(self._groups.checkpoint(keys, position))

        def page_of(address: RecordAddress) -> Ints:
            if command.needs_snapshot and address.state_class is StateClass.RECURRENT:
                return self._snapshots.page(command.number)
            return self._groups.page(command.tables, address)

        self._pins.store = command.number
        self._pins.pages[command.number] = 0
        # What a remote tier turns out to have lost goes with the conversation's next store.
        self.offload.store(keys, list(addresses), page_of, if_gone=lambda: None)
